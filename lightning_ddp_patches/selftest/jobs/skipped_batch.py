"""In the second step, `training_step` returns None on rank 0 alone."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader

from ..job import Job


class NoneOnOneRank(Job):
    shards = False

    def train_dataloader(self) -> Any:
        return DataLoader(self.samples[self.global_rank :: self.layout.size], batch_size=2)

    def loss(self, ids: Any, index: int) -> Any:
        return None if 2 * self.layout.size in ids.tolist() else super().loss(ids, index)
