"""A validation set that does not divide among the ranks."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader

from ..job import Job, Notes, expect


class OddValidationSet(Job):
    def val_dataloader(self) -> Any:
        return DataLoader(range(2 * self.layout.size + 1))

    def validation_step(self, ids: Any, index: int) -> None:
        self.log("mean", ids.float().mean(), sync_dist=True)

    def check(self, notes: Notes) -> None:
        values = self.val_dataloader().dataset
        for of_rank in notes:
            expect("the validation mean", of_rank["metrics"]["mean"], sum(values) / len(values), 1e-3)
        super().check(notes)
