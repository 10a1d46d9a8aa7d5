"""Sending one backward's buckets, in the agreed order, as their gradients come."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from .ballot import Topic
from .buckets import Bucket, Layout, Transport
from .council import Council


class Intent(NamedTuple):
    """A rank's vote before backward."""

    buckets: list[int]
    signature: int | None  # None if the graph is known to hide gradients
    may_communicate: bool
    roster_is_stale: bool


class Dispatch:
    def __init__(
        self, council: Council, layout: Layout, transport: Transport, intent: Intent, expected: list[int] | None
    ) -> None:
        """Casts the vote. Its result is read when the first bucket is full, so that the wait is hidden."""
        self.plan: list[Bucket] = []
        self.arrivals: list[int] = []
        self.late: set[int] = set()  # buckets that left before one of their gradients came
        self.roster_is_stale = False
        self._layout, self._home, self._transport, self._intent = layout, layout.home, transport, intent
        self._count_collectives = council.count_collectives or int
        self._sent: set[Bucket] = set()
        self._awaited = dict(Counter(map(self._home.get, expected or ())))
        self._overlaps = expected is not None
        self._reentered = self._order_matters = self._is_agreed = self._vote_failed = False
        self._result = council.cast(Topic.BACKWARD, intent)
        # A rank must not enter a collective inside backward while another waits for it in the vote.
        if intent.may_communicate or not council.is_private:
            self._agree()
        self._own_collectives = self._count_collectives()

    def on_gradient(self, index: int) -> None:
        self.arrivals.append(index)
        bucket = self._home.get(index)
        if bucket is None:
            return
        if bucket in self._sent:
            self.late.add(bucket.index)
            return
        awaited = self._awaited[bucket] = self._awaited.get(bucket, 0) - 1
        if awaited == 0:
            self._agree()
            # What a nested backward touches can differ between ranks whose graphs look the same.
            if self._overlaps and not (self._reentered and self._order_matters):
                self._send_ready()

    def on_reentry(self) -> None:
        self._reentered = True

    def send_rest(self) -> None:
        self._agree()
        self._awaited = {}
        self._send_ready()

    @property
    def saw_other_collectives(self) -> bool:
        return self._count_collectives() != self._own_collectives

    def _agree(self) -> None:
        if self._is_agreed:
            return
        if self._vote_failed:
            raise RuntimeError("the ranks could not agree on this backward")
        self._vote_failed = True
        intents = self._result()
        self._is_agreed, self._vote_failed = True, False
        self.roster_is_stale = any(intent.roster_is_stale for intent in intents)
        if not self.roster_is_stale:
            wanted = {index for intent in intents for index in intent.buckets}
            self.plan = [self._layout.buckets[index] for index in sorted(wanted)]
        # Among a backward's own collectives, buckets keep one order only if the ranks run the same graph.
        self._order_matters = any(intent.may_communicate for intent in intents)
        same_graph = all(intent.signature == self._intent.signature is not None for intent in intents)
        self._overlaps &= same_graph or not self._order_matters

    def _send_ready(self) -> None:
        for bucket in self.plan[len(self._sent) :]:
            if self._awaited.get(bucket, 0) > 0:
                return
            before = self._count_collectives()
            bucket.send(self._transport, is_last=bucket is self.plan[-1])
            self._sent.add(bucket)
            self._own_collectives += self._count_collectives() - before
