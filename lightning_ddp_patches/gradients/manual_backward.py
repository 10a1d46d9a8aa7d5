"""Under manual optimization backward runs inside DDP's `forward`, before the reducer is armed.

Lightning 1.0 does not average it, 1.1 averages only the first of a step, and later releases arm from
a guess that checkpoints and `inputs=` prove wrong. We average each `manual_backward` as it runs, and
a bare `loss.backward()` before its optimizer steps.
"""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from typing import Any

from ..fit.fit import Fit
from ..fit.listener import override
from ..fit.patch import Patch
from ..patching.messages import warn
from ..patching.targets import Target
from ..patching.versions import Releases
from ..ranks.masks import mask_of, members_of
from ..ranks.positions import Topic
from ..ranks.tallies import tallies_of
from ..releases.lightning import Internals, fit_targets
from ..tensors.checksum import checksum
from ..tensors.parameters import parameters_of, separate_gradients
from .engines.autograd_hook import Driver
from .engines.engine import Averaged, Engine

_MANUAL_BACKWARD = Target("core", "LightningModule.manual_backward", 2)


@dataclass
class _Seen:
    manual_in_this_batch: bool = False
    manual_since_last_step: bool = False  # of any optimizer
    last_was_local: bool = False  # manual or bare, under `no_sync`


