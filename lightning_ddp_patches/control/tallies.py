"""Named numbers that travel with a vote, and are merged over whichever ranks gave them."""

from __future__ import annotations

import math
from typing import Any, Dict, NamedTuple, Tuple


class Tally(NamedTuple):
    total: float
    weight: float
    lowest: float
    highest: float
    ranks: int = 1
    is_double: bool = False

    @staticmethod
    def of(value: float, weight: float = 1.0, is_double: bool = False) -> Tally:
        return Tally(value * weight, weight, value, value, 1, is_double)

    @property
    def is_unanimous(self) -> bool:
        return self.lowest == self.highest

    def reduced(self, how: str) -> float:
        """`how` is mean, sum, min or max."""
        return {"sum": self.total, "min": self.lowest, "max": self.highest}.get(how, self.total / (self.weight or 1))


Tallies = Dict[Any, Tally]  # by strings, or tuples of plain values
PlainTallies = Dict[Any, Tuple[Any, ...]]  # as `marshal` takes them


def merge_tallies(first: PlainTallies, second: PlainTallies) -> PlainTallies:
    return {**first, **{key: _merge(first[key], each) if key in first else each for key, each in second.items()}}


def _merge(first: tuple[Any, ...], second: tuple[Any, ...]) -> tuple[Any, ...]:
    a, b = Tally(*first), Tally(*second)
    has_nan = math.isnan(a.lowest) or math.isnan(b.lowest)
    extremes = (math.nan, math.nan) if has_nan else (min(a.lowest, b.lowest), max(a.highest, b.highest))
    return (a.total + b.total, a.weight + b.weight, *extremes, a.ranks + b.ranks, a.is_double or b.is_double)
