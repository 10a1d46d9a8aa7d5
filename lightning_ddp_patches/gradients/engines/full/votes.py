"""What a rank says before and after a backward. Masks and flags are merged by a bitwise OR over the ranks."""

from __future__ import annotations

from typing import NamedTuple

from ....ranks.collectives import Alike
from ....ranks.masks import members_of
from .prediction import Plan


class StartVote(NamedTuple):
    """Held only when no plan follows from earlier backwards."""

    buckets: int  # a mask of those that the rank expects to need
    graph: Alike
    hides_gradients: int
    may_communicate: int  # backward may have collectives of its own, as SyncBatchNorm has
    parameters_moved: int

    def plan(self, expected: list[int] | None) -> Plan:
        if self.parameters_moved:
            return Plan((), None, "parameters were moved or cast, so the buckets are laid out anew")
        buckets = members_of(self.buckets)
        # Among a backward's own collectives, buckets keep one order only if the ranks run the same graph.
        if self.may_communicate and (self.hides_gradients or not self.graph.is_unanimous):
            return Plan(buckets, None, "backward may have collectives, and the ranks' graphs may differ")
        reason = "voted, for a new graph that may hide gradients" if expected is None else "voted"
        return Plan(buckets, expected, reason, is_among_collectives=bool(self.may_communicate))


class EndVote(NamedTuple):
    # Masks of slots.
    dense: int
    sparse: int
    passed_over: int  # have a local gradient that stays local
    postponed: int  # those of them that are due by their optimizer's step
    # A mask of the buckets that left before one of their gradients came.
    late_buckets: int
    gradients: Alike  # which the rank has
    order: Alike  # in which they came
    is_retry: Alike  # of a backward that raised
    step: Alike
    epoch_length: Alike
    # Flags.
    had_collectives: int
    has_hook: int
    parameters_moved: int
    parameters_changed: int  # some are to be admitted or dropped
    # The bulletin.
    wants_to_stop: int
    wants_to_end_epoch: int
    has_epoch_values: int
    uneven_epoch: int
    changed_patches: int

    @property
    def ranks_were_alike(self) -> bool:
        return all(each.is_unanimous for each in (self.gradients, self.order, self.step, self.epoch_length))

    def with_changes(self, dropped: int, dense: int, sparse: int) -> EndVote:
        """An admitted parameter may have the slot of a dropped one."""
        return self._replace(
            dense=self.dense & ~dropped | dense,
            sparse=self.sparse & ~dropped | sparse,
            passed_over=self.passed_over & ~dropped,
            postponed=self.postponed & ~dropped,
        )
