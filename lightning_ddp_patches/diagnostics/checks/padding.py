"""A validation or test that counts samples twice."""

from __future__ import annotations

from collections import Counter
from typing import Any

from torch.utils.data import DistributedSampler

from ...data import loaders
from ...data.dealing import Unpadded
from ...fit.fit import Fit
from ...fit.listener import override
from ..verdict import Finding, Verdict
from .check import Check


class PaddedEvaluation(Check):
    code = "padded-evaluation"

    def __init__(self, fit: Fit, verdict: Verdict) -> None:
        super().__init__(fit, verdict)
        self._batches: Counter[int] = Counter()  # by loader
        self.note_not_checked("repeats in validation and test, because no loader with a sampler ran to its end")

    @override
    def on_evaluation_start(self) -> None:
        self._batches.clear()

    @override
    def on_evaluation_batch(self, loader: int) -> None:
        self._batches[loader] += 1

    @override
    def on_evaluation_end(self) -> None:
        trainer = self.fit.trainer
        if getattr(trainer, "predicting", False):
            return
        stage, given = (
            ("test", trainer.test_dataloaders) if trainer.testing else ("validation", trainer.val_dataloaders)
        )
        for number, loader in enumerate(loaders.loaders_in(given)):
            batches = self._batches[number if number in self._batches else 0]
            if not loaders.is_stream(loader) and batches >= (loaders.length_of(loader) or 1):
                self.note_checked("repeats in validation and test")
                self._look_at(loader, f"{stage} loader {number}")

    def _look_at(self, loader: Any, name: str) -> None:
        for sampler in loaders.samplers_in(loader):
            if isinstance(sampler, Unpadded):
                return
            repeats = loaders.repeats_of(sampler) if isinstance(sampler, DistributedSampler) else 0
            if repeats and not (loader.drop_last and len(sampler) % loader.batch_size):
                self.verdict.add(
                    Finding(
                        self.code,
                        f"{name} counts {repeats} of its {len(sampler.dataset)} samples twice.",
                        f"its DistributedSampler repeats samples until all {sampler.num_replicas} ranks have as many.",
                        self.by_opt_in("exact_evaluation"),
                        patch="exact_evaluation",
                    ),
                    subject=name,
                )
