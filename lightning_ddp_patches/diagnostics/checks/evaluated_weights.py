"""Weights that differ while an evaluation runs, though they may be alike again by the next step."""

from __future__ import annotations

from typing import Any, Callable

from ...fit.fit import Fit
from ...fit.listener import override
from ...gradients.parameters import ignored_by, unignored_parameters
from ...patching.messages import first_few
from ...ranks.checksum import checksum, has_checksum
from ..posts import Posts
from ..verdict import Finding, Verdict
from .check import Holders, PostedCheck, differing, who_differs


class EvaluatedWeights(PostedCheck):
    code = "weights-differ"

    def __init__(self, fit: Fit, verdict: Verdict, posts: Posts, should_agree: Callable[[], bool]) -> None:
        super().__init__(fit, verdict, posts)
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
        wrapper = self.fit.wrapper
        module = self.fit.module if wrapper is None else wrapper.module
        ignored = ignored_by(wrapper) or getattr(module, "_ddp_params_and_buffers_to_ignore", ())
        named = unignored_parameters(module, ignored)
        trained = {name: parameter for name, parameter in named if parameter.requires_grad and has_checksum(parameter)}
        self.compare(((name, checksum(parameter)) for name, parameter in trained.items()), self._judge)

    def _judge(self, holders: Holders) -> None:
        found = differing(holders)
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
