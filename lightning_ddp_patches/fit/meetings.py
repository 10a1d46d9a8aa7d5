"""Sends the notice after each batch, and holds the meeting points of the training loop.

A meeting point is a notice that every rank waits for. After a batch only a rank with something to say waits, and
unless all do, they all hear that notice just before the next one.
"""

from __future__ import annotations

from typing import Any

from ..ranks.notices import Notices
from .fit import Fit
from .listener import FitListener, override
from .notice import Notice


class Meetings(FitListener):
    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._notices = Notices(fit.ranks, len(vars(Notice())))
        self._is_unheard = False  # the last notice
        self._has_waited = False  # for it
        self._has_sent_after_batch = False

    @override
    def on_fit_start(self) -> None:
        fit = self._fit
        fit.meetings = self
        fit.wrap(fit.internals.loop.batch_done, self._batch_done)
        fit.wrap(fit.internals.loop.validation, self._validation)
        if fit.internals.loop.train_start:
            fit.wrap(fit.internals.loop.train_start, self._train_start)

    @override
    def on_batches_due(self) -> None:
        if self._fit.can_meet:
            notice = Notice(waits=True)
            self._fit.tell.on_epoch_notice_due(notice)
            self._fit.tell.on_epoch_notice(*self.meet(notice))

    @override
    def on_epoch_done(self) -> None:
        fit = self._fit
        # After the last epoch stock lets the other ranks go, however long rank 0's hooks take.
        if fit.can_meet and (fit.meets_after_last_epoch or not fit.is_last_epoch):
            self.meet(Notice(waits=True))

    @override
    def on_train_end(self) -> None:
        if self._fit.can_talk:
            self.catch_up()

    def catch_up(self) -> None:
        """Hear the last notice, if that is still to do. Call it before a meeting point, which it may call off."""
        if self._is_unheard:
            self._is_unheard = False
            highest, lowest = self._notices.read()
            self._fit.tell.on_notice(Notice(*highest), Notice(*lowest))

    def meet(self, notice: Notice) -> tuple[Notice, Notice]:
        """Send a notice that all ranks wait for, and return the highest and the lowest of its fields."""
        self.catch_up()
        self._fit.tell.on_notice_due(notice)
        self._notices.send(vars(notice).values())
        highest, lowest = (Notice(*numbers) for numbers in self._notices.read())
        self._fit.tell.on_notice(highest, lowest)
        return highest, lowest

    def _batch_done(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result, fit = wrapped(*args, **kwargs), self._fit
        if fit.is_evaluating:
            return result
        index = self._index_of_shared_batch()
        fit.is_in_batch = False
        if index is not None and fit.can_talk:
            self.catch_up()
            # All wait for the first, which shows whether the ranks are at the same batch.
            notice = Notice(waits=not self._has_sent_after_batch, batch_index=index)
            fit.tell.on_notice_due(notice)
            self._notices.send(vars(notice).values())
            self._has_sent_after_batch = self._is_unheard = True
            self._has_waited = bool(notice.waits)
            if notice.waits:
                _, lowest = self._notices.read()
                if Notice(*lowest).waits:  # all ranks wait, so all can hear it now
                    self.catch_up()
        if self._has_waited and self._is_unheard:
            fit.tell.on_notice_unheard()
        return result

    def _index_of_shared_batch(self) -> int | None:
        """Return the index of the batch that has just ended, or None unless all ranks have ended one."""
        fit, begun = self._fit, self._fit.internals.loop.batches_begun
        if fit.is_in_batch:
            return fit.batch_index if fit.is_batch_shared else None
        # The batch was None. If the others have synchronised in theirs, that pairs with this rank's next one.
        index = fit.find(begun) - 1 if begun else -1
        return index if index >= 0 and fit.in_lockstep and fit.accumulates_at(index) else None

    def _validation(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        fit = self._fit
        if fit.can_talk:
            self.catch_up()
            fit.tell.on_validation_due()
        result = wrapped(*args, **kwargs)
        # After an epoch's last batch, the user's hooks at its end have their say first.
        if fit.batch_index is not None and not fit.is_last_batch and fit.can_meet:
            self.meet(Notice(waits=True))
        return result

    def _train_start(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = wrapped(*args, **kwargs)
        if self._fit.can_meet:
            self.meet(Notice(waits=True))
        return result
