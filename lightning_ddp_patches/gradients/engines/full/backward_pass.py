"""One backward on the full engine: gradients come, and buckets leave in the agreed order as they fill."""

from __future__ import annotations

from collections import Counter
from typing import Callable

from ....patching.overriding import override
from ..engine import Pass, State, SyncRule
from ..graph import Graph
from ..parameter_index import Reach
from .buckets import Bucket
from .layout import Layout
from .prediction import Plan


class BackwardPass(Pass):
    def __init__(
        self, graph: Graph, sync_rule: SyncRule, has_company: bool, layout: Layout, send: Callable[[Bucket, bool], None]
    ) -> None:
        """`send` gets a bucket, and whether it is the last."""
        super().__init__(graph, sync_rule, has_company)
        self.due: list[int] = []  # slots whose earlier, local gradients go along
        self.postponed: list[int] = []  # and those whose wait for their optimizer's turn
        self.reach: Reach | None = None  # None while the graph has not been walked
        self.plan: Plan | None = None
        self.arrivals: list[int] = []  # a slot for each gradient that has come
        self.arrivals_awaited = 1  # nothing can be due with fewer, so most gradients cost only an append
        self.sent: list[Bucket] = []
        self.is_retry = False
        self.sits_out = False  # its loss is a placeholder
        self.had_collectives = False  # other than its buckets
        self.own_collectives = 0  # the group's count, had backward issued none
        self._layout, self._bucket_of, self._send = layout, layout.bucket_of, send
        # Numbers of gradients. None stands for no bucket.
        self._expected: Counter[Bucket | None] = Counter()
        self._arrived: Counter[Bucket | None] = Counter()
        self._arrived_when_sent: list[int] = []
        self._counted = 0  # of the arrivals
        self._expected_count = 0
        self._sends_early = self.has_reentered = False

    @property
    def is_as_foreseen(self) -> bool:
        return bool(self.plan and self.plan.is_steady and self.arrivals == self.plan.expected)

    def follow(self, plan: Plan) -> None:
        self.plan, self._sends_early = plan, plan.expected is not None
        self._expected.update(map(self._bucket_of.get, plan.expected or ()))
        self._expected_count = len(plan.expected or ())

    def resume(self, suspended: BackwardPass) -> None:
        """Its buckets have left already, with gradients that no longer count."""
        self.plan, self.sent, self.is_retry = suspended.plan, suspended.sent, bool(suspended.sent)

    def hold_buckets(self) -> None:
        self._sends_early = False

    @override
    def note_reentry(self, nested: Graph) -> bool:
        self.has_reentered = True
        for bucket in self.sent:
            bucket.guard_views()
        # What a nested backward touches can differ between ranks whose graphs look the same.
        if self.plan and self.plan.is_among_collectives:
            self.hold_buckets()
        return False

    def send_full_buckets(self) -> None:
        """When the arrivals have reached `arrivals_awaited`."""
        to_come = self._expected_count - len(self.arrivals)
        awaited = self._send_buckets(only_full=True) if self._sends_early else 0
        self.arrivals_awaited = len(self.arrivals) + min(awaited or to_come, to_come)
        if to_come <= 0:
            self.on_last_gradient()

    def send_rest(self) -> None:
        self._send_buckets(only_full=False)

    def late_buckets(self) -> list[int]:
        """Those that left before one of their gradients came."""
        if self.is_retry:
            return [bucket.index for bucket in self.sent]
        self._count_arrivals()
        sent = zip(self.sent, self._arrived_when_sent)
        return [bucket.index for bucket, arrived in sent if self._arrived.get(bucket, 0) != arrived]

    def _count_arrivals(self) -> None:
        if self._counted < len(self.arrivals):
            new = self.arrivals[self._counted :]
            self._counted += len(new)
            self._arrived.update(map(self._bucket_of.get, new))

    def _send_buckets(self, only_full: bool) -> int:
        """Returns the number of gradients that the next bucket waits for, or 0 if all have left."""
        self._count_arrivals()
        planned = self.plan.buckets if self.plan else ()
        for index in planned[len(self.sent) :]:
            bucket = self._layout.buckets[index]
            arrived = self._arrived.get(bucket, 0)
            awaited = self._expected.get(bucket, 0) - arrived
            if only_full and awaited > 0:
                return awaited
            self.state = State.COMMITTED
            self._send(bucket, index == planned[-1])
            if only_full and (self.has_reentered or (self.reach and self.reach.functions)):
                bucket.guard_views()
            self.sent.append(bucket)
            self._arrived_when_sent.append(arrived)
        return 0
