"""A stream with no length, whose last rank runs out a batch early in each epoch."""

from __future__ import annotations

from typing import Any, Iterable, Iterator

from torch.utils.data import DataLoader, IterableDataset

from ..job import Job, Notes, expect, orders


class Stream(IterableDataset):  # type: ignore[misc, type-arg, unused-ignore]
    def __init__(self, samples: Iterable[Any]) -> None:
        self.samples = samples

    def __iter__(self) -> Iterator[Any]:
        return iter(self.samples)


class UnevenShards(Job):
    epochs = 2

    def train_dataloader(self) -> Any:
        return DataLoader(Stream(self.samples[self.global_rank : -1 : self.layout.size]))

    def check_samples(self, notes: Notes) -> None:
        expect("the samples of each epoch", orders(notes), [self.samples[:-1]] * self.epochs)
