"""The guard of a fit in which we send no collective and nobody waits: in `watch` mode, and under a sharded strategy.

Each rank leaves its facts in the store, and rank 0 judges a look when all are there.
"""

from __future__ import annotations

import pickle
from typing import Any

from ..fit.fit import Fit
from ..fit.listener import override
from ..ranks.collectives import Held, digest_of
from ..ranks.mailbox import Mailbox
from ..ranks.waiting import pauses
from .checks.check import Comparison
from .checks.weights import WeightsDiffer
from .looks import SECONDS_FOR_LAST_FACTS, Facts, Looks, next_check
from .verdict import Verdict

_STEPS_TO_COME = 3  # after those, a rank that has not posted a look has not had it


class PostedGuard(Looks):
    def __init__(self, fit: Fit, verdict: Verdict, comparisons: list[Comparison], mailbox: Mailbox) -> None:
        super().__init__(fit, verdict, comparisons)
        self._mailbox = mailbox
        self._first_step: int = fit.trainer.global_step
        self._batches = 0
        self._epoch_has_ended = False
        self._unread: dict[str, tuple[int, str]] = {}  # on rank 0, by look: its step, and when it was in words

    @override
    def on_train_start(self) -> None:
        self._first_step = self.fit.trainer.global_step

    @override
    def on_epoch_start(self) -> None:
        self._epoch_has_ended = self._batches > 0

    @override
    def on_batch_start(self, index: int) -> None:
        self._batches += 1
        earlier, self.steps = self.steps, self.fit.trainer.global_step - self._first_step
        if self._unread and self.steps > earlier:
            self._read()
        if self.steps >= self.due:
            self.due = next_check(self.steps)
            self._post(self.when("after"), with_weights=True)
        elif self._epoch_has_ended:
            self._post(self.when("between two epochs, after"), self.are_weights_due_between_epochs())
        self._epoch_has_ended = False

    @override
    def on_train_end(self) -> None:
        self._batches += 1
        self.verdict.steps = self.steps = self.fit.trainer.global_step - self._first_step
        if self.steps:
            self._post(self.when("at the end of training, after"), with_weights=True)

    @override
    def on_fit_end(self, result: Any) -> None:
        for slept in pauses(0.05):
            self._read()
            if not self._unread or slept > SECONDS_FOR_LAST_FACTS:
                break
        for look in self._unread:
            self.note_end_unchecked()
            self._collect(look)

    def _post(self, when: str, with_weights: bool) -> None:
        facts, mailbox = self.facts(with_weights), self._mailbox
        if facts is None:
            return
        look = f"{self._batches}-{self.steps}"  # ranks that differ in either need not have equal weights
        # The weights' facts are long, and alike on most ranks. So only the first rank that has them posts them.
        weights = facts.pop(WeightsDiffer.code, None)
        name = f"{look}/{digest_of(pickle.dumps(weights))}"
        if mailbox.count(f"{name}/holders", 1) == 1:
            mailbox.put(name, weights)
        mailbox.put(f"{look}/rank{mailbox.rank}", (facts, name, self.verdict.failures))
        mailbox.count(look, 1)
        if mailbox.rank == 0:
            self._unread[look] = (self.steps, when)

    def _read(self) -> None:
        for look, (step, when) in list(self._unread.items()):
            is_complete = self._mailbox.count(look) == self._mailbox.size
            if is_complete or self.steps > step + _STEPS_TO_COME:
                del self._unread[look]
                held = self._collect(look)
                if is_complete and self.is_on:
                    self.judge(held, when, all_know=False)

    def _collect(self, look: str) -> list[Held[Facts]]:
        """And delete it."""
        mailbox, held = self._mailbox, []
        holders: dict[str, int] = {}
        for rank in range(mailbox.size):
            posted = mailbox.peek(f"{look}/rank{rank}")
            mailbox.delete(f"{look}/rank{rank}")
            if posted:
                facts, name, failures = posted
                held.append(Held(facts, 1 << rank))
                holders[name] = holders.get(name, 0) | 1 << rank
                self.verdict.failures.update(failures)
        for name, ranks in holders.items():
            weights = mailbox.peek(name)
            held += [] if weights is None else [Held({WeightsDiffer.code: weights}, ranks)]
            mailbox.delete(name)
            mailbox.delete(f"{name}/holders")
        mailbox.delete(look)
        return held
