"""Weights that differ while an evaluation runs, though they may be alike again by the next step."""

from __future__ import annotations

from typing import Any, Callable

from ...fit.fit import Fit
from ...fit.listener import override
from ...patching.messages import first_few
from ...ranks.positions import Topic
from ...tensors.checksum import checksum, has_checksum
from ...tensors.parameters import ignored_by, unignored_parameters
from ..verdict import Finding, Verdict
from .check import Check, differing, holders_of, who_differs


class EvaluatedWeights(Check):
    code = "weights-differ"

    def __init__(self, fit: Fit, verdict: Verdict, should_agree: Callable[[], bool]) -> None:
        super().__init__(fit, verdict)
        self._should_agree = should_agree
        self._is_due = False

    @override
    def on_evaluation_start(self) -> None:
        self._is_due = self._should_agree()  # at the first batch, when the callbacks have swapped their weights in

    @override
    def on_batch(self, batch: Any, loader: int) -> None:
        if not (self._is_due and self.fit.is_evaluating):
            return
        self._is_due = False
        wrapper, coordinator = self.fit.wrapper, self.fit.coordinator
        module = self.fit.module if wrapper is None else wrapper.module
        ignored = ignored_by(wrapper) or getattr(module, "_ddp_params_and_buffers_to_ignore", ())
        named = unignored_parameters(module, ignored)
        mine = [(name, checksum(each)) for name, each in named if each.requires_grad and has_checksum(each)]
        if not coordinator.ask(Topic.REPORT, "evaluated weights").all_came:
            return
        found = differing(holders_of(coordinator.gather(mine)))
        if not self.fit.trains:
            self.note_checked("the weights")
        if found:
            self.verdict.add(
                Finding(
                    self.code,
                    f"the ranks evaluate different weights: {who_differs(found.values())} in {first_few(list(found))}.",
                    "only some ranks have swapped an average in or loaded a checkpoint, or they had drifted apart.",
                    "swap or load on every rank, or call `torch.distributed.broadcast(parameter.data, 0)` after it.",
                ),
                subject="an evaluation",
            )
