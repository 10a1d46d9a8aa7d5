"""A batch sampler that shards by itself, and shuffles anew only if it hears each epoch's number."""

from __future__ import annotations

from typing import Any, Iterator

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from ..job import Job, Notes, expect, orders
from ..trainers import release


class OwnBatches:
    def __init__(self, shard: Any) -> None:
        self._batches = BatchSampler(shard, 2, False)
        self.set_epoch = shard.set_epoch

    def __iter__(self) -> Iterator[list[int]]:
        yield from self._batches

    def __len__(self) -> int:
        return len(self._batches)


class Reshuffled(Job):
    epochs, shards = 2, False

    def train_dataloader(self) -> Any:
        shard = DistributedSampler(self.samples)
        # Each release passes over one of these.
        batches = OwnBatches(shard) if release(self.lightning) >= (2, 0) else BatchSampler(shard, 2, False)
        return DataLoader(self.samples, batch_sampler=batches)

    def check_samples(self, notes: Notes) -> None:
        super().check_samples(notes)
        for rank, of_rank in enumerate(notes):
            shard = DistributedSampler(self.samples, self.layout.size, rank)
            for epoch, order in enumerate(orders([of_rank])):
                shard.set_epoch(epoch)
                expect(f"rank {rank}'s order in epoch {epoch}", order, list(shard))
