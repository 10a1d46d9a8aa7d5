"""Which gradients a backward will bring. A wrong forecast costs time, never correctness."""

from __future__ import annotations

from collections import Counter

from .roster import Reach

_REMEMBERED_GRAPHS = 32


class Forecast:
    def __init__(self, sees_collectives: bool) -> None:
        self._sees_collectives = sees_collectives
        self._arrivals: dict[int, Counter[int]] = {}  # by signature, for graphs that hid gradients
        self._plain: set[int] = set()  # signatures of graphs that hid none
        self._functions: set[str] = set()
        self._backwards = 0
        self._had_collectives = False

    def expect(self, reach: Reach) -> list[int] | None:
        """One entry for each gradient to come, so a parameter may repeat. None if there is no telling."""
        if reach.signature in self._arrivals:
            return list(self._arrivals[reach.signature].elements())
        unknown = reach.functions and self._arrivals and reach.signature not in self._plain
        return None if unknown else reach.visible

    def may_communicate(self, reach: Reach) -> bool:
        """Whether this backward may have collectives of its own, as SyncBatchNorm has."""
        if not self._sees_collectives:
            return bool(reach.functions)
        return self._had_collectives or not self._backwards or not self._functions.issuperset(_names(reach))

    def learn(self, reach: Reach, arrivals: list[int], had_collectives: bool) -> None:
        self._backwards += 1
        self._had_collectives |= had_collectives
        if not reach.functions:
            return
        self._functions.update(_names(reach))
        if len(self._arrivals) + len(self._plain) > _REMEMBERED_GRAPHS:
            self._plain.clear()
            self._arrivals = dict(list(self._arrivals.items())[-_REMEMBERED_GRAPHS // 2 :])
        if len(arrivals) <= len(reach.visible) and set(arrivals).issubset(reach.visible):
            self._plain.add(reach.signature)
        else:
            # The most ever seen: a bucket that waits in vain is cheaper than one that is sent twice.
            self._arrivals[reach.signature] = self._arrivals.get(reach.signature, Counter()) | Counter(arrivals)


def _names(reach: Reach) -> set[str]:
    return {f"{function.__module__}.{function.__name__}" for function in reach.functions}
