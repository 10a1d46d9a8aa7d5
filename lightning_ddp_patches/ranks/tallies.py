"""Named numbers that travel with a question, and are merged over whichever ranks gave them."""

from __future__ import annotations

import math
from typing import Any, Dict, Iterable, NamedTuple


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

    def merged_with(self, other: Tally) -> Tally:
        has_nan = math.isnan(self.lowest) or math.isnan(other.lowest)
        return Tally(
            total=self.total + other.total,
            weight=self.weight + other.weight,
            lowest=math.nan if has_nan else min(self.lowest, other.lowest),
            highest=math.nan if has_nan else max(self.highest, other.highest),
            ranks=self.ranks + other.ranks,
            is_double=self.is_double or other.is_double,
        )


Tallies = Dict[Any, Tally]  # by keys that have been through `portable`, or tuples of such


def tallies_of(**numbers: float) -> Tallies:
    return {name: Tally.of(float(number)) for name, number in numbers.items()}


def merge_tallies(of_ranks: Iterable[Tallies]) -> Tallies:
    merged: Tallies = {}
    for tallies in of_ranks:
        for key, tally in tallies.items():
            merged[key] = merged[key].merged_with(tally) if key in merged else tally
    return merged


def portable(key: Any) -> str:
    """A user's key as every rank spells it. Its class, such as an enum in a function, may not pickle."""
    return str.__str__(key) if isinstance(key, str) else str(key)
