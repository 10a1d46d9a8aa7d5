"""Collects a run's findings, and says at the end of an audit what was found and what was checked."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

from .. import __version__
from ..fit.fit import Fit
from ..patching.messages import PREFIX, warn
from ..patching.settings import JOB_VARIABLE, REPORT_VARIABLE
from ..releases.lightning import world_size_of


class Finding(NamedTuple):
    code: str
    evidence: str
    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"[{self.code}] {self.evidence} Likely cause: {self.cause} Remedy: {self.remedy}"


class FatalFinding(RuntimeError):
    pass


class Verdict:
    def __init__(self, fit: Fit, report: Path | None) -> None:
        self.findings: dict[str, Finding] = {}  # by code
        self.checked: dict[str, str] = {}  # by code: what was looked at
        self.not_checked: dict[str, str] = {}  # and why not
        self.failures: dict[str, str] = {}  # by code: what the check has raised, on any rank that we know of
        self.steps = 0
        self._fit, self._report = fit, report
        self._stage = "fit" if fit.trains else "evaluation"
        self._earlier_runs: list[Any] | None = None
        self._is_given = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, *_: Any) -> None:
        self.give(
            f"it raised {kind.__name__}" if kind else "it was interrupted" if self._fit.trainer.interrupted else None
        )

    def add(self, finding: Finding, is_fatal: bool = False, all_know: bool = False) -> None:
        """`all_know` if every rank adds it at this point."""
        if finding.code in self.findings:
            return
        self.findings[finding.code] = finding
        if is_fatal:
            self.give("the ranks' weights differ")
            if all_know:  # a launcher kills rank 0 as soon as another rank has raised
                self._fit.coordinator.barrier()
            raise FatalFinding(f"{PREFIX}{finding}")
        if self._fit.trainer.is_global_zero:  # at once, because stock may hang before the end
            warn(str(finding))
            self._write("it has not ended")

    def note_failure(self, code: str, error: str) -> None:
        self.failures.setdefault(code, f"{code}, which raised {error} on rank {self._fit.trainer.global_rank}")

    def give(self, cut_short_by: str | None = None) -> None:
        if self._is_given or not self._fit.trainer.is_global_zero:
            return
        self._is_given = True
        if self._fit.mode == "audit":
            print(self._in_words(cut_short_by), file=sys.stderr, flush=True)
        self._write(cut_short_by)

    def _in_words(self, cut_short_by: str | None) -> str:
        count = len(self.findings)
        outcome = f"found {count} problem{'s' * (count > 1)}" if count else "found nothing"
        if not count and (cut_short_by or not self._checked()):
            outcome = "has no finding, but is not complete"
        extent = (
            f"in {self.steps} optimizer step{'s' * (self.steps != 1)}" if self._fit.trains else "in this evaluation"
        )
        ranks = world_size_of(self._fit.trainer)
        lines = [f"\n{PREFIX}audit {outcome} {extent}, on {ranks} rank{'s' * (ranks > 1)}."]
        lines += [f"The run was cut short: {cut_short_by}."] if cut_short_by else []
        for each in self.findings.values():
            lines += ["", f"[{each.code}] {each.evidence}", f"  Likely cause: {each.cause}", f"  Remedy: {each.remedy}"]
        lines += ["", f"Checked: {'; '.join(self._checked().values()) or 'nothing'}."]
        lines += [f"Could not check: {'; '.join(self._unchecked().values()) or 'nothing'}."]
        return "\n".join(lines)

    def _checked(self) -> dict[str, str]:
        return {code: what for code, what in self.checked.items() if code not in self.failures}

    def _unchecked(self) -> dict[str, str]:
        return {**{code: why for code, why in self.not_checked.items() if code not in self.checked}, **self.failures}

    def _write(self, cut_short_by: str | None) -> None:
        if self._report is None:
            return
        if self._earlier_runs is None:
            self._earlier_runs = _runs_of_this_job(self._report)
        run = {
            "stage": self._stage,
            "ranks": world_size_of(self._fit.trainer),
            "steps": self.steps,
            "cut_short_by": cut_short_by,
            "findings": [each._asdict() for each in self.findings.values()],
            "checked": self._checked(),
            "not_checked": self._unchecked(),
        }
        runs: list[Any] = [*self._earlier_runs, run]
        findings = [finding for each in runs for finding in each["findings"]]
        head = {"version": __version__, "mode": self._fit.mode, "job": os.environ.get(JOB_VARIABLE)}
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
