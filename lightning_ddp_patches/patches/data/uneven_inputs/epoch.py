"""Fetches one epoch's batches so that it ends at the same batch on every rank.

Each rank keeps a notice of how far its data reaches, which the others see whenever a vote finds the ranks
apart. Only a rank that is at the end of its data waits for them, so an even epoch has two questions in all.
"""

from __future__ import annotations

import contextlib
import math
from typing import Any, NamedTuple

from ....control.bits import members_of
from ....control.broadcast import broadcast
from ....control.coordinator import ROUNDS_TO_GIVE_UP
from ....control.standings import Operation, Outcome, Row, Standing, looks_deadlocked, outcome
from ....control.tallies import Tally
from ....fit.batch_feed import Fetch, Fetched
from ....fit.fit import Fit
from ....fit.loader_requests import changed
from ....sampling import loaders
from .stand_in import StandIn
from .stock_outcome import stock_finishes


class Reach(NamedTuple):
    """Of a rank's data."""

    epoch: int
    # In half batches, so that it tells the last batch from one that is not: batch i is 2i + 1 or 2i + 2.
    level: int
    is_final: bool


class UnevenEpoch:
    def __init__(self, fit: Fit, number: int, stock: Fetch, first_index: int, stand_in: StandIn) -> None:
        self.is_uneven = False  # this rank has seen that another's data goes further than some rank's
        self.is_ending = False  # the current batch is the last
        self.count = first_index  # of batches so far
        self.real_batches: dict[int, int] = {}  # by rank, of those that ran out
        self._fit, self._number, self._stock, self._stand_in = fit, number, stock, stand_in
        self._is_on: bool | None = None  # None before the first batch
        self._own_count = fit.trainer.num_training_batches
        self._reach = Reach(number, 2 * first_index, is_final=False)
        self._spare: Any = None
        self._changes = contextlib.ExitStack()
        # A stream that claims a length is not read ahead, so any of its batches may turn out to be the last.
        leaves = loaders.loaders_in(fit.trainer.train_dataloader)
        self._may_end_unseen = self._own_count != math.inf and (not leaves or any(map(loaders.is_stream, leaves)))

    def close(self) -> None:
        self._changes.close()
        self._fit.coordinator.on_row = lambda row: None

    def fetch(self) -> Fetched | None:
        if self._is_on is False:
            return self._stock()
        index, coordinator = self.count, self._fit.coordinator
        is_spent = self._reach.is_final or (self._is_on and index >= self._own_count)
        mine = None if is_spent else self._stock()
        if self._is_on is None:
            self._is_on = self._begin(mine)
        if not self._is_on or not self._fit.in_lockstep:
            self._is_on = False
            self._changes.close()
            return mine
        goes_on = mine is not None and not mine.is_last and index + 1 < self._own_count
        if not self._reach.is_final:
            self._reach = coordinator.notice = Reach(self._number, 2 * index + bool(mine) + goes_on, not goes_on)
        if mine and (self._may_end_unseen or not goes_on):
            self._spare = _copy_of_nest(mine.item)
        coordinator.advance()
        if goes_on and self.is_uneven:
            coordinator.show(Operation.FETCHED)
        result = mine if goes_on else self._at_end_of_data(mine, index)
        self.count += result is not None
        return result

    def _begin(self, first: Fetched | None) -> bool:
        """Whether to take part in this epoch. The same on every rank."""
        fit, coordinator = self._fit, self._fit.coordinator
        fit.tell.on_first_batch_due()
        if not fit.driver:
            return False
        coordinator.notice, coordinator.on_row = self._reach, self._read_notices
        mine = {"count": self._own_count, "interval": fit.trainer.val_check_batch or 0}
        result, _, tallies = coordinator.ask(
            Operation.FIRST_BATCH,
            *(bool(first) << coordinator.rank, first is None),
            tallies={name: Tally.of(float(value)) for name, value in mine.items()},
        )
        if not result:
            return False
        counts, (have_data, lack_data) = tallies["count"], result.words
        if not counts.is_unanimous:
            if stock_finishes(fit, counts.lowest):
                fit.in_lockstep = False
                return False
            self._changes.enter_context(changed(fit.trainer, fit.seams.loop.batch_count, _whole(counts.highest)))
            if fit.trainer.val_check_batch:
                self._changes.enter_context(
                    changed(fit.trainer, "val_check_batch", _whole(tallies["interval"].highest))
                )
        if have_data and lack_data:  # hooks need some batch to look at
            self._spare = broadcast(first and first.item, members_of(have_data)[0], coordinator, fit.group, fit.device)
        return True

    def _at_end_of_data(self, mine: Fetched | None, index: int) -> Fetched | None:
        is_sized = self._fit.trainer.num_training_batches != self._own_count
        if not (self.is_uneven or is_sized) and stock_finishes(self._fit, (self._reach.level + 1) // 2):
            # Whether the epochs do drift shows at the next backward.
            return mine
        level = self._furthest_level(index)
        if level is None or not self.is_uneven or level <= 2 * index:
            return mine
        self.is_ending = level == 2 * index + 1
        self._stand_in.start(is_idle=mine is None)
        return Fetched(mine.item if mine else _copy_of_nest(self._spare), self.is_ending)

    def _furthest_level(self, index: int) -> int | None:
        """Waits until some rank is known to go on after this batch, or none to. None if they are not with us."""
        level, suspicions = None, 0

        def is_over(row: Row, mine: Standing) -> bool:
            nonlocal level, suspicions
            reaches = [each.notice for each in row if each.notice and each.notice.epoch == self._number]
            furthest = max(reach.level for reach in reaches)
            if furthest > 2 * index + 1 or (len(reaches) == len(row) and all(reach.is_final for reach in reaches)):
                level = furthest
                return True
            suspicions = suspicions + 1 if looks_deadlocked(row, trusts_counter=False) else 0
            return suspicions >= 4 * ROUNDS_TO_GIVE_UP or outcome(row, mine) is not Outcome.WAIT

        self._fit.coordinator.show(Operation.NEXT_BATCH, is_over)
        return level

    def _read_notices(self, row: Row) -> None:
        """Only a rank that waits at the end of its data counts, so that all ranks learn of it from the same row."""
        reaches = {each: each.notice for each in row if each.notice and each.notice.epoch == self._number}
        furthest = max((reach.level for reach in reaches.values()), default=0)
        for each, reach in reaches.items():
            if reach.is_final and reach.level < furthest and (self.is_uneven or each.operation is Operation.NEXT_BATCH):
                self.is_uneven = True
                self.real_batches.update(dict.fromkeys(members_of(row[each]), (reach.level + 1) // 2))


def _whole(count: float) -> float:
    return count if math.isinf(count) else int(count)


def _copy_of_nest(value: Any) -> Any:
    """Hooks may change a batch's containers in place."""
    if type(value) is dict:
        return {key: _copy_of_nest(each) for key, each in value.items()}
    return type(value)(map(_copy_of_nest, value)) if type(value) in (list, tuple) else value
