"""`self.all_gather` and a metric that is no submodule gather tensors on the CPU. Only a GPU's group refuses those."""

from __future__ import annotations

from typing import Any

import torch

from ..job import Job, Notes, expect
from .progress_bar import total_metric


class GathersOnTheCpu(Job):
    all_gather: Any

    def on_train_end(self) -> None:
        super().on_train_end()
        gathered = self.all_gather(torch.tensor(float(self.global_rank)))
        total = total_metric()
        total.update(torch.tensor(float(self.global_rank)))
        self.notes["gathered"] = [gathered.tolist(), float(total.compute())]

    def check(self, notes: Notes) -> None:
        ranks = list(range(self.layout.size))
        for of_rank in notes:
            expect("the gathered ranks and their sum", of_rank["gathered"], [ranks, sum(ranks)])
        super().check(notes)