class ManualBackward(Patch):
    name = "manual_backward"
    repairs = "gradients under manual optimization"
    releases = Releases("1.0")

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._seen = _Seen()
        self._has_averaged_bare = False
        self._forget_engine()

    def _forget_engine(self) -> None:
        # Masks of slots.
        self._bare = 0  # local, though the user never asked for that
        self._fresh = 0  # averaged in this batch, and since their optimizer's last step
        self._overdue = 0  # made local by the user, and then passed over by an empty backward
        self._empty_backwards = 0  # since the last optimizer step
        self._has_own_backwards = False  # the other ranks have gone past one of those without waiting

    @staticmethod
    @override
    def targets(internals: Internals) -> list[Target]:
        return [*fit_targets(internals), _MANUAL_BACKWARD]

    @override
    def on_engine_installed(self, engine: Engine) -> None:
        self._forget_engine()

    @override
    def on_training_step(self) -> None:
        # The last batch may have skipped its optimizer's step, so that cannot be the only thing to clear these.
        self._seen.manual_in_this_batch = self._seen.manual_since_last_step = False
        self._fresh = 0

    @override
    def on_backward_start(self, is_local: bool) -> None:
        self._seen.manual_in_this_batch = self._seen.manual_since_last_step = True
        self._seen.last_was_local = is_local

    @override
    def on_empty_backward(self) -> None:
        if self.fit.driver and not self._has_own_backwards:
            self._empty_backwards += 1
            self._overdue |= mask_of(self.fit.driver.engine.local.slots())

    @override
    def on_bare_backward(self, slots: list[int], is_local: bool) -> None:
        self._seen.last_was_local = is_local
        if self.fit.driver and not is_local:
            # In a step without `manual_backward`, this is the backward that ends an accumulation.
            self._bare |= mask_of(slots if self._seen.manual_since_last_step else self.fit.driver.engine.local.slots())

    @override
    def on_gradients_averaged(self, averaged: Averaged) -> None:
        if not averaged.is_delayed:  # which only the default engine's are, under automatic optimization
            self._settled(averaged.mask)

    @override
    def on_gradients_due(self, optimizer: Any, closure_to_come: bool) -> None:
        driver = self.fit.driver
        if not driver:
            return
        if driver.engine.is_suspended:
            driver.flush()
        parameters = parameters_of(optimizer)
        slots = driver.engine.index.slots(parameters)
        outsiders = driver.engine.admission.trainable_among(parameters) if len(slots) < len(parameters) else []
        if not slots and not outsiders:
            return
        if not closure_to_come:
            self._make_up_for_empty_backwards(driver)
        self._average_what_is_left(driver, slots, outsiders, closure_to_come)
        if not closure_to_come:
            driver.engine.coordinator.progress.next_point()

    @override
    def on_optimizer_stepped(self, optimizer: Any) -> None:
        self._seen.manual_since_last_step = False
        if self.fit.driver:
            self._fresh &= ~mask_of(self.fit.driver.engine.index.slots(parameters_of(optimizer)))

    def _settled(self, mask: int) -> None:
        self._bare, self._overdue, self._fresh = self._bare & ~mask, self._overdue & ~mask, self._fresh | mask

    def _make_up_for_empty_backwards(self, driver: Driver) -> None:
        """One that reached no parameter was an inner loop of this rank's, or else other ranks still wait for it."""
        coordinator = driver.engine.coordinator
        while self._empty_backwards:
            self._empty_backwards -= 1
            here = coordinator.progress.place
            answer = coordinator.ask(Topic.EMPTY_BACKWARD, tallies=tallies_of(is_overdue=bool(self._overdue)))
            is_awaited = any(
                each.is_in_backward_after(here) and each.backward_began_at <= here for each in answer.others
            )
            if is_awaited or (answer.all_came and answer.tallies["is_overdue"].highest):
                driver.flush()
            if not is_awaited:
                self._empty_backwards, self._overdue, self._has_own_backwards = 0, 0, not answer.all_came

    def _average_what_is_left(
        self, driver: Driver, slots: list[int], outsiders: list[str], closure_to_come: bool
    ) -> None:
        engine = driver.engine
        bare = self._bare_slots(engine, slots, closure_to_come)
        is_postponed = engine.local.is_postponed(mask_of(slots)) and not closure_to_come
        has_applicants = bool(outsiders) and not engine.admission.applicants().keys().isdisjoint(outsiders)
        is_due = is_postponed or (has_applicants and not self._seen.last_was_local)
        # A rank with nothing to average must still vote, unless all ranks know that Lightning ran the backward.
        if not (bare or is_due or not self._seen.manual_since_last_step):
            return
        subject = min(slots) if slots else zlib.crc32(min(outsiders).encode())
        # Users average by hand too. Once the ranks' gradients have differed, there is no need to look again.
        sums = [] if self._has_averaged_bare else [checksum(engine.index.parameters[slot].grad) for slot in bare]
        mine = tallies_of(has_bare=bool(bare), is_due=is_due, gradients=zlib.crc32(repr((bare, sums)).encode()))
        # Where `manual_backward` has just had the ranks together, one that ends the batch first takes no such step.
        were_together = self._seen.manual_in_this_batch and not self._seen.last_was_local
        answer = engine.coordinator.ask(Topic.OPTIMIZER_STEP, subject, mine, within_stage=were_together)
        if answer.all_came:
            must_average = self._has_averaged_bare or not answer.tallies["gradients"].is_unanimous
            differs = bool(answer.tallies["has_bare"].highest) and must_average
            if differs or answer.tallies["is_due"].highest:
                self._average(driver, slots, bare, differs)
                return
        engine.local.forget(bare)
        self._settled(mask_of(bare))

    def _bare_slots(self, engine: Engine, slots: list[int], closure_to_come: bool) -> list[int]:
        mask = mask_of(slots)
        has_run = self._seen.manual_in_this_batch or self._seen.manual_since_last_step
        if not has_run and not closure_to_come and not mask & (self._fresh | mask_of(engine.local.slots())):
            # Assigned by hand, say from `torch.autograd.grad`.
            return engine.index.with_gradient(slots) if self.fit.wrapper.require_backward_grad_sync else []
        return engine.index.with_gradient(members_of(self._bare & mask))

    def _average(self, driver: Driver, slots: list[int], bare: list[int], had_bare: bool) -> None:
        engine = driver.engine
        separate_gradients([engine.index.parameters[slot] for slot in bare])
        engine.local.add(bare)
        self.fit.has_no_loss = True
        driver.flush(only=set(slots))
        self.fit.has_no_loss = False
        self.note_change(f"gradients were averaged before an optimizer's step{engine.coordinator.step}", "bare")
        engine.local.settle(mask_of(slots))
        if had_bare and not self._has_averaged_bare and self.fit.trainer.is_global_zero:
            warn(
                "an optimizer is about to use gradients that did not come from self.manual_backward(loss), as after "
                "loss.backward(). They are averaged now, but code in between, such as gradient clipping, saw only "
                "its own rank's. Call self.manual_backward(loss) instead."
            )
        self._has_averaged_bare |= had_bare
