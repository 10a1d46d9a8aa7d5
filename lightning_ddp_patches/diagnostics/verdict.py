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
from ..fit.run import Run
from ..patching.messages import PREFIX, announce, wrapped
from ..patching.settings import JOB_VARIABLE, REPORT_VARIABLE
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
        heading, *places = f"{'Advice: ' * (self.severity == 'advice')}[{self.code}] {self.evidence}".splitlines()
        details = [*places, f"Likely cause: {self.cause}", f"Remedy: {self.remedy}"]
        return "\n".join([wrapped(heading), *(wrapped(line.strip(), "  ") for line in details)])


class FatalFinding(RuntimeError):
    pass


class Verdict:
    def __init__(self, run: Run, report: Path | None) -> None:
        self.checked: dict[str, str] = {}  # by code: what was looked at
        self.not_checked: dict[str, str] = {}  # and why not
        self.failures: dict[str, str] = {}  # by code: what the check has raised, on any rank that we know of
        self.foreseen: set[str] = set()  # the patches of which an audit can tell whether they would act
        self.steps = 0
        self.advice: list[Finding] = []  # outside an audit, where it is no finding
        self._findings: dict[tuple[str, str], Finding] = {}  # by code and subject
        self._run, self._report = run, report
        self._earlier_runs: list[Any] | None = None
        self._is_printed = False
        self._fatal_cause: str | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: Any, trace: Any) -> None:
        is_stocks_error = isinstance(error, Exception) and self._run.mode == "audit" and not self._run.left_stock
        repair = repair_of(error, self._run.is_automatic) if is_stocks_error else None
        if repair:
            patch, words = repair
            self._run.changes.note(patch, f'it repairs the error that ended this run: "{words}"', "error")
        interruption = "it was interrupted" if self._run.was_interrupted else None
        self._give(self._fatal_cause or (f"it raised {kind.__name__}" if kind else interruption))

    @property
    def codes(self) -> list[str]:
        return list(dict.fromkeys(code for code, _ in self._findings))

    def has(self, code: str) -> bool:
        return code in self.codes

    def add(self, finding: Finding, is_fatal: bool = False, subject: str = "") -> None:
        """Say it at once, because stock may hang before the end. Of one code and `subject` only the first counts."""
        if finding.severity == "advice" and self._run.mode != "audit":
            self.advice += [] if any(given.code == finding.code for given in self.advice) else [finding]
            return
        is_new = self.keep(finding, subject)
        if is_fatal:
            self._fatal_cause = f"the ranks' {finding.code.replace('-', ' ')}"
            self._give(self._fatal_cause)
            raise FatalFinding(f"{PREFIX}{finding}")
        if is_new and self._run.rank == 0:
            announce(str(finding), may_raise=self._run.mode != "watch")

    def keep(self, finding: Finding, subject: str = "") -> bool:
        """Take it in without a word, and return whether it is new."""
        subjects = [known for code, known in self._findings if code == finding.code]
        if subject in subjects or len(subjects) >= _MOST_OF_A_CODE:
            return False
        self._findings[finding.code, subject] = finding
        if finding.patch and self._run.mode == "audit" and not subjects:
            self._run.changes.note(finding.patch, f"it repairs [{finding.code}]", finding.code)
        if self._run.rank == 0:
            self._write("it has not ended")
        return True

    def note_failure(self, code: str, error: str) -> None:
        self.failures.setdefault(code, f"{code}, which raised {error} on rank {self._run.rank}")

    def _give(self, cut_short_by: str | None) -> None:
        if self._run.rank:
            return
        if self._run.mode == "audit" and not self._is_printed:
            self._is_printed = True
            print(self._in_words(cut_short_by), file=sys.stderr, flush=True)
        self._write(cut_short_by)

    def _in_words(self, cut_short_by: str | None) -> str:
        steps = f"{self.steps} optimizer step{'s' * (self.steps != 1)}" if self._run.trains else "this evaluation"
        ranks = self._run.size
        heading = f"\n{PREFIX}audit {self._outcome(cut_short_by)} in {steps}, on {ranks} rank{'s' * (ranks > 1)}."
        lines = [f"The run was cut short: {cut_short_by}."] if cut_short_by else []
        for severity, label in (("wrong", "Wrong"), ("advice", "Advice")):
            codes = dict.fromkeys(finding.code for finding in self._findings.values() if finding.severity == severity)
            lines += [f"{label}: {', '.join(codes)}. Each was printed in full when it was found."] if codes else []
        if self._run.left_stock:
            lines.append(f"With LIGHTNING_DDP_PATCHES=on all patches would be off: {self._run.left_stock}.")
        elif self._changes():
            lines.append(f"LIGHTNING_DDP_PATCHES=on would change this job. {'. '.join(map(str, self._changes()))}.")
        elif cut_short_by:
            lines.append("It is not known whether LIGHTNING_DDP_PATCHES=on would change or repair this job. Try it.")
        else:
            lines.append("No change by LIGHTNING_DDP_PATCHES=on is foreseen.")
        lines.append(f"Checked: {'; '.join(self._checked().values()) or 'nothing'}.")
        lines.append(f"Could not check: {'; '.join(self._unchecked().values()) or 'nothing'}.")
        return "\n".join([heading, *(wrapped(line, "  ") for line in lines)])

    def _outcome(self, cut_short_by: str | None) -> str:
        advice = sum(finding.severity == "advice" for finding in self._findings.values())
        wrong = len(self._findings) - advice
        if wrong:
            return f"found {wrong} problem{'s' * (wrong > 1)}"
        if self._changes():
            return "found something that `on` would change"
        if cut_short_by or not self._checked():
            return "is not complete, and has no finding"
        return "has only advice" if advice else "found nothing"

    def _by_severity(self) -> list[Finding]:
        return sorted(self._findings.values(), key=lambda finding: finding.severity == "advice")

    def _changes(self) -> list[Change]:
        return [change for change in self._run.changes.entries.values() if change.patch in self._run.patches_when_on]

    def _checked(self) -> dict[str, str]:
        return {code: what for code, what in self.checked.items() if code not in self.failures}

    def _unchecked(self) -> dict[str, str]:
        run = self._run
        unchecked = {code: why for code, why in self.not_checked.items() if code not in self.checked}
        known = self.foreseen | {change.patch for change in self._changes()}
        unknown = [patch for patch in run.patches_when_on if patch not in known]
        if unknown and run.mode == "audit" and not run.left_stock:
            unchecked["would-change"] = f"whether `on` would change the job through {', '.join(unknown)}"
        return {**unchecked, **self.failures}

    def _write(self, cut_short_by: str | None) -> None:
        run = self._run
        if self._report is None:
            return
        if self._earlier_runs is None:
            self._earlier_runs = _runs_of_this_job(self._report)
        changes = [{"patch": change.patch, "what": change.what} for change in self._changes()]
        this_run = {
            "stage": "fit" if run.trains else "evaluation",
            "ranks": run.size,
            "steps": self.steps,
            "cut_short_by": cut_short_by,
            "patches": [] if run.left_stock else run.patches,
            "left_stock": run.left_stock and f"all patches are off: {run.left_stock}",
            "full_engine": run.wants_full_engine and run.trains and bool(run.patches) and not run.left_stock,
            "changes": [] if run.mode == "audit" else changes,
            **({"would_change": changes} if run.mode == "audit" else {}),
            "findings": [finding.as_json() for finding in self._by_severity()],
            "advice": [finding.as_json() for finding in self.advice],
            "checked": self._checked(),
            "not_checked": self._unchecked(),
        }
        runs: list[Any] = [*self._earlier_runs, this_run]
        findings = [finding for any_run in runs for finding in any_run["findings"]]
        findings.sort(key=lambda finding: finding["code"] in _ADVICE)
        head = {"version": __version__, "mode": run.mode, "job": os.environ.get(JOB_VARIABLE)}
        try:
            self._report.parent.mkdir(parents=True, exist_ok=True)
            self._report.write_text(json.dumps({**head, "findings": findings, "runs": runs}, indent=2) + "\n")
        except OSError as error:
            self._report = None
            announce(f"cannot write {REPORT_VARIABLE}: {error}.", may_raise=False)


def _runs_of_this_job(report: Path) -> list[Any]:
    """Return the runs that this job has written already, so that a script's `test` does not wipe out its `fit`."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        earlier = json.loads(report.read_text()) if report.is_file() else {}
        if earlier["job"] == os.environ.get(JOB_VARIABLE):
            return list(earlier["runs"])
    return []
