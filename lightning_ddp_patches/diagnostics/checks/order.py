"""An epoch that has the order of the last, though its loader is meant to shuffle."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DistributedSampler
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ...data import loaders
from ...fit.fit import Fit
from ...fit.listener import override
from ..verdict import Finding, Verdict
from .check import Check

_SAMPLES_KEPT = 256
_FEWEST_SAMPLES = 4  # fewer can repeat by chance


class SameOrder(Check):
    code = "same-order"

    def __init__(self, fit: Fit, verdict: Verdict) -> None:
        super().__init__(fit, verdict)
        # By a loader's sampler: its iterator, and its first samples.
        self._passes: dict[int, tuple[Any, list[str]]] = {}
        self._last_epoch: list[list[str]] = []
        self.note_not_checked("the order of the epochs, for which it needs two epochs of a loader that shuffles")

    @override
    def on_fit_start(self) -> None:
        self.fit.wraps.wrap(_BaseDataLoaderIter, "_next_index", self._next_index)

    def _next_index(self, wrapped: Any, iterator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        index = wrapped(*args, **kwargs)
        with self.boundary:
            self._note(iterator, index)
        return index

    def _note(self, iterator: Any, index: Any) -> None:
        key = id(iterator._index_sampler)
        if key not in self._passes or self._passes[key][0] is not iterator._sampler_iter:
            self._passes[key] = (iterator._sampler_iter, [])
        samples = self._passes[key][1]
        if len(samples) < _SAMPLES_KEPT:
            samples += map(str, index if isinstance(index, (list, tuple)) else [index])

    @override
    def on_epoch_done(self) -> None:
        leaves, passes = loaders.loaders_in(self.fit.trainer.train_dataloader), self._passes
        orders = [passes.get(id(loader._index_sampler), (None, []))[1] for loader in leaves]
        for number, (loader, order, last) in enumerate(zip(leaves, orders, self._last_epoch)):
            if len(set(order)) >= _FEWEST_SAMPLES and _is_meant_to_shuffle(loader, order):
                self.note_checked("that each epoch has a new order")
                if order == last:
                    self._report(number, order)
        self._passes, self._last_epoch = {}, orders

    def _report(self, number: int, order: list[str]) -> None:
        self.verdict.add(
            Finding(
                self.code,
                f"epoch {self.fit.epoch} had the order of the epoch before it in loader {number}. "
                f"On this rank both began with samples {', '.join(order[:6])}.",
                "Lightning did not call `set_epoch` on this loader's sampler.",
                self.by_patch("set_epoch", by_hand="Call it in `on_train_epoch_start`."),
                patch="set_epoch",
            ),
            subject=str(number),
        )


def _is_meant_to_shuffle(loader: Any, order: list[str]) -> bool:
    numbers = [int(sample) for sample in order if sample.isdigit()]
    is_mixed = numbers not in (sorted(numbers), sorted(numbers, reverse=True))
    return any(
        loaders.is_torchs_random(sampler)
        or getattr(sampler, "shuffle", None) is True
        or (is_mixed and hasattr(sampler, "set_epoch") and not isinstance(sampler, DistributedSampler))
        for sampler in loaders.samplers_in(loader)
    )
