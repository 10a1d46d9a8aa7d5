"""A prediction, test or validation that returns only what one rank has seen."""

from __future__ import annotations

from typing import Any

from ...data import loaders
from ...fit.fit import Fit, is_a
from ...fit.listener import override
from ...metrics.logbook import LogBook, as_number, tally_of
from ...patching.messages import first_few
from ...ranks.positions import Topic
from ...ranks.tallies import portable
from ..verdict import Finding, Verdict
from .check import Check


class PartialResult(Check):
    code = "partial-result"

    def __init__(self, fit: Fit, verdict: Verdict) -> None:
        super().__init__(fit, verdict)
        self._book = LogBook(fit)
        self._is_predicting = self._has_gathered = False

    @override
    def on_fit_start(self) -> None:
        self._book.open()

    @override
    def on_evaluation_start(self) -> None:
        self._is_predicting = bool(getattr(self.fit.trainer, "predicting", False))
        self.fit.coordinator.progress.before_users_collective = self._note_collective

    def _note_collective(self, name: str, _: Any) -> None:
        self._has_gathered |= "gather" in name

    @override
    def on_fit_end(self, result: Any) -> None:
        (self._look_at_predictions if self._is_predicting else self._look_at_values)(result)

    def _look_at_predictions(self, result: Any) -> None:
        fit, size = self.fit, self.fit.coordinator.size
        if any(is_a(each, "BasePredictionWriter", fit.package) for each in fit.trainer.callbacks):
            self.note_not_checked("what becomes of each rank's predictions, which a BasePredictionWriter takes")
            return
        self.note_checked("what predict returns")
        is_sharded = any(loaders.is_sharded(each, size) for each in loaders.loaders_in(fit.trainer.predict_dataloaders))
        if result and is_sharded and not self._has_gathered:
            writer = " Or write each rank's share with a BasePredictionWriter." * fit.internals.has_prediction_writer
            self.verdict.add(
                Finding(
                    self.code,
                    f"predict returns only this rank's outputs, which are about one in {size}.",
                    "Lightning shards the loader, and does not gather what the ranks return.",
                    f"gather them with `torch.distributed.all_gather_object`, or predict on one device.{writer}",
                )
            )

    def _look_at_values(self, result: Any) -> None:
        values = {key: value for each in result or () if isinstance(each, dict) for key, value in each.items()}
        mine = {
            portable(key): tally_of(value)
            for key, value in values.items()
            if as_number(value) is not None and not self._book.entry(key).is_rank_zeros
        }
        answer = self.fit.coordinator.ask(Topic.REPORT, "a result", mine)
        if not answer.all_came:
            return
        self.note_checked("that the returned values are those of all ranks")
        words = [
            f"{key} ranges from {each.lowest:g} to {each.highest:g}"
            for key, each in answer.tallies.items()
            if each.lowest < each.highest
        ]
        if words:
            reduces_epochs = self.fit.internals.log.forces_sync
            self.verdict.add(
                Finding(
                    self.code,
                    f"this evaluation returns rank 0's own values, and over the ranks {first_few(words, 4)}.",
                    "they are logged for each step, or returned." if reduces_epochs else "they are not reduced.",
                    "log them with `self.log(name, value, on_epoch=True, sync_dist=True)`, or use torchmetrics.",
                )
            )
