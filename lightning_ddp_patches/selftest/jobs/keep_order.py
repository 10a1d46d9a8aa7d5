"""A training loader with `shuffle=False`."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader

from ..job import Job, Notes, expect, orders


class Unshuffled(Job):
    def train_dataloader(self) -> Any:
        return DataLoader(self.samples)

    def check_samples(self, notes: Notes) -> None:
        expect("the order", orders(notes), [self.samples])
