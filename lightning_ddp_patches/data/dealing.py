"""Samplers that give one rank its share of a draw."""

from __future__ import annotations

import itertools
from typing import Any, Iterator

from torch.utils.data import DistributedSampler

from .draws import Draw


class DealtSampler(DistributedSampler):  # type: ignore[misc, type-arg, unused-ignore]
    """For releases that have no wrapper of their own for this sampler."""

    def __init__(self, draw: Draw, stock: Any, shuffle: bool, pads: bool) -> None:
        super().__init__(range(0), stock.num_replicas, stock.rank, shuffle, stock.seed)
        self.dataset, self._pads = draw, pads

    def __len__(self) -> int:
        return share_of(len(self.dataset), self.rank, self.num_replicas, self._pads)

    def __iter__(self) -> Iterator[Any]:
        draw = self.dataset
        if draw.is_endless:
            return deal(draw.stream(), self.rank, self.num_replicas, self._pads)
        draw.reset()
        if not self.shuffle or len(draw) < self.num_replicas:
            return deal(iter(draw), self.rank, self.num_replicas, self._pads)
        self.num_samples = share_of(len(draw), self.rank, self.num_replicas, pads=True)
        self.total_size = self.num_samples * self.num_replicas
        return map(draw.__getitem__, itertools.islice(super().__iter__(), len(self)))

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        if callable(getattr(self.dataset._sampler, "set_epoch", None)):
            self.dataset._sampler.set_epoch(epoch)


class _StandIn:
    """Shows the attributes of the sampler that it stands in for."""

    sampler: Any

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "sampler" not in vars(self):
            raise AttributeError(name)
        return getattr(self.sampler, name)


class DealtBatches(_StandIn):
    """Whole batches go to the ranks in turn."""

    def __init__(self, draw: Draw, rank: int, size: int, pads: bool) -> None:
        self.sampler, self.rank, self.num_replicas = draw._sampler, rank, size
        self._draw, self._pads = draw, pads

    def __len__(self) -> int:
        return share_of(len(self._draw), self.rank, self.num_replicas, self._pads)

    def __iter__(self) -> Iterator[Any]:
        return self.deal(self._pads)

    def deal(self, pads: bool) -> Iterator[Any]:
        # A generator, because a loader with workers asks for two iterators and uses the second.
        is_sized = not self._draw.is_endless
        if is_sized:
            self._draw.reset()
        yield from deal(iter(self._draw) if is_sized else self._draw.stream(), self.rank, self.num_replicas, pads)


class Unpadded(_StandIn):
    """Leaves out the repeats that even the ranks' shares out. It keeps its length, which Lightning needs alike."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        sampler = self.sampler
        if isinstance(sampler, DealtBatches):
            yield from sampler.deal(pads=False)
        elif len(sampler.dataset) < sampler.num_replicas and type(sampler) is DistributedSampler:
            yield from range(sampler.rank, len(sampler.dataset), sampler.num_replicas)  # old torch cannot pad these
        else:
            yield from itertools.islice(sampler, share_of(len(sampler.dataset), sampler.rank, sampler.num_replicas))


def share_of(count: int, rank: int, size: int, pads: bool = False) -> int:
    return len(range(0 if pads else rank, count, size))


def deal(items: Iterator[Any], rank: int, size: int, pads: bool) -> Iterator[Any]:
    """Every `size`th item. A last round that is short is filled up from the first, as DistributedSampler does."""
    first = hand = list(itertools.islice(items, size))
    while len(hand) == size:
        yield hand[rank]
        hand = list(itertools.islice(items, size))
    if rank < len(hand):
        yield hand[rank]
    elif hand and pads:
        yield first[(rank - len(hand)) % len(first)]
