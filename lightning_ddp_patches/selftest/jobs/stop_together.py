"""Rank 0 alone asks to stop, in the second of four steps."""

from __future__ import annotations

from typing import Any

from ..job import Job, Notes, WrongResult


class OneRankStops(Job):
    def training_step(self, ids: Any, index: int) -> Any:
        if self.global_rank == 0 and index == 1:
            self.trainer.should_stop = True
        return super().training_step(ids, index)

    def check_samples(self, notes: Notes) -> None:
        steps = [len(each["steps"]) for each in notes]
        # On torch's reducer the others read the request a step later.
        if set(steps) not in ({2}, {3}):
            raise WrongResult(f"the ranks stopped after {steps} steps")
