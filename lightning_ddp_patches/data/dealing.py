"""Samplers that give one rank its share of a draw."""

from __future__ import annotations

import copy
import itertools
from typing import Any, Iterator

from torch.utils.data import DistributedSampler

from .draws import Draw
from .loaders import Dealer


class DealtSampler(DistributedSampler):  # type: ignore[misc, type-arg, unused-ignore]
    """Gives the ranks the counts that a DistributedSampler would, but keeps the sampler's order and its batches.

    With runs of 4 and two ranks, the order 0 to 12 goes as `[0, 1, 2, 3], [8, 9, 10]` to the first rank and as
    `[4, 5, 6, 7], [11, 12, 0]` to the second. With runs of 1 that is a DistributedSampler's own way.
    """

    def __init__(self, draw: Draw, rank: int, size: int, run_length: int, pads: bool) -> None:
        super().__init__(range(0), size, rank, shuffle=False)
        self.dataset, self._run_length, self._pads = draw, run_length, pads

    def __len__(self) -> int:
        return share_of(len(self.dataset), self.rank, self.num_replicas, self._pads)

    def __iter__(self) -> Iterator[Any]:
        items, round_length = self.dataset.next_pass(), self.num_replicas * self._run_length
        first = one_round = list(itertools.islice(items, round_length))
        while len(one_round) == round_length:
            yield from one_round[self.rank * self._run_length : (self.rank + 1) * self._run_length]
            one_round = list(itertools.islice(items, round_length))
        share = share_of(len(one_round), self.rank, self.num_replicas, pads=True)
        padded = itertools.chain(one_round, itertools.cycle(first) if self._pads else ())
        yield from itertools.islice(padded, self.rank * share, (self.rank + 1) * share)

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        if callable(getattr(self.dataset._sampler, "set_epoch", None)):
            self.dataset._sampler.set_epoch(epoch)


class _StandIn:
    """Shows the attributes of the sampler that it stands in for, so Lightning tells it of an epoch as on one device."""

    _sampler: Any

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_sampler" not in vars(self):
            raise AttributeError(name)
        return getattr(self._sampler, name)


class DealtBatches(_StandIn, Dealer):
    """Gives whole batches to the ranks in turn. A last round that is short is filled up from the first."""

    def __init__(self, draw: Draw, rank: int, size: int, pads: bool) -> None:
        self._sampler, self.rank, self.num_replicas = draw._sampler, rank, size
        self._draw, self._pads = draw, pads

    def __len__(self) -> int:
        return share_of(len(self._draw), self.rank, self.num_replicas, self._pads)

    def __iter__(self) -> Iterator[Any]:
        return self.deal(self._pads)

    def deal(self, pads: bool) -> Iterator[Any]:
        # A generator, because a loader with workers asks for two iterators and uses the second.
        first, count = [], 0
        for count, batch in enumerate(self._draw.next_pass(), 1):
            if count <= self.rank:
                first.append(copy.copy(batch))  # a sampler may fill one list again and again
            if (count - 1) % self.num_replicas == self.rank:
                yield batch
        rest = count % self.num_replicas
        if pads and 0 < rest <= self.rank:
            yield first[(self.rank - rest) % len(first)]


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


def draw_of(sampler: Any) -> Draw | None:
    """Return the draw that this sampler deals, if it is one of ours or Lightning's wrapper around one."""
    fields = getattr(sampler, "__dict__", {})
    draw = fields.get("_draw", fields.get("dataset"))
    return draw if isinstance(draw, Draw) else None
