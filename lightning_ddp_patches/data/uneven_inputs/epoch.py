"""Fetches one epoch's batches so that it ends at the same batch on every rank.

A rank at the end of its data asks whether another goes on. One that does need not come to that question, because its
position shows how far it has fetched. So an even epoch has two questions in all.
"""

from __future__ import annotations

import contextlib
import math
from typing import Any, Callable

from ...fit.fit import Fit
from ...ranks.broadcast import broadcast
from ...ranks.positions import StepId, Topic
from ...ranks.tallies import Tally, tallies_of
from .. import loaders
from ..loader_requests import changed
from .batch_feed import Fetch, Fetched
from .own_ways import ends_by_count, may_answer_at_epoch_end
from .stand_in import DataReach, StandIn


class UnevenEpoch:
    def __init__(
        self, fit: Fit, number: int, stock: Fetch, first_index: int, stand_in: StandIn, on_uneven: Callable[[], None]
    ) -> None:
        self.number = number
        self.is_uneven = False  # this rank knows that some rank runs out before another
        self.is_ending = False  # the current batch is the last
        self.count = first_index  # of batches so far
        self.real_batches: dict[int, int] = {}  # by rank, of those that ran out
        self._fit, self._stock, self._stand_in, self._on_uneven = fit, stock, stand_in, on_uneven
        self._evens_out: bool | None = None  # None before the first batch
        self._own_count = fit.trainer.num_training_batches
        self._own_batches = first_index
        self._has_more = True
        self._shortest_count = math.inf  # if the ranks' loaders have lengths, and those differ
        self._spare: Any = None
        self._changes = contextlib.ExitStack()
        # A stream that claims a length is not read ahead, so any of its batches may turn out to be the last.
        leaves = loaders.loaders_in(fit.trainer.train_dataloader)
        self._may_end_unseen = self._own_count != math.inf and (not leaves or any(map(loaders.is_stream, leaves)))

    def close(self) -> None:
        self._changes.close()
        self._fit.coordinator.bulletin.uneven_epoch = 0

    def note_uneven(self) -> None:
        self.is_uneven, self._fit.coordinator.bulletin.uneven_epoch = True, self.number
        self._on_uneven()

    def fetch(self) -> Fetched | None:
        if self._evens_out is False:
            return self._stock()
        index = self.count
        is_spent = not self._has_more or (self._evens_out and index >= self._own_count)
        mine = None if is_spent else self._stock()
        if self._evens_out is None:
            self._evens_out = self._begin(mine)
        if not self._evens_out or not self._fit.in_lockstep:
            self._evens_out = False
            self._changes.close()
            return mine
        if self.is_ending:
            return None
        self._own_batches += mine is not None
        self._has_more = mine is not None and not mine.is_last and index + 1 < self._own_count
        if mine and (self._may_end_unseen or not self._has_more):
            self._spare = _copy_of_nest(mine.item)
        if index + 1 >= self._shortest_count:
            self.note_uneven()
        if self._has_more:
            self._fit.coordinator.progress.data_reach = DataReach(self.number, goes_on_after=index)
        result = mine if self._has_more else self._at_end_of_data(mine, index)
        self.count += result is not None
        return result

    def _begin(self, first: Fetched | None) -> bool:
        """Whether to take part in this epoch. The same on every rank."""
        fit, coordinator = self._fit, self._fit.coordinator
        fit.tell.on_first_batch_due()
        if not fit.driver:
            return False
        mine = tallies_of(
            count=self._own_count,
            interval=fit.trainer.val_check_batch or 0,
            has_data=first is not None,
            source=coordinator.rank if first else math.inf,
        )
        answer = coordinator.ask(Topic.FIRST_BATCH, tallies=mine)
        if not answer.all_came:
            return False
        coordinator.progress.data_reach = None
        counts, interval = answer.tallies["count"], answer.tallies["interval"].highest
        if not counts.is_unanimous:
            if ends_by_count(fit, counts.lowest):
                fit.in_lockstep = False
                return False
            self._shortest_count = counts.lowest
            self._changes.enter_context(changed(fit.trainer, fit.internals.loop.batch_count, _whole(counts.highest)))
            if fit.trainer.val_check_batch:
                self._changes.enter_context(changed(fit.trainer, "val_check_batch", _whole(interval)))
        if not answer.tallies["has_data"].is_unanimous:  # hooks need some batch to look at
            self._spare = broadcast(first and first.item, int(answer.tallies["source"].lowest), coordinator)
            self.note_uneven()
        return True

    def _at_end_of_data(self, mine: Fetched | None, index: int) -> Fetched | None:
        coordinator = self._fit.coordinator
        if not self.is_uneven and self._shortest_count == math.inf and ends_by_count(self._fit, self._own_batches):
            return mine  # whether the epochs do drift shows at the next backward
        coordinator.progress.next_point()
        tallies = {"has_batch": Tally.of(mine is not None), coordinator.rank: Tally.of(self._own_batches)}
        answer = coordinator.ask(Topic.NEXT_BATCH, (self.number, index), tallies, within_stage=True)
        has_batch = answer.tallies.pop("has_batch")
        reaches = [
            each.data_reach for each in answer.others if each.data_reach and each.data_reach.epoch == self.number
        ]
        another_goes_on = any(reach.goes_on_after >= index for reach in reaches)
        if not (another_goes_on or answer.all_came):  # the others have left this epoch in some other way
            return mine
        self.is_ending = not another_goes_on
        self.real_batches.update({rank: int(each.total) for rank, each in answer.tallies.items()})
        if another_goes_on or not has_batch.is_unanimous:
            self.note_uneven()
        if not self.is_uneven or not (another_goes_on or has_batch.highest):  # even, or no rank has a batch
            return mine
        if mine is None and not self._stand_in.is_idle and not self._is_needed(index):
            coordinator.progress.data_reach = DataReach(self.number, index - 1, has_left_epoch=True)
            self.real_batches.clear()
            return None
        self._stand_in.start(is_idle=mine is None)
        return Fetched(mine.item if mine else _copy_of_nest(self._spare), self.is_ending)

    def _is_needed(self, index: int) -> bool:
        """Waits to see what the ranks with data do. The job may have a way of its own to end their epoch."""
        step = StepId(self._fit.trainer.current_epoch, index)
        for other in self._fit.coordinator.ask(Topic.OUT_OF_DATA).others:
            if other.question and (other.question.topic, other.question.subject) == (Topic.STOP, "END_EPOCH"):
                return False
            if other.talked_before >= step and may_answer_at_epoch_end(self._fit):
                return False
        return True


def _whole(count: float) -> float:
    return count if math.isinf(count) else int(count)


def _copy_of_nest(value: Any) -> Any:
    """Hooks may change a batch's containers in place."""
    if type(value) is dict:
        return {key: _copy_of_nest(each) for key, each in value.items()}
    return type(value)(map(_copy_of_nest, value)) if type(value) in (list, tuple) else value
