"""Sending one backward's buckets, in the agreed order, as their gradients come."""

from __future__ import annotations

from collections import Counter
from typing import Callable

from .buckets import Bucket, Transport


class Dispatch:
    def __init__(
        self,
        plan: list[Bucket],
        home: dict[int, Bucket],
        transport: Transport,
        count_collectives: Callable[[], int] | None,
    ) -> None:
        self.plan = plan
        self.arrivals: list[int] = []
        self.late: set[int] = set()  # buckets that left before one of their gradients came
        self._home, self._transport = home, transport
        self._count_collectives = count_collectives or int
        self._sent: set[Bucket] = set()
        self._awaited: dict[Bucket | None, int] = {}
        self._overlaps = False
        self._stops_at_reentry = False
        self._own_collectives = self._count_collectives()

    def overlap(self, expected: list[int], stop_at_reentry: bool) -> None:
        """Send each bucket as soon as its expected gradients are in, while backward goes on."""
        self._awaited = dict(Counter(map(self._home.get, expected)))
        self._overlaps, self._stops_at_reentry = True, stop_at_reentry
        self._send_ready()

    def on_gradient(self, index: int) -> None:
        self.arrivals.append(index)
        bucket = self._home.get(index)
        if bucket in self._sent:
            self.late.add(self._home[index].index)
            return
        awaited = self._awaited[bucket] = self._awaited.get(bucket, 0) - 1
        if awaited == 0 and self._overlaps:
            self._send_ready()

    def on_reentry(self) -> None:
        # What a nested backward touches can differ between ranks whose graphs look the same.
        self._overlaps &= not self._stops_at_reentry

    def send_rest(self) -> None:
        self._awaited = {}
        self._send_ready()

    @property
    def saw_other_collectives(self) -> bool:
        return self._count_collectives() != self._own_collectives

    def _send_ready(self) -> None:
        for bucket in self.plan[len(self._sent) :]:
            if self._awaited.get(bucket, 0) > 0:
                return
            before = self._count_collectives()
            bucket.send(self._transport, is_last=bucket is self.plan[-1])
            self._sent.add(bucket)
            self._own_collectives += self._count_collectives() - before
