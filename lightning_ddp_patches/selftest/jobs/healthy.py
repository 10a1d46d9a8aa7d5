"""A job with no fault, which has to end on the weights that it has on stock."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.data import DataLoader

from ... import _startup
from ..job import Job, Notes, WrongResult, distance


class Healthy(Job):
    steps = 12

    def train_dataloader(self) -> Any:
        # Some releases shuffle from torch's own stream, which `rank_seeds` changes on purpose.
        return DataLoader(self.samples, batch_size=2, shuffle=True, generator=torch.Generator().manual_seed(0))

    def run(self) -> None:
        super().run()
        _startup.installations[self.lightning.__name__].undo()
        stock = Healthy.build(self.lightning, self.layout)
        stock.make_trainer().fit(stock)
        self.notes["from_stock"] = distance(self.notes["weights"], stock.notes["weights"])

    def check(self, notes: Notes) -> None:
        # Over more ranks, the order of a sum depends on the buckets.
        allowed = 0 if self.layout.size == 2 else 1e-6
        for of_rank in notes:
            if not of_rank["from_stock"] <= allowed:
                raise WrongResult(f"the weights are {of_rank['from_stock']:.1e} from stock's")
        super().check(notes)
