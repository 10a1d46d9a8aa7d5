"""Guesses at what a backward will bring. A wrong guess costs time, never correctness."""

from __future__ import annotations

from collections import Counter, deque
from typing import Hashable, NamedTuple, Sequence

from ..parameter_index import Reach

_REMEMBERED_GRAPHS = 32
_LONGEST_PERIOD = 16
_SHORTEST_RUN, _LONGEST_RUN = 3, 100


class Plan(NamedTuple):
    buckets: Sequence[int]  # every rank sends these, in this order
    expected: Sequence[int] | None  # a slot for each gradient to come. None holds the buckets until backward ends
    reason: str
    is_steady: bool = False  # it follows from earlier backwards
    is_among_collectives: bool = False  # of backward's own


class PlanHistory:
    """Is fed only what all ranks have agreed, so every rank predicts the same plan, or none, without a vote."""

    def __init__(self) -> None:
        self._recent: deque[tuple[Hashable, Plan | None]] = deque(maxlen=_LONGEST_PERIOD)  # latest first
        self._runs = [0] * _LONGEST_PERIOD  # at p - 1: how many backwards in a row were like the one p before
        self._required = _SHORTEST_RUN
        self._age: int | None = None  # of the backward that the next is expected to be like

    @property
    def prediction(self) -> Plan | None:
        return None if self._age is None else self._recent[self._age][1]

    def record(self, key: Hashable, plan: Plan | None) -> None:
        """`plan` is what would have suited the backward that `key` stands for. None if the ranks differed in it."""
        if self._age is not None and key != self._recent[self._age][0]:
            # Be slower to trust a pattern that keeps breaking, such as five steps of a critic and then another kind.
            had_lasted = self._runs[self._age] > _LONGEST_RUN
            self._required = _SHORTEST_RUN if had_lasted else min(4 * self._required, _LONGEST_RUN)
        for age, (earlier, _) in enumerate(self._recent):
            self._runs[age] = self._runs[age] + 1 if plan and key == earlier else 0
        self._recent.appendleft((key, plan))
        trusted = [age for age, run in enumerate(self._runs) if run >= self._required and run > age]
        self._age = max(trusted, key=self._runs.__getitem__, default=None)

    def clear(self) -> None:
        self._recent.clear()
        self._runs, self._age = [0] * _LONGEST_PERIOD, None


class GradientPredictor:
    """Learns, on one rank, which gradients the Python `Function`s of a graph hide."""

    def __init__(self) -> None:
        self._arrivals: dict[int, Counter[int]] = {}  # by signature, for graphs that hid gradients
        self._plain: set[int] = set()  # signatures of graphs that hid none
        self._functions: set[str] = set()

    def expect(self, reach: Reach) -> list[int] | None:
        """One entry for each gradient to come, so a slot may repeat. None if there is no telling."""
        if reach.signature in self._arrivals:
            return list(self._arrivals[reach.signature].elements())
        unknown = reach.functions and self._arrivals and reach.signature not in self._plain
        return None if unknown else reach.visible

    def may_hide_gradients(self, reach: Reach) -> bool:
        return bool(reach.functions) and reach.signature not in self._plain

    def has_new_function(self, reach: Reach) -> bool:
        return not self._functions.issuperset(reach.functions)

    def learn(self, reach: Reach, arrivals: list[int]) -> None:
        if not reach.functions or not arrivals:
            return
        self._functions.update(reach.functions)
        if len(self._arrivals) + len(self._plain) > _REMEMBERED_GRAPHS:
            self._plain.clear()
            self._arrivals = dict(list(self._arrivals.items())[-_REMEMBERED_GRAPHS // 2 :])
        if len(arrivals) <= len(reach.visible) and set(arrivals).issubset(reach.visible):
            self._plain.add(reach.signature)
        else:
            # The most ever seen: a bucket that waits in vain is cheaper than one that is sent twice.
            self._arrivals[reach.signature] = self._arrivals.get(reach.signature, Counter()) | Counter(arrivals)

    def forget_slots(self) -> None:
        self._arrivals.clear()
        self._plain.clear()
