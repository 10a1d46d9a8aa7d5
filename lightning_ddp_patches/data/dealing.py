"""Samplers that give one rank its share of a draw."""

from __future__ import annotations

import itertools
from typing import Any, Iterator, NamedTuple

from torch.utils.data import DistributedSampler

from .draws import Draw
from .loaders import Dealer


class Batching(NamedTuple):
    """How a loader cuts its sampler's order into batches."""

    size: int = 1
    drops_last: bool = False


class DealtSampler(DistributedSampler):  # type: ignore[misc, type-arg, unused-ignore]
    """Deals samples in turn, where Lightning has no wrapper of its own that does."""

    def __init__(self, draw: Draw, stock: Any, shuffle: bool, pads: bool) -> None:
        super().__init__(range(0), stock.num_replicas, stock.rank, shuffle, stock.seed)
        self.dataset, self._pads = draw, pads

    def __len__(self) -> int:
        return share_of(len(self.dataset), self.rank, self.num_replicas, self._pads)

    def __iter__(self) -> Iterator[Any]:
        draw = self.dataset
        items = draw.next_pass()
        if draw.is_endless or not self.shuffle or len(draw) < self.num_replicas:
            return deal(items, self.rank, self.num_replicas, self._pads)
        self.num_samples = share_of(len(draw), self.rank, self.num_replicas, pads=True)
        self.total_size = self.num_samples * self.num_replicas
        return map(draw.__getitem__, itertools.islice(super().__iter__(), len(self)))

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        if callable(getattr(self.dataset._sampler, "set_epoch", None)):
            self.dataset._sampler.set_epoch(epoch)


class TrainingBatches(DealtSampler):
    """Deals the runs of samples that one device would have had as batches."""

    def __init__(self, draw: Draw, stock: Any, batching: Batching) -> None:
        super().__init__(draw, stock, shuffle=False, pads=True)
        self._batching = batching

    def __len__(self) -> int:
        samples, size = len(self.dataset), self._batching.size
        batches = samples // size if self._batching.drops_last else -(-samples // size)
        mine = share_of(batches, self.rank, self.num_replicas, pads=True)
        if not mine:
            return 0
        last = (self.rank + (mine - 1) * self.num_replicas) % batches  # a repeat, if it is past the end
        return (mine - 1) * size + min(size, samples - last * size)

    def __iter__(self) -> Iterator[Any]:
        items, size = self.dataset.next_pass(), self._batching.size
        batches: Iterator[list[Any]] = iter(lambda: list(itertools.islice(items, size)), [])
        if self._batching.drops_last:
            batches = (batch for batch in batches if len(batch) == size)
        return itertools.chain.from_iterable(deal(batches, self.rank, self.num_replicas, pads=True))


class EvaluationBatches(TrainingBatches):
    """A repeated batch would distort a score. So the last round is split evenly, and has only stock's repeats."""

    def __len__(self) -> int:
        return DealtSampler.__len__(self)

    def __iter__(self) -> Iterator[Any]:
        if self.dataset.is_endless:
            return super().__iter__()
        items, rank, ranks = list(self.dataset.next_pass()), self.rank, self.num_replicas
        if all(type(each) is int for each in items) and items == sorted(set(items)):  # as with `shuffle=False`
            return deal(iter(items), rank, ranks, pads=True)
        size = self._batching.size
        rest = len(items) % (ranks * size)
        whole = len(items) - rest
        mine = [each for start in range(rank * size, whole, ranks * size) for each in items[start : start + size]]
        start = whole + sum(share_of(rest, earlier, ranks) for earlier in range(rank))
        mine += items[start : start + share_of(rest, rank, ranks)]
        if 0 < rest % ranks <= rank:
            mine.append(items[(rank - rest % ranks) % len(items)])
        return iter(mine)


class _StandIn:
    """Shows the attributes of the sampler that it stands in for, so Lightning tells it of an epoch as on one device."""

    _sampler: Any

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_sampler" not in vars(self):
            raise AttributeError(name)
        return getattr(self._sampler, name)


class DealtBatches(_StandIn, Dealer):
    """Whole batches go to the ranks in turn."""

    def __init__(self, draw: Draw, rank: int, size: int, pads: bool) -> None:
        self._sampler, self.rank, self.num_replicas = draw._sampler, rank, size
        self._draw, self._pads = draw, pads

    def __len__(self) -> int:
        return share_of(len(self._draw), self.rank, self.num_replicas, self._pads)

    def __iter__(self) -> Iterator[Any]:
        return self.deal(self._pads)

    def deal(self, pads: bool) -> Iterator[Any]:
        # A generator, because a loader with workers asks for two iterators and uses the second.
        yield from deal(self._draw.next_pass(), self.rank, self.num_replicas, pads)


class Unpadded(_StandIn):
    """Leaves out the repeats that even the ranks' shares out. It keeps its length, which Lightning needs alike."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        sampler = self._sampler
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
