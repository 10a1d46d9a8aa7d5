"""The guard of a fit whose ranks have met. It compares them now and then, or in an audit after every step.

A rank takes its facts at the start of the next batch, when the user's hooks have had their say. They are compared just
before the next synchronising backward, where the ranks wait for each other anyway.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ..fit.fit import Fit
from ..fit.listener import override
from ..ranks.collectives import Held
from ..ranks.positions import Topic
from .checks.check import Comparison
from .looks import SECONDS_FOR_LAST_FACTS, Facts, Looks, next_check
from .verdict import Verdict


class _Snapshot(NamedTuple):
    facts: Facts
    step: int
    when: str


class Guard(Looks):
    def __init__(self, fit: Fit, verdict: Verdict, comparisons: list[Comparison]) -> None:
        super().__init__(fit, verdict, comparisons)
        self._due_when: str | None = None  # the last step has made a comparison due
        self._snapshot: _Snapshot | None = None
        self._epoch_has_ended = False
        self._stepped = False  # in this batch

    def looks_after_this_step(self) -> bool:
        return self.is_on and self.steps + 1 >= self.due

    @override
    def on_backward_start(self, is_local: bool) -> None:
        super().on_backward_start(is_local)
        self._stepped |= not is_local and self.fit.is_automatic
        if self._snapshot and not is_local:
            self._compare()

    @override
    def on_gradients_due(self, optimizer: Any, closure_to_come: bool) -> None:
        if self._snapshot and not (closure_to_come or self.last_backward_was_local):
            self._compare()

    @override
    def on_optimizer_stepped(self, optimizer: Any) -> None:
        super().on_optimizer_stepped(optimizer)
        self._stepped = True

    @override
    def on_batch_end(self) -> None:
        stepped, self._stepped = self._stepped, False
        self.verdict.steps = self.steps = self.steps + stepped
        if stepped and self.steps >= self.due:
            self.due = self.steps + 1 if self.fit.mode == "audit" else next_check(self.steps)
            self._due_when = self.when("after")

    @override
    def on_epoch_start(self) -> None:
        self._epoch_has_ended = self.steps > 0 and self.fit.in_lockstep

    @override
    def on_batch_start(self, index: int) -> None:
        if self._due_when:
            self._take_snapshot(self._due_when, with_weights=True)
        elif self._epoch_has_ended and not self._snapshot:  # here its schedulers have stepped
            when = self.when(f"at the end of epoch {self.fit.trainer.current_epoch - 1}, after")
            self._take_snapshot(when, self.are_weights_due_between_epochs())
        self._due_when, self._epoch_has_ended = None, False

    @override
    def on_train_end(self) -> None:
        self._snapshot = None
        if self.steps:
            self._take_snapshot(self._due_when or self.when("at the end of training, after"), with_weights=True)
        self.fit.coordinator.post_last_words((self._snapshot and self._snapshot.facts, self.verdict.failures))

    @override
    def on_fit_end(self, result: Any) -> None:
        """Stock does not meet here, so the other ranks have left their facts for rank 0."""
        coordinator = self.fit.coordinator
        if coordinator.rank or not coordinator.progress.has_ended:
            return
        of_ranks = coordinator.last_words(float("inf") if self.fit.may_raise else SECONDS_FOR_LAST_FACTS) or []
        for _, failures in of_ranks:
            self.verdict.failures.update(failures)
        if self._snapshot and of_ranks and all(facts is not None for facts, _ in of_ranks):
            held = [Held(facts, 1 << rank) for rank, (facts, _) in enumerate(of_ranks)]
            self.judge(held, self._snapshot.when, all_know=False)
        elif self._snapshot:
            self.note_end_unchecked()

    def _take_snapshot(self, when: str, with_weights: bool) -> None:
        facts = self.facts(with_weights)
        self._snapshot = None if facts is None else _Snapshot(facts, self.steps, when)

    def _compare(self) -> None:
        coordinator, snapshot, self._snapshot = self.fit.coordinator, self._snapshot, None
        if not snapshot or not self.is_on or self.fit.joins:
            return
        if not coordinator.ask(Topic.CHECK, (snapshot.step, *snapshot.facts)).all_came:
            return
        # One at a time, so that the weights' facts travel once, and not with each rank's own batches.
        held = [each for code, facts in snapshot.facts.items() for each in coordinator.gather({code: facts})]
        self.share_failures()
        self.judge(held, snapshot.when, all_know=True)
