"""fp16 with a scaler, and a layer that is unfrozen later. If one rank overflows, all must skip that step."""

from __future__ import annotations

from typing import Any

import torch

from ..job import Notes
from ..trainers import release
from .rebuild_buckets import Unfreezing


class MixedPrecision(Unfreezing):
    steps, tolerance = 12, 5e-3

    def run(self) -> None:
        self.make_trainer(precision="16-mixed" if release(self.lightning) >= (2, 0) else 16).fit(self)

    def check(self, notes: Notes) -> None:
        self.net.cuda()
        self.scaler = torch.cuda.amp.GradScaler()
        super().check(notes)

    def replay_step(self, batches: list[Any], index: int, optimizer: Any) -> None:
        for ids in batches:
            with torch.cuda.amp.autocast():
                loss = self.loss(ids, index)
            self.scaler.scale(loss).backward()  # undivided, so that it overflows where a rank's does
        for parameter in self.net.parameters():
            if parameter.grad is not None:
                parameter.grad /= self.layout.size
        self.scaler.step(optimizer)
        self.scaler.update()
        optimizer.zero_grad()
