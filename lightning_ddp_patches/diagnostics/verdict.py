"""Collects a run's findings, and says at the end of an audit what was found and what was checked."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

from .. import __version__
from ..fit.changes import Change
from ..fit.fit import Fit
from ..patching.messages import PREFIX, announce, warn
from ..patching.settings import JOB_VARIABLE, REPORT_VARIABLE
from ..releases.lightning import world_size_of
from .stock_errors import repair_of

_ADVICE = ("padded-evaluation", "same-random-numbers")  # Lightning documents these
_MOST_OF_A_CODE = 10


class Finding(NamedTuple):
    code: str
    evidence: str
    cause: str
    remedy: str
    patch: str | None = None  # that repairs it

    @property
    def severity(self) -> str:
        return "advice" if self.code in _ADVICE else "wrong"

    def as_json(self) -> dict[str, str]:
        return {name: getattr(self, name) for name in ("code", "severity", "evidence", "cause", "remedy")}

    def __str__(self) -> str:
        return f"[{self.code}] {self.evidence} Likely cause: {self.cause} Remedy: {self.remedy}"


class FatalFinding(RuntimeError):
    pass


class Verdict:
    def __init__(self, fit: Fit, report: Path | None) -> None:
        self.checked: dict[str, str] = {}  # by code: what was looked at
        self.not_checked: dict[str, str] = {}  # and why not
        self.failures: dict[str, str] = {}  # by code: what the check has raised, on any rank that we know of
        self.foreseen: set[str] = set()  # the patches of which an audit can tell whether they would act
        self.steps = 0
        self._findings: dict[tuple[str, str], Finding] = {}  # by code and subject
        self._fit, self._report = fit, report
        self._earlier_runs: list[Any] | None = None
        self._is_printed = False
        self._fatal_cause: str | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: Any, trace: Any) -> None:
        is_stocks_error = isinstance(error, RuntimeError) and self._fit.mode == "audit" and not self._fit.left_stock
        repair = repair_of(error, self._fit.is_automatic) if is_stocks_error else None
        if repair:
            patch, words = repair
            self._fit.changes.note(patch, f'it repairs the error that ended this run: "{words}"', "error")
        interruption = "it was interrupted" if self._fit.trainer.interrupted else None
        self._give(self._fatal_cause or (f"it raised {kind.__name__}" if kind else interruption))

    @property
    def codes(self) -> list[str]:
        return list(dict.fromkeys(code for code, _ in self._findings))

    def has(self, code: str) -> bool:
        return code in self.codes

    def add(self, finding: Finding, is_fatal: bool = False, all_know: bool = False, subject: str = "") -> None:
        """`all_know` if every rank adds it at this point. Of one code and `subject` only the first counts."""
        is_new = self.keep(finding, subject)
        if is_fatal:
            self._fatal_cause = f"the ranks' {finding.code.replace('-', ' ')}"
            self._give(self._fatal_cause)
            if all_know:  # a launcher kills rank 0 as soon as another rank has raised
                self._fit.coordinator.barrier()
            raise FatalFinding(f"{PREFIX}{finding}")
        if is_new and self._fit.trainer.is_global_zero:  # at once, because stock may hang before the end
            announce(str(finding), may_raise=self._fit.mode != "watch")

    def keep(self, finding: Finding, subject: str = "") -> bool:
        """Without a word. Returns whether it is new."""
        subjects = [each for code, each in self._findings if code == finding.code]
        if subject in subjects or len(subjects) >= _MOST_OF_A_CODE:
            return False
        self._findings[finding.code, subject] = finding
        if finding.patch and self._fit.mode == "audit":
            self._fit.changes.note(finding.patch, f"it repairs [{finding.code}]: {finding.evidence[:-1]}", subject)
        if self._fit.trainer.is_global_zero:
            self._write("it has not ended")
        return True

    def note_failure(self, code: str, error: str) -> None:
        self.failures.setdefault(code, f"{code}, which raised {error} on rank {self._fit.trainer.global_rank}")

    def _give(self, cut_short_by: str | None) -> None:
        if not self._fit.trainer.is_global_zero:
            return
        if self._fit.mode == "audit" and not self._is_printed:
            self._is_printed = True
            print(self._in_words(cut_short_by), file=sys.stderr, flush=True)
        self._write(cut_short_by)

    def _in_words(self, cut_short_by: str | None) -> str:
        steps = f"{self.steps} optimizer step{'s' * (self.steps != 1)}" if self._fit.trains else "this evaluation"
        ranks = world_size_of(self._fit.trainer)
        lines = [f"\n{PREFIX}audit {self._outcome(cut_short_by)} in {steps}, on {ranks} rank{'s' * (ranks > 1)}."]
        lines += [f"The run was cut short: {cut_short_by}."] if cut_short_by else []
        for each in self._by_severity():
            heading = f"{'Advice: ' * (each.severity == 'advice')}[{each.code}] {each.evidence}"
            lines += ["", heading, f"  Likely cause: {each.cause}", f"  Remedy: {each.remedy}"]
        lines.append("")
        if self._fit.left_stock:
            lines.append(f"With LIGHTNING_DDP_PATCHES=on all patches would be off: {self._fit.left_stock}.")
        elif self._changes():
            lines += ["LIGHTNING_DDP_PATCHES=on would change this job:", *(f"  {each}" for each in self._changes())]
        elif cut_short_by:
            lines.append("It is not known whether LIGHTNING_DDP_PATCHES=on would change or repair this job. Try it.")
        else:
            lines.append("No change by LIGHTNING_DDP_PATCHES=on is foreseen.")
        lines += [f"Checked: {'; '.join(self._checked().values()) or 'nothing'}."]
        lines += [f"Could not check: {'; '.join(self._unchecked().values()) or 'nothing'}."]
        return "\n".join(lines)

    def _outcome(self, cut_short_by: str | None) -> str:
        advice = sum(each.severity == "advice" for each in self._findings.values())
        wrong = len(self._findings) - advice
        if wrong:
            return f"found {wrong} problem{'s' * (wrong > 1)}"
        if self._changes():
            return "found something that `on` would change"
        if cut_short_by or not self._checked():
            return "is not complete, and has no finding"
        return "has only advice" if advice else "found nothing"

    def _by_severity(self) -> list[Finding]:
        return sorted(self._findings.values(), key=lambda each: each.severity == "advice")

    def _changes(self) -> list[Change]:
        return [each for each in self._fit.changes.entries.values() if each.patch in self._fit.patches_when_on]

    def _checked(self) -> dict[str, str]:
        return {code: what for code, what in self.checked.items() if code not in self.failures}

    def _unchecked(self) -> dict[str, str]:
        fit = self._fit
        unchecked = {code: why for code, why in self.not_checked.items() if code not in self.checked}
        known = self.foreseen | {each.patch for each in self._changes()}
        unknown = [patch for patch in fit.patches_when_on if patch not in known]
        if unknown and fit.mode == "audit" and not fit.left_stock:
            unchecked["would-change"] = f"whether `on` would change the job through {', '.join(unknown)}"
        return {**unchecked, **self.failures}

    def _write(self, cut_short_by: str | None) -> None:
        fit = self._fit
        if self._report is None:
            return
        if self._earlier_runs is None:
            self._earlier_runs = _runs_of_this_job(self._report)
        changes = [{"patch": each.patch, "what": each.what} for each in self._changes()]
        run = {
            "stage": "fit" if fit.trains else "evaluation",
            "ranks": world_size_of(fit.trainer),
            "steps": self.steps,
            "cut_short_by": cut_short_by,
            "patches": [] if fit.left_stock else fit.patches,
            "left_stock": fit.left_stock and f"all patches are off: {fit.left_stock}",
            "full_engine": fit.used_full_engine,
            "changes": [] if fit.mode == "audit" else changes,
            **({"would_change": changes} if fit.mode == "audit" else {}),
            "findings": [each.as_json() for each in self._by_severity()],
            "checked": self._checked(),
            "not_checked": self._unchecked(),
        }
        runs: list[Any] = [*self._earlier_runs, run]
        findings = sorted((each for one in runs for each in one["findings"]), key=lambda each: each["code"] in _ADVICE)
        head = {"version": __version__, "mode": fit.mode, "job": os.environ.get(JOB_VARIABLE)}
        try:
            self._report.parent.mkdir(parents=True, exist_ok=True)
            self._report.write_text(json.dumps({**head, "findings": findings, "runs": runs}, indent=2) + "\n")
        except OSError as error:
            warn(f"cannot write {REPORT_VARIABLE}: {error}.")


def _runs_of_this_job(report: Path) -> list[Any]:
    """A script's `test` must not wipe out what its `fit` found, and each may run in processes of its own."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        earlier = json.loads(report.read_text()) if report.is_file() else {}
        if earlier["job"] == os.environ.get(JOB_VARIABLE):
            return list(earlier["runs"])
    return []
