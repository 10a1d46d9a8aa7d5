"""Ranks that were seeded alike draw noise in each step."""

from __future__ import annotations

from typing import Any

import torch

from ..job import Job, Notes, expect


class Noise(Job):
    def run(self) -> None:
        self.lightning.seed_everything(1)
        super().run()

    def training_step(self, ids: Any, index: int) -> Any:
        self.notes["noise"].append(torch.rand((), dtype=torch.double, device=ids.device).item())
        return super().training_step(ids, index)

    def check(self, notes: Notes) -> None:
        draws = [draw for of_rank in notes for draw in of_rank["noise"]]
        expect("the number of different draws", len(set(draws)), len(draws))
        super().check(notes)
