"""Only rank 0 has a bar, which computes a logged torchmetrics metric before the module resets it."""

from __future__ import annotations

import sys
from typing import Any

import torch

from ..job import Job, Notes, expect
from ..trainers import release


def total_metric() -> Any:
    """Return a metric that sums what it is given."""
    metrics: Any = sys.modules.get("torchmetrics") or sys.modules["pytorch_lightning.metrics"]  # before 1.3

    class Total(metrics.Metric):  # type: ignore[misc, unused-ignore]
        full_state_update = False

        def __init__(self) -> None:
            super().__init__()
            self.add_state("total", torch.tensor(0.0), "sum")

        def update(self, values: Any) -> None:
            self.total.add_(values.sum())

        def compute(self) -> Any:
            return self.total.clone()

    return Total()


class BarAndMetric(Job):
    epochs = 2

    def run(self) -> None:
        self.total = total_metric()
        bar = {"enable_progress_bar": True} if release(self.lightning) >= (1, 5) else {"progress_bar_refresh_rate": 1}
        self.make_trainer(**bar).fit(self)

    def training_step(self, ids: Any, index: int) -> Any:
        self.total.update(ids)
        self.log("total", self.total, on_step=False, on_epoch=True)
        return super().training_step(ids, index)

    def on_train_epoch_end(self, outputs: Any = None) -> None:
        self.total.reset()

    def check(self, notes: Notes) -> None:
        totals = [of_rank["metrics"]["total"] for of_rank in notes]
        is_read_after_reset = (1, 3) <= release(self.lightning) < (1, 5, 6)  # on one device too
        expect("the ranks' totals", totals, [0 if is_read_after_reset else sum(self.samples)] * self.layout.size)
        super().check(notes)
