"""Two backwards a step, through a shared checkpoint. Clipping is right only on averaged gradients."""

from __future__ import annotations

from typing import Any

import torch

from .. import trainers
from ..job import Job
from .automatic_backward import SharedCheckpoint


class TwoUpdates(SharedCheckpoint):
    is_manual = True

    def training_step(self, ids: Any, index: int) -> None:
        (optimizer,) = trainers.optimizers_of(self.lightning, self)
        trainers.manual_backward(self.lightning, self, super().training_step(ids, index), optimizer)
        self.clip_and_step(optimizer)
        trainers.manual_backward(self.lightning, self, Job.loss(self, ids + 1, index), optimizer)
        optimizer.step()
        optimizer.zero_grad()

    def clip_and_step(self, optimizer: Any) -> None:
        torch.nn.utils.clip_grad_norm_(self.net.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()

    def replay_step(self, batches: list[Any], index: int, optimizer: Any) -> None:
        together = torch.cat(batches)
        self.loss(together, index).backward()
        self.clip_and_step(optimizer)
        Job.loss(self, together + 1, index).backward()
        optimizer.step()
        optimizer.zero_grad()
