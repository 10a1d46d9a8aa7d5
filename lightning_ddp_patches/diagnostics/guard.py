"""Compares the ranks now and then, or in an audit after every step. It sends no collective, and no rank waits.

A rank takes its facts at the start of the next batch, when the user's hooks have had their say.
"""

from __future__ import annotations

from functools import partial
from typing import Any, Hashable

from ..fit.fit import Fit, lineage
from ..fit.listener import FitListener, override
from ..gradients.wrappers import hook_label
from .boundary import Boundary
from .checks.check import Comparison
from .checks.rates import RatesDiffer
from .checks.weights import WeightsDiffer
from .posts import Holders, Posts
from .verdict import Verdict

FIRST_STEPS = 3
_GROWTH, _LONGEST_INTERVAL = 4, 5000
_STEPS_BETWEEN_EPOCHS = 150  # after the first epochs, an epoch's end is compared only if the last look is so long ago
# Methods under which ranks hold different weights between steps, on purpose.
_DIFFER_BY_DESIGN = ("localsgd", "hook_with_zero")


def next_check(step: int) -> int:
    return step + 1 if step < FIRST_STEPS else min(step * _GROWTH, step + _LONGEST_INTERVAL)


class Guard(FitListener):
    def __init__(self, fit: Fit, verdict: Verdict, posts: Posts) -> None:
        self._fit, self._verdict, self._posts = fit, verdict, posts
        self.boundary = Boundary("guard", verdict)
        self.comparisons: list[Comparison] = []  # a cause comes before its symptoms
        self.is_on = True
        self._steps, self._due, self._last_look = 0, 1, 0  # in batches in which an optimizer has stepped
        self._epochs = 0
        self._has_stepped = self._has_synchronised = self._has_epoch_ended = False
        if fit.is_sharded:
            verdict.not_checked[WeightsDiffer.code] = "the weights and buffers, of which a rank may hold only a part"

    def looks_after_this_step(self) -> bool:
        return self.is_on and self._steps + 1 >= self._due

    @override
    def on_backward_start(self, is_local: bool) -> None:
        self._has_synchronised |= not is_local

    @override
    def on_optimizer_stepped(self, optimizer: Any) -> None:
        if self._fit.is_backward_local and not self._has_synchronised:
            self._stand_down("an optimizer steps on gradients that you keep local")
        self._has_stepped = True

    @override
    def on_epoch_start(self) -> None:
        self._epochs += 1
        self._has_epoch_ended = self._steps > 0 and self._fit.in_lockstep

    @override
    def on_batch_end(self) -> None:
        if self._has_stepped or (self._has_synchronised and self._fit.is_automatic):
            self._verdict.steps = self._steps = self._steps + 1
            self._has_stepped = self._has_synchronised = False

    @override
    def on_batch_start(self, index: int) -> None:
        if self._steps >= self._due:
            self._due = self._steps + 1 if self._fit.mode == "audit" else next_check(self._steps)
            self._look("step", "after")
        elif self._has_epoch_ended and self._is_due_between_epochs():  # here its schedulers have stepped
            self._look(f"epoch{self._epochs}", f"at the end of epoch {self._fit.trainer.current_epoch - 1}, after")
        self._has_epoch_ended = False

    def _is_due_between_epochs(self) -> bool:
        return self._epochs <= FIRST_STEPS + 1 or self._steps - self._last_look >= _STEPS_BETWEEN_EPOCHS

    @override
    def on_train_end(self) -> None:
        if self._steps:
            self._look("end", "at the end of training, after")

    def _look(self, occasion: str, lead: str) -> None:
        fit = self._fit
        if not self.is_on or (fit.wrapper is None and not fit.is_sharded):
            return
        methods = " ".join(["" if fit.is_sharded else hook_label(fit.wrapper), *map(lineage, fit.optimizers())])
        if any(mark in methods.lower() for mark in _DIFFER_BY_DESIGN):
            self._stand_down("this method lets them differ between steps")
            return
        facts: dict[str, list[Hashable]] = {}
        for comparison in self.comparisons:
            if not comparison.is_over:
                with comparison.boundary:
                    facts[comparison.code] = list(comparison.facts())
        self._last_look = self._steps
        when = f"{lead} step {self._steps} of this fit (global_step {fit.trainer.global_step})"
        self._posts.post(f"{occasion}-{self._steps}", facts, partial(self._judge, when))

    def _judge(self, when: str, holders: dict[str, Holders]) -> None:
        for comparison in self.comparisons if self.is_on else ():
            finding = None
            if comparison.code in holders and not comparison.is_over:
                with comparison.boundary:
                    finding = comparison.judge(holders[comparison.code], when)
            if finding:
                comparison.has_found = True
                self._verdict.add(finding, self._is_fatal(comparison))

    def _is_fatal(self, comparison: Comparison) -> bool:
        if self._fit.is_sharded:  # there each rank's rate moves its part of the one model, so no weights ever differ
            return self._fit.mode == "strict" and isinstance(comparison, RatesDiffer)
        return self._fit.may_raise and isinstance(comparison, WeightsDiffer)

    def _stand_down(self, why: str) -> None:
        self.is_on = False
        self._verdict.checked.pop(WeightsDiffer.code, None)
        self._verdict.not_checked[WeightsDiffer.code] = f"the weights, because {why}"
