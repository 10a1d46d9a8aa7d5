"""A job with no fault, fitted in turns on stock and with the package. It also gives the step-time ratio."""

from __future__ import annotations

import statistics
import time
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from ... import _startup
from ...installation import Installation
from ..job import Job, Notes, WrongResult, distance

_ROUNDS, _WARM_UP = 2, 10


class Healthy(Job):
    steps, bucket_bytes = 30, 2**20

    def make_net(self) -> Any:
        # Deep and narrow, so that a step is bound by the host. That is where the package's cost shows most.
        layers = [nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(60)]
        return nn.Sequential(nn.Linear(3, 8), *layers, nn.Linear(8, 1))

    def loss(self, ids: Any, index: int) -> Any:
        stem, *layers, head = self.net
        hidden = stem(self.features(ids))
        for layer in layers:
            hidden = hidden + layer(hidden) / len(layers)
        return (head(hidden) - 1).pow(2).mean() / 10

    def train_dataloader(self) -> Any:
        # Some releases shuffle from torch's own stream, which `rank_seeds` changes on purpose.
        return DataLoader(self.samples, batch_size=2, shuffle=True, generator=torch.Generator().manual_seed(0))

    def training_step(self, ids: Any, index: int) -> Any:
        loss = super().training_step(ids, index)  # which reads `ids`, and so waits for a GPU
        self.notes["times"].append(time.perf_counter())
        return loss

    def fit_anew(self, step_times: list[float]) -> dict[str, Any]:
        job: Any = Healthy.build(self.lightning, self.layout)
        job.make_trainer().fit(job)
        times = job.notes.pop("times")[_WARM_UP:]
        step_times += [later - earlier for earlier, later in zip(times, times[1:])]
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
        patched_ms, stock_ms = (1000 * statistics.median(each) for each in (patched_times, stock_times))
        self.notes["step_time"] = {"ratio": patched_ms / stock_ms, "patched_ms": patched_ms, "stock_ms": stock_ms}

    def check(self, notes: Notes) -> None:
        # Over more ranks, the order of a sum depends on the buckets.
        allowed = 0 if self.layout.size == 2 else 1e-6
        for each in notes:
            if not each["from_stock"] <= allowed:
                raise WrongResult(f"the weights are {each['from_stock']:.1e} from stock's")
        super().check(notes)
