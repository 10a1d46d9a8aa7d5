"""A value that is reduced as it is logged. One exchange takes the place of stock's barrier and all-reduce.

A value that only some ranks log needs a partner on the others. In training that is a `NoMore`, with which each rank
ends its step, once the job has had such a value. In an evaluation it is the exchange after the batches.
"""

from __future__ import annotations

from typing import Any

import torch

from ...fit.fit import Fit
from ...fit.listener import FitListener, override
from ...patching.messages import warn
from ...ranks.exchange import Exchanged, NoMore, Tally, exchange, portable
from .reducing import EXTREMES, ONE_VALUE, as_tensor, note_change, note_if_elsewhere

_STEP = "step"


class StepValues(FitListener):
    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._sends_no_more = True  # until the first batch has shown whether the steps have such values
        self._no_mores_of_first_batch: list[NoMore] | None = []
        self._last_no_more: NoMore | None = None
        self._is_in_step = self._is_in_evaluation_batches = self._has_had_value = False
        self._owes_no_more = False
        self._has_met_no_more = False  # since then the others have stopped listening
        self._usual_keys: set[Any] = set()  # that all ranks have logged together
        self._reported: set[str] = set()

    def reduce(self, name: Any, value: torch.Tensor, reduction: str) -> torch.Tensor:
        fit, key = self._fit, (_STEP, portable(name), reduction)
        note_if_elsewhere(fit, name, value.device)
        tally = Tally.of(float(value))
        if fit.is_standing_by and reduction not in EXTREMES:
            tally = tally._replace(total=0.0, weight=0.0)
        exchanged = None if self._has_met_no_more else self._exchange(key, tally)
        tally = exchanged.tallies[key] if exchanged else tally
        if tally.ranks < fit.ranks.size:
            self._report(key, tally, exchanged)
        if reduction == "mean" and not tally.weight:  # only ranks that have run out of data log it
            return value
        return as_tensor(tally, reduction, value.dtype, value.device).reshape(value.shape)

    def _exchange(self, key: tuple[str, str, str], tally: Tally) -> Exchanged:
        fit = self._fit
        has_partner = self._is_in_evaluation_batches or (self._is_in_step and self._sends_no_more)
        if not has_partner:
            # As on stock. If this rank is alone it now hangs, where ours could be paired with some other collective.
            fit.find(fit.internals.strategy).barrier()
        while True:
            exchanged = exchange(fit.ranks, {key: tally}, ONE_VALUE, with_extremes=key[2] in EXTREMES)
            others = [other for other in exchanged.tallies if other[0] == _STEP and other != key]
            # A rank that is at a rare key will come to this one next.
            if key not in self._usual_keys or self._usual_keys.issuperset(others):
                break
        if exchanged.were_alike:
            self._usual_keys.add(key)
        if self._is_in_step:
            self._sends_no_more = self._has_had_value = True
            self._has_met_no_more = exchanged.has_met_no_more
        return exchanged

    def _report(self, key: tuple[str, str, str], tally: Tally, exchanged: Exchanged | None) -> None:
        fit, (_, name, reduction) = self._fit, key
        what = f"only {tally.ranks} of {fit.ranks.size} ranks logged {name} {fit.place}"
        # An extreme takes a second round, in which a rank that has no more values takes no part.
        stays_own = exchanged and exchanged.has_met_no_more and reduction in EXTREMES and not tally.is_unanimous
        outcome = f"Each kept its own {reduction}" if stays_own else "It was reduced over those"
        note_change(fit, f"{what}. Stock would have hung or mixed keys up. {outcome}", name)
        has_no_batch = exchanged and exchanged.latest_point != ONE_VALUE
        is_excused = has_no_batch and (key in self._usual_keys or "exact_evaluation" in fit.patches)
        if not is_excused and name not in self._reported:
            self._reported.add(name)
            warn(
                f"{name!r} is logged with sync_dist=True, but {what}. {outcome}. "
                "Log it on every rank in the same order, or without sync_dist."
            )

    @override
    def on_fit_start(self) -> None:
        if self._fit.trains:
            self._fit.wrap(self._fit.internals.training_step, self._training_step)

    def _training_step(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._is_in_step = self._owes_no_more = True
        try:
            result = wrapped(*args, **kwargs)
        finally:
            self._is_in_step = False
        if self._sends_no_more and self._fit.is_batch_shared:
            self._send_no_more()
        self._has_met_no_more = False
        return result

    @override
    def on_reduction_due(self) -> None:
        if self._sends_no_more and self._owes_no_more:
            self._send_no_more()

    def _send_no_more(self) -> None:
        if self._fit.can_talk and not self._has_met_no_more:
            self._wait_for_last()
            self._last_no_more = NoMore(self._fit.ranks)
            if self._no_mores_of_first_batch is not None:
                self._no_mores_of_first_batch.append(self._last_no_more)
        self._owes_no_more = self._is_in_step  # after a manual_backward the step may log more
        self._has_met_no_more = False

    @override
    def on_batch_end(self) -> None:
        if self._no_mores_of_first_batch is not None and (self._no_mores_of_first_batch or self._has_had_value):
            sent = self._no_mores_of_first_batch
            self._sends_no_more = self._has_had_value or any(no_more.has_met_a_value() for no_more in sent)
            self._no_mores_of_first_batch = None
            self._fit.stop_telling(self.on_batch_end)

    @override
    def on_evaluation_batch(self, loader: int) -> None:
        self._is_in_evaluation_batches = self._fit.can_meet

    @override
    def on_batches_done(self) -> None:
        self._is_in_evaluation_batches = False

    @override
    def on_train_end(self) -> None:
        self._wait_for_last()

    def _wait_for_last(self) -> None:
        if self._last_no_more and self._fit.can_talk:
            self._last_no_more.wait()
        self._last_no_more = None
