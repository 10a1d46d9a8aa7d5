"""Reduces named numbers by their names, in a collective that always has one shape.

Ranks that give the same keys need that one all-reduce. Because its shape is fixed it also pairs, without harm, with
the exchange of a rank that has other keys or is at a later point. Only then do the keys themselves travel.
"""

from __future__ import annotations

import math
from typing import Any, Callable, Dict, NamedTuple, Sequence

import torch
import torch.distributed as dist

from .collectives import Ranks, digest_of

_KEYS_INLINE = 8  # more take a second all-reduce
_HEADER = 5  # a 1 for being present, and four numbers of the keys' digest
_NUMBERS_OF_A_KEY = 6  # its total, its weight, and four of its value's digest
_LENGTH = _HEADER + _KEYS_INLINE * _NUMBERS_OF_A_KEY
_HALF_DIGEST = 1 << 20  # so small that the squares of 8,192 ranks add up exactly


class Tally(NamedTuple):
    """One key's value on one rank, or merged over several."""

    total: float
    weight: float
    lowest: float  # of several unequal values these two are known only `with_extremes`
    highest: float
    ranks: int = 1
    is_unanimous: bool = True
    is_double: bool = False

    @staticmethod
    def of(value: float, weight: float = 1.0, is_double: bool = False) -> Tally:
        return Tally(value * weight, weight, value, value, is_double=is_double)

    def reduced(self, how: str) -> float:
        """Return the mean, sum, min or max."""
        return {"sum": self.total, "min": self.lowest, "max": self.highest}.get(how, self.total / (self.weight or 1))

    def merged_with(self, other: Tally) -> Tally:
        has_nan = math.isnan(self.lowest) or math.isnan(other.lowest)
        return Tally(
            total=self.total + other.total,
            weight=self.weight + other.weight,
            lowest=math.nan if has_nan else min(self.lowest, other.lowest),
            highest=math.nan if has_nan else max(self.highest, other.highest),
            ranks=self.ranks + other.ranks,
            is_unanimous=self.is_unanimous and other.is_unanimous and repr(self.lowest) == repr(other.lowest),
            is_double=self.is_double or other.is_double,
        )


Tallies = Dict[Any, Tally]  # by keys that pickle, and have one `repr` on all ranks


class Exchanged(NamedTuple):
    tallies: Tallies
    were_alike: bool  # every rank gave these keys, in this order and at this point
    earliest_point: int
    latest_point: int
    has_met_no_more: bool = False  # some rank has said that it has no more, and does not listen


def exchange(
    ranks: Ranks,
    tallies: Tallies,
    point: int = 0,
    with_extremes: bool = False,
    if_unlike: Callable[[], Tallies] | None = None,
) -> Exchanged:
    """Merge the ranks' tallies. `point` is a number that says how far this rank has come in its loop.

    If the ranks' keys or points differ, this rank gives `if_unlike()` in the place of `tallies`.
    """
    numbers = [number for tally in tallies.values() for number in _numbers_of(tally)]
    is_inline = len(tallies) <= _KEYS_INLINE
    message = [1.0, *_with_squares((point, *tallies)), *(numbers if is_inline else ())]
    sums = ranks.total(message + [0.0] * (_LENGTH - len(message)))
    present = int(sums[0])
    are_alike = _are_equal(sums[1:_HEADER], present)
    needs_second_round = not (are_alike and is_inline)

    if present < ranks.size:
        merged = tallies if needs_second_round else _tallies_from(sums[_HEADER:], tallies, present)
        return Exchanged(merged, False, point, point, has_met_no_more=True)
    if not are_alike:
        return _exchange_keys(ranks, if_unlike() if if_unlike else tallies, point)
    merged = _tallies_from(ranks.total(numbers) if needs_second_round else sums[_HEADER:], tallies, present)
    if with_extremes and not all(tally.is_unanimous for tally in merged.values()):
        merged = _with_extremes(ranks, merged)
    return Exchanged(merged, True, point, point)


class NoMore:
    """Takes the place of an exchange on a rank that has no more values. That rank does not wait for it."""

    def __init__(self, ranks: Ranks) -> None:
        self._message = torch.zeros(_LENGTH, dtype=torch.float64, device=ranks.device)
        self._work = ranks.start_reducing_numbers(self._message, dist.ReduceOp.SUM)

    def wait(self) -> None:
        self._work.wait()

    def has_met_a_value(self) -> bool:
        self.wait()
        return bool(self._message[0])


def portable(key: Any) -> str:
    """Return a user's key as every rank spells it. Its class, such as an enum in a function, may not pickle."""
    return str.__str__(key) if isinstance(key, str) else str(key)


def _with_squares(value: object) -> list[float]:
    """Return numbers whose sums over the ranks show whether all gave this value. See `_are_equal`."""
    first, second = divmod(digest_of(repr(value).encode()) % _HALF_DIGEST**2, _HALF_DIGEST)
    return [first, first**2, second, second**2]


def _are_equal(sums: Sequence[float], count: int) -> bool:
    """Numbers are all equal exactly if their variance is zero."""
    first, first_squares, second, second_squares = map(int, sums)
    return count * first_squares == first**2 and count * second_squares == second**2


def _numbers_of(tally: Tally) -> list[float]:
    return [tally.total, tally.weight, *_with_squares(tally.lowest)]


def _tallies_from(sums: Sequence[float], own: Tallies, count: int) -> Tallies:
    merged = {}
    for place, (key, tally) in enumerate(own.items()):
        total, weight, *digests = sums[place * _NUMBERS_OF_A_KEY : (place + 1) * _NUMBERS_OF_A_KEY]
        merged[key] = tally._replace(total=total, weight=weight, ranks=count, is_unanimous=_are_equal(digests, count))
    return merged


def _with_extremes(ranks: Ranks, tallies: Tallies) -> Tallies:
    # Back ends differ in what the maximum of a NaN is, so that has a flag.
    mine = [number for tally in tallies.values() for number in (math.isnan(tally.lowest), -tally.lowest, tally.highest)]
    numbers = iter(ranks.highest(mine))
    merged = {}
    for (key, tally), has_nan, minus_lowest, highest in zip(tallies.items(), numbers, numbers, numbers):
        lowest, highest = (math.nan, math.nan) if has_nan else (-minus_lowest, highest)
        merged[key] = tally._replace(lowest=lowest, highest=highest)
    return merged


def _exchange_keys(ranks: Ranks, tallies: Tallies, point: int) -> Exchanged:
    points, of_ranks = zip(*ranks.gather((point, tallies)))
    merged: Tallies = {}
    for theirs in of_ranks:
        for key, tally in theirs.items():
            merged[key] = merged[key].merged_with(tally) if key in merged else tally
    return Exchanged(merged, False, min(points), max(points))
