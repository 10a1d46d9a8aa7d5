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
        steps = [len(of_rank["steps"]) for of_rank in notes]
        if set(steps) != {3}:  # the others hear of the request a step later
            raise WrongResult(f"the ranks stopped after {steps} steps")
