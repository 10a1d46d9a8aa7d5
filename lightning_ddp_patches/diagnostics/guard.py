"""The guard: decides when the ranks are compared. That is now and then, or in an audit after every step.

A rank takes its facts at the start of the next batch, when the user's hooks have had their say. They are compared just
before the next synchronising backward, where the ranks wait for each other anyway.
"""

from __future__ import annotations

from typing import Any, Dict, Hashable, List, NamedTuple, Sequence

from ..fit.fit import Fit, lineage
from ..fit.listener import FitListener, override
from ..gradients.engines.comm_hooks import hook_label
from ..ranks.collectives import Held
from ..ranks.positions import Topic
from .boundary import Boundary
from .checks.batches import SameBatches
from .checks.buffers import BuffersDiffer
from .checks.check import Check, Comparison, Holders
from .checks.monitors import MonitorDiffers
from .checks.order import SameOrder
from .checks.padding import PaddedEvaluation
from .checks.random_numbers import SameRandomNumbers
from .checks.rates import RatesDiffer
from .checks.weights import WeightsDiffer
from .desync import DesyncDetector
from .unused import UnusedParameters
from .verdict import Verdict

_FIRST_STEPS = 3
_GROWTH = 4
_LONGEST_INTERVAL = 5000
_STEPS_BETWEEN_EPOCHS = 150  # an epoch's end compares the weights only if it is so long since they last were
_SECONDS_FOR_LAST_FACTS = 3.0  # then rank 0 says that it has not checked the end, which changes no result
# Methods under which ranks hold different weights between steps, on purpose.
_DIFFER_BY_DESIGN = ("localsgd", "hook_with_zero")

_Facts = Dict[str, List[Hashable]]  # by a comparison's code


class _Snapshot(NamedTuple):
    facts: _Facts
    step: int
    when: str


def next_check(step: int) -> int:
    return step + 1 if step < _FIRST_STEPS else min(step * _GROWTH, step + _LONGEST_INTERVAL)


