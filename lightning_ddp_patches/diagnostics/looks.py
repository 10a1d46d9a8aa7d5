"""What the two guards share: when a look is due, what a rank shows in it, and how the ranks' facts are judged."""

from __future__ import annotations

from typing import Any, Dict, Hashable, List

from ..fit.fit import Fit, lineage
from ..fit.listener import FitListener, override
from ..gradients.engines.comm_hooks import hook_label
from ..ranks.collectives import Held
from .boundary import Boundary
from .checks.check import Comparison, holders_of
from .checks.rates import RatesDiffer
from .checks.weights import WeightsDiffer
from .verdict import Verdict

FIRST_STEPS = 3
SECONDS_FOR_LAST_FACTS = 3.0  # then rank 0 says that it has not checked the end, which changes no result
_GROWTH = 4
_LONGEST_INTERVAL = 5000
_STEPS_BETWEEN_EPOCHS = 150  # an epoch's end compares the weights only if it is so long since they last were
# Methods under which ranks hold different weights between steps, on purpose.
_DIFFER_BY_DESIGN = ("localsgd", "hook_with_zero")

Facts = Dict[str, List[Hashable]]  # by a comparison's code


def next_check(step: int) -> int:
    return step + 1 if step < FIRST_STEPS else min(step * _GROWTH, step + _LONGEST_INTERVAL)


class Looks(FitListener):
    def __init__(self, fit: Fit, verdict: Verdict, comparisons: list[Comparison]) -> None:
        """In `comparisons` a cause comes before its symptoms."""
        self.fit, self.verdict, self.comparisons = fit, verdict, comparisons
        self.boundary = Boundary("guard", verdict)
        self.is_on = True
        self.steps, self.due = 0, 1
        self.last_backward_was_local = False
        self._weights_compared_at = 0
        self._synchronised = False  # since the last manual optimizer step
        if fit.is_sharded:
            verdict.not_checked[WeightsDiffer.code] = "the weights and buffers, of which a rank may hold only a part"

    @override
    def on_backward_start(self, is_local: bool) -> None:
        self.last_backward_was_local = is_local
        self._synchronised |= not is_local

    @override
    def on_bare_backward(self, slots: list[int], is_local: bool) -> None:
        Looks.on_backward_start(self, is_local)

    @override
    def on_optimizer_stepped(self, optimizer: Any) -> None:
        if self.last_backward_was_local and not self._synchronised:
            self._stand_down("an optimizer steps on gradients that you keep local")
        self._synchronised = self.last_backward_was_local = False

    def when(self, lead: str) -> str:
        return f"{lead} step {self.steps} of this fit (global_step {self.fit.trainer.global_step})"

    def are_weights_due_between_epochs(self) -> bool:
        is_early = self.fit.trainer.current_epoch <= FIRST_STEPS
        return bool(is_early or self.steps - self._weights_compared_at >= _STEPS_BETWEEN_EPOCHS)

    def facts(self, with_weights: bool) -> Facts | None:
        """None if the ranks are not to be compared."""
        fit = self.fit
        if not self.is_on or (fit.wrapper is None and not fit.is_sharded) or fit.group.size() == 1:
            return None
        methods = " ".join(["" if fit.is_sharded else hook_label(fit.wrapper), *map(lineage, fit.optimizers())])
        if any(mark in methods.lower() for mark in _DIFFER_BY_DESIGN):
            self._stand_down("this method lets them differ between steps")
            return None
        if with_weights:
            self._weights_compared_at = self.steps
        facts: Facts = {}
        for each in self.comparisons:
            if with_weights or each.is_cheap:
                facts[each.code] = []
                if not each.is_over:
                    with each.boundary:
                        facts[each.code] = list(each.facts())
        return facts

    def judge(self, held: list[Held[Facts]], when: str, all_know: bool) -> None:
        """`all_know` if every rank judges the same at this point."""
        for comparison in self.comparisons:
            given = [Held(each.value[comparison.code], each.ranks) for each in held if comparison.code in each.value]
            if not given or comparison.is_over:
                continue
            finding = None
            with comparison.boundary:
                finding = comparison.judge(holders_of(given), when)
            is_fatal = self._is_fatal(comparison)
            if is_fatal and all_know:  # all ranks raise, or none does
                self.share_failures()
            if finding and not comparison.is_over:
                comparison.has_found = True
                self.verdict.add(finding, is_fatal, all_know)

    def share_failures(self) -> None:
        for each in reversed(self.fit.coordinator.gather(self.verdict.failures)):
            self.verdict.failures.update(each.value)

    def note_end_unchecked(self) -> None:
        self.verdict.not_checked["the end"] = "the last step, because some rank did not report on it"

    def _is_fatal(self, comparison: Comparison) -> bool:
        if self.fit.is_sharded:  # there each rank's rate moves its part of the one model, so no weights ever differ
            return self.fit.mode == "strict" and isinstance(comparison, RatesDiffer)
        return self.fit.may_raise and isinstance(comparison, WeightsDiffer)

    def _stand_down(self, why: str) -> None:
        self.is_on = False
        self.verdict.checked.pop(WeightsDiffer.code, None)
        self.verdict.not_checked[WeightsDiffer.code] = f"the weights, because {why}"
