"""A job with no fault, fitted in turns on stock and with the package. It also gives the step-time ratio."""

from __future__ import annotations

import statistics
import time
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from ... import _startup
from ...installation import Installation
from ..job import Job, Notes, WrongResult, distance

_ROUNDS, _STEPS, _WARM_UP = 2, 40, 10


class Healthy(Job):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.samples = list(range(16 * _STEPS * self.layout.size))
        self.starts: list[float] = []

    def make_net(self) -> Any:
        layers = [nn.Sequential(nn.Linear(128, 128), nn.Tanh()) for _ in range(4)]
        return nn.Sequential(nn.Linear(3, 128), *layers, nn.Linear(128, 1))

    def loss(self, ids: Any, index: int) -> Any:
        return super().loss(ids, index) / 100  # a wide network is stable only with small steps

    def train_dataloader(self) -> Any:
        return DataLoader(self.samples, batch_size=16, shuffle=True)

    def training_step(self, ids: Any, index: int) -> Any:
        loss = super().training_step(ids, index)  # which reads `ids`, and so waits for a GPU
        self.starts.append(time.perf_counter())
        return loss

    def fit_anew(self, step_times: list[float]) -> dict[str, Any]:
        job: Any = Healthy.build(self.lightning, self.layout)
        job.make_trainer().fit(job)
        step_times += [end - start for start, end in zip(job.starts[_WARM_UP:], job.starts[_WARM_UP + 1 :])]
        return dict(job.notes)

    def run(self) -> None:
        installation = _startup.installations[self.lightning.__name__]
        patched_times: list[float] = []
        stock_times: list[float] = []
        for _ in range(_ROUNDS):
            self.notes = self.fit_anew(patched_times)
            installation.undo()
            stock = self.fit_anew(stock_times)
            installation = Installation(self.lightning)
            installation.apply()
        self.notes["from_stock"] = distance(self.notes["weights"], stock["weights"])
        self.notes["step_time_ratio"] = statistics.median(patched_times) / statistics.median(stock_times)

    def check(self, notes: Notes) -> None:
        # Over more ranks, the order of a sum depends on the buckets.
        allowed = 0 if self.layout.size == 2 else 1e-6
        for each in notes:
            if not each["from_stock"] <= allowed:
                raise WrongResult(f"the weights are {each['from_stock']:.1e} from stock's")
        super().check(notes)
