"""The guard: decides when the ranks are compared. That is now and then, or in an audit after every step."""

from __future__ import annotations

import time
from typing import Any, Sequence

from ..control.bits import is_unanimous
from ..control.coordinator import merge_masks
from ..control.standings import Operation
from ..fit.fit import Fit, lineage
from ..fit.listener import FitListener, override
from ..reducer.comm_hooks import hook_label
from .checks.batches import SameBatches
from .checks.buffers import BuffersDiffer
from .checks.check import Check, Comparison
from .checks.monitors import MonitorDiffers
from .checks.order import SameOrder
from .checks.padding import PaddedEvaluation
from .checks.random_numbers import SameRandomNumbers
from .checks.rates import RatesDiffer
from .checks.weights import WeightsDiffer
from .verdict import Finding, Verdict

_FIRST_STEPS = 3
_GROWTH = 4
_LONGEST_INTERVAL = 5000
# The weights are compared between epochs only while all looks together stay within this much of the run.
_SHARE_OF_RUN, _FREE_SECONDS = 0.003, 0.05
_BETWEEN_EPOCHS = 1 << 32  # tells that question from one after a step
# Methods under which ranks hold different weights between steps, on purpose.
_DIFFER_BY_DESIGN = ("localsgd", "hook_with_zero")


def next_check(step: int) -> int:
    return step + 1 if step < _FIRST_STEPS else min(step * _GROWTH, step + _LONGEST_INTERVAL)


def checks_of(fit: Fit, verdict: Verdict) -> Sequence[FitListener]:
    is_audit = fit.mode == "audit"
    if not fit.trains:
        return [PaddedEvaluation(fit, verdict)] if is_audit else []
    guard = Guard(fit, verdict)
    others: list[Check] = [each(fit, verdict) for each in (SameOrder, MonitorDiffers, PaddedEvaluation) if is_audit]
    return [*others, *guard.comparisons, guard]


class Guard(FitListener):
    def __init__(self, fit: Fit, verdict: Verdict) -> None:
        self._fit, self._verdict = fit, verdict
        # A cause comes before its symptoms.
        self.comparisons: list[Comparison] = [
            SameBatches(fit, verdict),
            *([SameRandomNumbers(fit, verdict)] if fit.mode == "audit" else []),
            RatesDiffer(fit, verdict),
            BuffersDiffer(fit, verdict, lambda: self._is_on and self._steps + 1 >= self._due),
            WeightsDiffer(fit, verdict),
        ]
        self._is_on = True
        self._steps, self._due = 0, 1
        self._suspected: dict[Comparison, Finding] = {}  # at the last batch's end
        self._suspected_when = ""
        self._epoch_has_ended = False
        self._began, self._spent, self._longest_look = time.monotonic(), 0.0, 0.0
        self._can_afford_more = True  # agreed between the ranks
        self._stepped = False  # in this batch
        self._synchronised = False  # since the last manual optimizer step
        self._last_backward_was_local = False

    @override
    def on_backward_start(self, is_local: bool) -> None:
        self._last_backward_was_local = is_local
        self._synchronised |= not is_local
        self._stepped |= not is_local and self._fit.is_automatic

    @override
    def on_bare_backward(self, slots: list[int], is_local: bool) -> None:
        self.on_backward_start(is_local)

    @override
    def on_optimizer_stepped(self, optimizer: Any) -> None:
        if self._last_backward_was_local and not self._synchronised:
            self._stand_down("an optimizer steps on gradients that you keep local")
        self._synchronised = self._last_backward_was_local = False
        self._stepped = True

    @override
    def on_batch_end(self) -> None:
        stepped, self._stepped = self._stepped, False
        self._verdict.steps = self._steps = self._steps + stepped
        if stepped and self._steps >= self._due:
            self._due = self._steps + 1 if self._fit.mode == "audit" else next_check(self._steps)
            self._suspected_when = self._when("after")
            found = self._look(self.comparisons, self._suspected_when, self._steps) or {}
            # The user's own hooks come after ours, and may bring the ranks together again.
            self._suspected = {each: finding for each, finding in found.items() if each.may_be_put_right}
            self._report({each: finding for each, finding in found.items() if not each.may_be_put_right})

    @override
    def on_epoch_start(self) -> None:
        self._epoch_has_ended = self._steps > 0 and self._fit.in_lockstep

    @override
    def on_batch_start(self, index: int) -> None:
        if self._suspected:
            self._look_again(self._suspected, self._suspected_when, self._steps)
        if self._epoch_has_ended:  # here its schedulers have stepped, and the ranks are about to meet anyway
            self._epoch_has_ended = False
            when = self._when(f"at the end of epoch {self._fit.trainer.current_epoch - 1}, after")
            for is_cheap in (True, False):
                chosen = [each for each in self.comparisons if each.is_cheap == is_cheap]
                found = self._look(chosen, when, _BETWEEN_EPOCHS + self._steps)
                self._report(found or {})
                if found is None or not self._can_afford_more:
                    break

    @override
    def on_train_end(self) -> None:
        if self._fit.has_ended_together and (self._steps or not self._last_backward_was_local):
            when = self._suspected_when if self._suspected else self._when("at the end of training, after")
            self._look_again(self.comparisons, when, 0)

    def _when(self, lead: str) -> str:
        return f"{lead} step {self._steps} of this fit (global_step {self._fit.trainer.global_step})"

    def _look_again(self, chosen: Any, when: str, subject: int) -> None:
        found, suspected, self._suspected = self._look(list(chosen), when, subject), self._suspected, {}
        self._report(suspected if found is None else found, all_know=found is not None)

    def _report(self, found: dict[Comparison, Finding], all_know: bool = True) -> None:
        for finding in found.values():
            is_fatal = finding.code == WeightsDiffer.code and self._fit.mode != "on"
            self._verdict.add(finding, is_fatal, all_know)

    def _stand_down(self, why: str) -> None:
        self._is_on = False
        self._verdict.checked.pop(WeightsDiffer.code, None)
        self._verdict.not_checked[WeightsDiffer.code] = f"the weights, because {why}"

    def _look(self, chosen: list[Comparison], when: str, subject: int) -> dict[Comparison, Finding] | None:
        """None if some rank did not come."""
        fit, coordinator = self._fit, self._fit.coordinator
        if not self._is_on or fit.wrapper is None or coordinator.size == 1:
            return {}
        methods = " ".join([hook_label(fit.wrapper), *map(lineage, fit.optimizers())]).lower()
        if any(mark in methods for mark in _DIFFER_BY_DESIGN):
            self._stand_down("this method lets them differ between steps")
            return {}
        began = time.monotonic()
        signals = [
            each.signal() if each in chosen and each.code not in self._verdict.findings else 0
            for each in self.comparisons
        ]
        took = time.monotonic() - began
        self._spent, self._longest_look = self._spent + took, max(self._longest_look, took)
        is_over_budget = self._spent + self._longest_look > max(_FREE_SECONDS, _SHARE_OF_RUN * (began - self._began))
        result = coordinator.ask(
            Operation.CHECK, is_over_budget, *signals, subject=subject, patience=fit.patience
        ).result
        if not result:
            return None
        self._can_afford_more = fit.mode == "audit" or not result.words[0]
        found = {}
        for each, word in zip(self.comparisons, result.words[1:]):
            if not is_unanimous(word):
                holders = coordinator.exchange(dict.fromkeys(each.facts(), 1 << coordinator.rank), merge_masks)
                found[each] = each.judge(holders, when)
            if each in chosen:
                each.was_compared()
        return {each: finding for each, finding in found.items() if finding}
