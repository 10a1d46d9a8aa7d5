"""Agreements as all-reduces on the job's own group. Every rank has to make the same calls, in the same order."""

from __future__ import annotations

import ctypes
import hashlib
import math
import pickle
from collections import deque
from typing import Any, Generic, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from .masks import lowest_of
from .tallies import Tallies, Tally
from .traffic import unwatched

_Value = TypeVar("_Value")
_Record = TypeVar("_Record", bound=tuple)  # type: ignore[type-arg]
_DIGEST_BYTES = 8
_ALL_ONES = (1 << 8 * _DIGEST_BYTES) - 1


class Alike(NamedTuple):
    """A field of a vote, which tells afterwards whether every rank gave the same value."""

    digest: int
    is_unanimous: bool = True

    @staticmethod
    def of(value: object) -> Alike:
        """For a value whose `repr` is the same on every rank that has it."""
        return Alike(digest_of(repr(value).encode()))


def digest_of(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=_DIGEST_BYTES).digest(), "little")


class Held(Generic[_Value]):
    def __init__(self, value: _Value, ranks: int) -> None:
        self.value, self.ranks = value, ranks  # a mask of those that gave it


class _Pickled(NamedTuple):
    content: Alike


class Collectives:
    def __init__(self, group: Any, device: torch.device) -> None:
        self.group, self.device = group, device
        self.rank: int = group.rank()
        self.size: int = group.size()
        self._widths: dict[type, list[int]] = {}  # of each kind of record's fields. They grow alike on all ranks
        # If gloo's thread were the last to hold one, it would enter Python to free it. A loader worker that is
        # forked at that moment never starts.
        self._kept_alive: deque[torch.Tensor] = deque(maxlen=4)

    def vote(self, mine: _Record) -> _Record:
        """Merge a named tuple over the ranks. Its fields are flags and masks, which are ORed, or `Alike`.

        NCCL has no OR, so each bit travels as a byte and the maximum is taken.
        """
        widths = self._widths.setdefault(type(mine), [2 * _DIGEST_BYTES] * len(mine))
        while True:
            exponents = bytes(0 if isinstance(field, Alike) else field.bit_length().bit_length() for field in mine)
            merged = self._maximum(exponents + b"".join(map(_encoded, mine, widths)))
            needed = [max(width, 1 << exponent) for width, exponent in zip(widths, merged)]
            if needed == widths:
                break
            widths[:] = needed
        fields: list[Any] = []
        start = len(mine)
        for field, width in zip(mine, widths):
            fields.append(_decoded(field, merged[start : start + width]))
            start += width
        return type(mine)(*fields)

    def abstain(self, fields: int) -> None:
        """Take part in a vote of so many `Alike`s without waiting for it. None of them comes out unanimous."""
        abstention = torch.zeros(fields * (1 + 2 * _DIGEST_BYTES), dtype=torch.uint8, device=self.device)
        abstention[fields:] = 255
        self._start(abstention, dist.ReduceOp.MAX)

    def gather(self, mine: _Value) -> list[Held[_Value]]:
        """The ranks' values, lowest rank first. One that several ranks have travels once."""
        pickled = pickle.dumps(mine)
        digest = digest_of(pickled)
        if self.vote(_Pickled(Alike(digest))).content.is_unanimous:
            return [Held(mine, (1 << self.size) - 1)]
        labels = torch.zeros(self.size, 2, dtype=torch.int64, device="cpu")
        labels[self.rank, 0], labels[self.rank, 1] = digest >> 1, len(pickled)
        holders: dict[tuple[int, int], int] = {}
        for rank, (label, length) in enumerate(self._reduce(labels, dist.ReduceOp.SUM).tolist()):
            holders[label, length] = holders.get((label, length), 0) | 1 << rank
        parts = [pickled if lowest_of(ranks) == self.rank else bytes(size) for (_, size), ranks in holders.items()]
        merged, held, start = self._maximum(b"".join(parts)), [], 0
        for (_, length), ranks in holders.items():
            held.append(Held(pickle.loads(merged[start : start + length]), ranks))
            start += length
        return held

    def add_up(self, mine: Tallies, with_extremes: bool) -> Tallies:
        """For tallies that have the same keys, in the same order, on every rank."""
        own = list(mine.values())
        sums = self._reduce_numbers([[each.total, each.weight, math.isnan(each.lowest)] for each in own], "SUM")
        extremes = [[-each.lowest, each.highest] for each in own]
        extremes = self._reduce_numbers(extremes, "MAX") if with_extremes else extremes
        merged = {}
        for (key, tally), (total, weight, nans), (minus_lowest, highest) in zip(mine.items(), sums, extremes):
            lowest, highest = (math.nan, math.nan) if nans else (-minus_lowest, highest)
            merged[key] = Tally(total, weight, lowest, highest, self.size, tally.is_double)
        return merged

    def close(self) -> None:
        self._kept_alive.clear()

    def _reduce_numbers(self, rows: list[list[float]], operation: str) -> Any:
        numbers = torch.tensor(rows, dtype=torch.float64, device="cpu")
        return self._reduce(numbers, getattr(dist.ReduceOp, operation)).tolist()

    def _maximum(self, data: bytes) -> bytes:
        tensor = torch.empty(len(data), dtype=torch.uint8, device="cpu")
        ctypes.memmove(tensor.data_ptr(), data, len(data))
        tensor = self._reduce(tensor, dist.ReduceOp.MAX)
        return ctypes.string_at(tensor.data_ptr(), len(data))

    def _reduce(self, tensor: torch.Tensor, operation: Any) -> torch.Tensor:
        tensor = tensor.to(self.device)
        self._start(tensor, operation).wait()
        return tensor.cpu()

    def _start(self, tensor: torch.Tensor, operation: Any) -> Any:
        options = dist.AllreduceOptions()
        options.reduceOp = operation
        self._kept_alive.append(tensor)
        return unwatched(self.group, "allreduce")([tensor], options)


def _encoded(field: Alike | int, width: int) -> bytes:
    if isinstance(field, Alike):  # beside its complement, whose maximum tells the minimum
        return b"".join((half & _ALL_ONES).to_bytes(_DIGEST_BYTES, "little") for half in (field.digest, ~field.digest))
    return bin(field)[:1:-1].encode().ljust(width, b"0")[:width]


def _decoded(mine: Alike | int, merged: bytes) -> Alike | int:
    if isinstance(mine, Alike):
        return Alike(int.from_bytes(merged[:_DIGEST_BYTES], "little"), merged == _encoded(mine, len(merged)))
    return int(merged[::-1], 2)
