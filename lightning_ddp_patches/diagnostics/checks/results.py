"""A prediction, test or validation that returns only what one rank has seen."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from ...data import loaders
from ...fit.fit import Fit, is_a
from ...fit.listener import override
from ...metrics.logbook import LogBook, as_number
from ...patching.messages import first_few
from ...ranks.exchange import portable
from ..posts import Posts
from ..verdict import Finding, Verdict
from .check import Holders, PostedCheck, differing, spread_of

_GATHERS = ("all_gather", "all_gather_object", "all_gather_into_tensor", "gather", "gather_object")


class PartialResult(PostedCheck):
    code = "partial-result"

    def __init__(self, fit: Fit, verdict: Verdict, posts: Posts) -> None:
        super().__init__(fit, verdict, posts)
        self._book = LogBook(fit)
        self._is_predicting = self._has_gathered = False

    @override
    def on_fit_start(self) -> None:
        self._book.open()

    @override
    def on_evaluation_start(self) -> None:
        self._is_predicting = bool(getattr(self.fit.trainer, "predicting", False))
        for name in _GATHERS if self._is_predicting else ():
            if hasattr(dist, name):
                self.fit.wraps.wrap(dist, name, self._gather)

    def _gather(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._has_gathered = True
        return wrapped(*args, **kwargs)

    @override
    def on_fit_end(self, result: Any) -> None:
        (self._look_at_predictions if self._is_predicting else self._look_at_values)(result)

    def _look_at_predictions(self, result: Any) -> None:
        fit, size = self.fit, self.fit.ranks.size
        if any(is_a(callback, "BasePredictionWriter", fit.package) for callback in fit.trainer.callbacks):
            self.note_not_checked("what becomes of each rank's predictions, which a BasePredictionWriter takes")
            return
        self.note_checked("what predict returns")
        is_sharded = any(
            loaders.is_sharded(loader, size) for loader in loaders.loaders_in(fit.trainer.predict_dataloaders)
        )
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
        facts = {}
        for values in filter(lambda values: isinstance(values, dict), result or ()):
            for key, value in values.items():
                entry = self._book.entry(key)
                if as_number(value) is not None and not (entry and entry.is_rank_zeros):
                    facts[portable(key)] = repr(as_number(value))
        self.compare(facts.items(), self._judge)

    def _judge(self, holders: Holders) -> None:
        self.note_checked("that the returned values are those of all ranks")
        spreads = {key: spread_of([float(number) for _, number in pairs]) for key, pairs in differing(holders).items()}
        words = [f"{key} {spread}" for key, spread in spreads.items()]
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
