"""Fetches one epoch's batches so that it ends at the same batch on every rank.

If the loaders have lengths, those say where. Otherwise each fetch has a notice, as torch's `Join` has, which a rank
waits for only at the end of its own data.
"""

from __future__ import annotations

import math
from typing import Any

from ...fit.fit import Fit
from ...ranks.notices import Notices
from ..nests import copy_of
from .batch_feed import Fetch, Fetched
from .standing_by import StandingBy


class EvenEpoch:
    FIELDS_OF_NOTICE = 3  # whether this rank has a batch, whether it has another, and how many it has had

    def __init__(
        self,
        fit: Fit,
        stock: Fetch,
        first_index: int,
        own_count: float,
        counts: tuple[float, float],
        notices: Notices | None,
        standing_by: StandingBy,
    ) -> None:
        self._fit, self._stock, self._notices, self._standing_by = fit, stock, notices, standing_by
        self._own_count, self._longest = own_count, counts[1]
        self.count = self._own_batches = first_index  # `count` is of all batches so far
        self.shortest = math.inf if notices else counts[0]  # as far as this rank has heard
        self._has_more = self._does_any_rank_have_more = True
        self._has_compared = False
        self._spare: Any = None

    def fetch(self) -> Fetched | None:
        mine = self._stock() if self._has_more and self.count < self._own_count else None
        self._own_batches += mine is not None
        self._has_more = mine is not None and not mine.is_last and self.count + 1 < self._own_count
        if not self._fit.in_lockstep:
            return mine
        if not self._does_any_rank_have_more:
            return None
        if mine and self._notices and self._has_more and self._is_passed_over(mine):
            self.count += 1
            return mine  # the other ranks' fetch pairs with this rank's next
        # A stream that claims a length is not read ahead, so any of its batches may turn out to be the last.
        if mine and not (self._has_more and self._own_count == math.inf):
            self._spare = copy_of(mine.item)  # hooks may change a batch's containers in place
        does_any_rank_have_one, self._does_any_rank_have_more = self._compare(mine)
        if not does_any_rank_have_one:
            return None
        self.count += 1
        is_shorter = not self._has_more or (self._notices is None and self._own_count < self._longest)
        if mine is None or (is_shorter and self._does_any_rank_have_more):
            self._standing_by.before_batch(is_repeated=mine is None)
        return Fetched(mine.item if mine else copy_of(self._spare), is_last=not self._does_any_rank_have_more)

    def _is_passed_over(self, fetched: Fetched) -> bool:
        """Return True for a batch that is None, and in which the other ranks synchronise."""
        batch = fetched.item[0] if self._fit.internals.loop.fetches_indices else fetched.item
        return batch is None and not self._fit.accumulates_at(self.count)

    def _compare(self, mine: Fetched | None) -> tuple[bool, bool]:
        """Return whether any rank has a batch now, and whether any has one after it."""
        is_first, self._has_compared = not self._has_compared, True
        if self._notices is None:
            if is_first and self.shortest <= self.count < self._longest:
                self._borrow(mine)
            return self.count < self._longest, self.count + 1 < self._longest
        self._notices.send([mine is not None, self._has_more, self._own_batches])
        if self._has_more and not is_first:
            return True, True
        (any_has_one, any_has_more, _), (all_have_one, _, fewest) = self._notices.read()
        if not all_have_one:
            self.shortest = fewest
        if is_first and any_has_one and not all_have_one:
            self._borrow(mine)
        return bool(any_has_one), bool(any_has_more)

    def _borrow(self, mine: Fetched | None) -> None:
        """Get a batch from another rank. One whose shard is empty, or ended before a resume, has none to repeat."""
        ranks = self._fit.ranks
        source = -int(ranks.highest([-ranks.rank if mine else -ranks.size])[0])
        batch = copy_of(mine.item, lambda tensor: tensor.cpu()) if mine and ranks.rank == source else None
        borrowed = ranks.gather(batch)[source]
        self._spare = self._spare if mine else borrowed
