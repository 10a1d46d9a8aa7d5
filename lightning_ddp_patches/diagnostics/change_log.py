"""Brings all ranks' changes to rank 0, which logs the first of each patch, and a summary when the run ends."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

from .. import __version__
from ..fit.changes import Change
from ..fit.fit import Fit
from ..fit.listener import FitListener, override
from ..ranks.mailbox import Mailbox
from .verdict import Verdict

if TYPE_CHECKING:
    from ..gradients.engines.engine import Averaged

_POSTS = "posts"


class ChangeLog(FitListener):
    def __init__(self, fit: Fit, verdict: Verdict) -> None:
        self._fit, self._verdict = fit, verdict
        self._mailbox: Mailbox | None = None
        self._heard = 0  # a mask of patches, from the bulletin

    def __enter__(self) -> ChangeLog:
        if self._fit.mode != "audit":
            self._fit.changes.on_first = self._on_first
            for change in {each.patch: each for each in self._fit.changes.entries.values()}.values():
                self._on_first(change)  # made before the run began
        return self

    def __exit__(self, *_: Any) -> None:
        fit = self._fit
        fit.changes.on_first = None
        if fit.mode == "audit" or not fit.trainer.is_global_zero:
            return
        self._read(is_last=True)
        subject = f"version {__version__}{', on the full engine,' * fit.used_full_engine}"
        run = "this fit" if fit.trains else "this evaluation"
        if self._verdict.codes:  # or `changed nothing` would read as an all-clear
            run += f", in which it found {', '.join(self._verdict.codes)}"
        lines = "".join(f"\n  {change}" for change in fit.changes.entries.values())
        fit.log(f"{subject} changed {run}:{lines}" if lines else f"{subject} changed nothing in {run}")

    @override
    def on_fit_start(self) -> None:
        self._mailbox = self._fit.mailbox("changes")
        self._post()

    @override
    def on_gradients_averaged(self, averaged: Averaged) -> None:
        if averaged.bulletin.changed_patches != self._heard:
            self._heard = averaged.bulletin.changed_patches
            self._read(is_last=False)

    @override
    def on_train_end(self) -> None:
        self._post()  # for the counts

    @override
    def on_evaluation_end(self) -> None:
        if not self._fit.trains:
            self._post()

    def _on_first(self, change: Change) -> None:
        self._fit.log(f"first change by {change.patch}: {change.first}")
        self._post()

    def _post(self) -> None:
        fit, mailbox = self._fit, self._mailbox
        if mailbox and mailbox.rank and fit.changes.entries:
            with contextlib.suppress(RuntimeError):  # rank 0 may have finished, and taken the store with it
                mailbox.put(f"rank{mailbox.rank}", fit.changes.entries)
                mailbox.count(_POSTS, 1)
            patches = {patch for patch, _ in fit.changes.entries}
            fit.coordinator.bulletin.changed_patches = sum(1 << fit.patches.index(patch) for patch in patches)

    def _read(self, is_last: bool) -> None:
        mailbox = self._mailbox
        if mailbox is None or mailbox.rank:
            return
        with contextlib.suppress(RuntimeError):
            for rank in range(1, mailbox.size) if mailbox.count(_POSTS) else ():
                self._fit.changes.merge(mailbox.peek(f"rank{rank}") or {})
                if is_last:
                    mailbox.delete(f"rank{rank}")
            if is_last:
                mailbox.delete(_POSTS)
