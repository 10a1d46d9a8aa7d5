"""SyncBatchNorm, whose backward has collectives of its own, behind a layer that is unfrozen later."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from .rebuild_buckets import Unfreezing


class SyncBatchNorm(Unfreezing):
    tolerance = 1e-4

    def make_net(self) -> Any:
        stem, middle, head = super().make_net()
        return nn.Sequential(stem, middle, nn.BatchNorm1d(4, eps=0.01), head)

    def run(self) -> None:
        self.net = nn.SyncBatchNorm.convert_sync_batchnorm(self.net)
        super().run()

    def replay_step(self, batches: list[Any], index: int, optimizer: Any) -> None:
        self.loss(torch.cat(batches), index).backward()  # with the statistics of all ranks' samples
        optimizer.step()
        optimizer.zero_grad()
