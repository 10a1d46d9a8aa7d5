"""A weighted sampler that draws each sample once, on ranks with different seeds."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.data import DataLoader, WeightedRandomSampler

from ..job import Job


class Weighted(Job):
    def train_dataloader(self) -> Any:
        torch.manual_seed(self.global_rank)
        # The second half can never be drawn, unless the sampler is dropped.
        weights = [1.0] * len(self.samples) + [0.0] * len(self.samples)
        sampler = WeightedRandomSampler(weights, len(self.samples), replacement=False)
        return DataLoader(range(len(weights)), batch_size=2, sampler=sampler)
