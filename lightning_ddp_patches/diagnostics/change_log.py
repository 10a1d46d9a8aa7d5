"""Brings all ranks' changes to rank 0, which logs the first of each patch, and a summary when the run ends."""

from __future__ import annotations

import contextlib
from typing import Any

from .. import __version__
from ..fit.changes import Change
from ..fit.listener import FitListener, override
from ..fit.notice import Notice
from ..fit.run import Run
from ..patching.messages import wrapped
from ..ranks.mailbox import Mailbox
from .verdict import Verdict

_POSTS = "posts"


class ChangeLog(FitListener):
    def __init__(self, run: Run, verdict: Verdict) -> None:
        self._run, self._verdict = run, verdict
        self._mailbox: Mailbox | None = None
        self._has_posted = False  # since the last notice

    def __enter__(self) -> ChangeLog:
        if self._run.mode != "audit":
            self._run.changes.on_first = self._on_first
            for change in {change.patch: change for change in self._run.changes.entries.values()}.values():
                self._on_first(change, is_first_of_patch=True)  # made before the run began
        return self

    def __exit__(self, *_: Any) -> None:
        run = self._run
        run.changes.on_first = None
        if run.mode != "audit" and run.rank == 0:
            self.read(is_last=True)
            run.log(self._summary())

    def _summary(self) -> str:
        subject = self._run.noun
        if self._verdict.codes:  # or `changed nothing` would read as an all-clear
            subject += f", in which it found {', '.join(self._verdict.codes)}"
        changes = [f"{change}." for change in self._run.changes.entries.values()]
        advice = [f"Advice: {finding.evidence} Remedy: {finding.remedy}" for finding in self._verdict.advice]
        heading = f"changed {subject}:" if changes else f"changed nothing in {subject}"
        return "\n".join([f"version {__version__} {heading}", *(wrapped(line, "  ") for line in changes + advice)])

    @override
    def on_fit_start(self) -> None:
        self._mailbox = self._run.mailbox("changes")
        self._post()

    @override
    def on_notice_due(self, notice: Notice) -> None:
        notice.has_new_change, self._has_posted = self._has_posted, False

    @override
    def on_notice(self, highest: Notice, lowest: Notice) -> None:
        if highest.has_new_change:
            self.read(is_last=False)

    @override
    def on_batches_done(self) -> None:
        if not self._run.trains or self._run.is_last_epoch:
            self._post()  # for the counts

    def _on_first(self, change: Change, is_first_of_patch: bool) -> None:
        if is_first_of_patch:
            self._run.log(wrapped(f"first change by {change.patch}: {change.first}."))
        self._post()

    def _post(self) -> None:
        mailbox, entries = self._mailbox, self._run.changes.entries
        if mailbox and mailbox.rank and entries:
            self._has_posted = True
            with contextlib.suppress(RuntimeError):  # rank 0 may have finished, and taken the store with it
                mailbox.put(f"rank{mailbox.rank}", entries)
                mailbox.count(_POSTS, 1)

    def read(self, is_last: bool) -> None:
        mailbox = self._mailbox
        if mailbox is None or mailbox.rank:
            return
        with contextlib.suppress(RuntimeError):
            for rank in range(1, mailbox.size) if mailbox.count(_POSTS) else ():
                self._run.changes.merge(mailbox.peek(f"rank{rank}") or {})
                if is_last:
                    mailbox.delete(f"rank{rank}")
            if is_last:
                mailbox.delete(_POSTS)