def checks_of(fit: Fit, verdict: Verdict) -> Sequence[FitListener]:
    is_audit = fit.mode == "audit"
    if not fit.trains:
        return [PaddedEvaluation(fit, verdict)] if is_audit else []
    guard = Guard(fit, verdict)
    others: list[Check] = [each(fit, verdict) for each in (SameOrder, MonitorDiffers, PaddedEvaluation) if is_audit]
    return [
        Boundary("out-of-step", verdict).around(DesyncDetector(fit)),  # first, or such ranks would only seem absent
        Boundary("unused-parameters", verdict).around(UnusedParameters(fit)),
        *others,
        Boundary("the guard", verdict).around(guard),
        *guard.comparisons,
    ]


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
        self._due_when: str | None = None  # the last step has made a comparison due
        self._snapshot: _Snapshot | None = None
        self._weights_compared_at = 0
        self._epoch_has_ended = False
        self._stepped = False  # in this batch
        self._synchronised = False  # since the last manual optimizer step
        self._last_backward_was_local = False

    @override
    def on_backward_start(self, is_local: bool) -> None:
        self._last_backward_was_local = is_local
        self._synchronised |= not is_local
        self._stepped |= not is_local and self._fit.is_automatic
        if self._snapshot and not is_local:
            self._compare()

    @override
    def on_bare_backward(self, slots: list[int], is_local: bool) -> None:
        self._last_backward_was_local = is_local
        self._synchronised |= not is_local

    @override
    def on_gradients_due(self, optimizer: Any, closure_to_come: bool) -> None:
        if self._snapshot and not (closure_to_come or self._last_backward_was_local):
            self._compare()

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
            self._due_when = self._when("after")

    @override
    def on_epoch_start(self) -> None:
        self._epoch_has_ended = self._steps > 0 and self._fit.in_lockstep

    @override
    def on_batch_start(self, index: int) -> None:
        if self._due_when:
            self._take_snapshot(self._due_when, with_weights=True)
        elif self._epoch_has_ended and not self._snapshot:  # here its schedulers have stepped
            when = self._when(f"at the end of epoch {self._fit.trainer.current_epoch - 1}, after")
            is_early = self._fit.trainer.current_epoch <= _FIRST_STEPS
            self._take_snapshot(when, is_early or self._steps - self._weights_compared_at >= _STEPS_BETWEEN_EPOCHS)
        self._due_when, self._epoch_has_ended = None, False

    @override
    def on_train_end(self) -> None:
        self._snapshot = None
        if self._steps or not self._last_backward_was_local:
            self._take_snapshot(self._due_when or self._when("at the end of training, after"), with_weights=True)
        self._fit.coordinator.post_last_words(self._snapshot and (self._snapshot.facts, self._verdict.failures))

    @override
    def on_fit_end(self) -> None:
        """Stock does not meet here, so the other ranks have left their facts for rank 0."""
        fit = self._fit
        if self._snapshot and fit.coordinator.progress.has_ended and fit.coordinator.rank == 0:
            of_ranks = fit.coordinator.last_words(_SECONDS_FOR_LAST_FACTS if fit.mode == "on" else float("inf"))
            if of_ranks and all(each is not None for each in of_ranks):
                for _, failures in of_ranks:
                    self._verdict.failures.update(failures)
                held = [Held(facts, 1 << rank) for rank, (facts, _) in enumerate(of_ranks)]
                self._judge(held, self._snapshot.when, all_know=False)
            else:
                self._verdict.not_checked["the end"] = "the last step, because some rank did not report on it"

    def _when(self, lead: str) -> str:
        return f"{lead} step {self._steps} of this fit (global_step {self._fit.trainer.global_step})"

    def _stand_down(self, why: str) -> None:
        self._is_on = False
        self._verdict.checked.pop(WeightsDiffer.code, None)
        self._verdict.not_checked[WeightsDiffer.code] = f"the weights, because {why}"

    def _take_snapshot(self, when: str, with_weights: bool) -> None:
        fit = self._fit
        if not self._is_on or fit.wrapper is None or fit.coordinator.size == 1:
            return
        methods = " ".join([hook_label(fit.wrapper), *map(lineage, fit.optimizers())]).lower()
        if any(mark in methods for mark in _DIFFER_BY_DESIGN):
            self._stand_down("this method lets them differ between steps")
            return
        if with_weights:
            self._weights_compared_at = self._steps
        chosen = [each for each in self.comparisons if with_weights or each.is_cheap]
        facts: _Facts = {each.code: [] for each in chosen}
        for each in chosen:
            if each.code not in self._verdict.findings and each.code not in self._verdict.failures:
                with each.boundary:
                    facts[each.code] = list(each.facts())
        self._snapshot = _Snapshot(facts, self._steps, when)

    def _compare(self) -> None:
        coordinator, snapshot, self._snapshot = self._fit.coordinator, self._snapshot, None
        if not snapshot or not self._is_on or self._fit.joins:
            return
        if not coordinator.ask(Topic.CHECK, (snapshot.step, *snapshot.facts)).all_came:
            return
        # One at a time, so that the weights' facts travel once, and not with each rank's own batches.
        held = [each for code, facts in snapshot.facts.items() for each in coordinator.gather({code: facts})]
        self._share_failures()
        self._judge(held, snapshot.when, all_know=True)

    def _judge(self, held: list[Held[_Facts]], when: str, all_know: bool) -> None:
        verdict = self._verdict
        for comparison in self.comparisons:
            given = [each for each in held if comparison.code in each.value]
            if not given or comparison.code in verdict.findings or comparison.code in verdict.failures:
                continue
            finding = None
            with comparison.boundary:
                finding = comparison.judge(_holders_of(given, comparison.code), when)
            is_fatal = comparison.code == WeightsDiffer.code and self._fit.mode != "on"
            if is_fatal and all_know:  # all ranks raise, or none does
                self._share_failures()
            if finding and comparison.code not in verdict.failures:
                verdict.add(finding, is_fatal, all_know)

    def _share_failures(self) -> None:
        for each in reversed(self._fit.coordinator.gather(self._verdict.failures)):
            self._verdict.failures.update(each.value)


def _holders_of(given: list[Held[_Facts]], code: str) -> Holders:
    holders: Holders = {}
    for each in given:
        for fact in each.value[code]:
            holders[fact] = holders.get(fact, 0) | each.ranks
    return holders
