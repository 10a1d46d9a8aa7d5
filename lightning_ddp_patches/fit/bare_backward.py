"""Gradients of a manual step that never went through `manual_backward` are averaged before they are used."""

from __future__ import annotations

from typing import Any, Collection

from ..gradients.averager import parameters_of
from ..gradients.ballot import Topic
from ..patching.messages import warn
from .driver import LightningDriver
from .fit import Fit


class BareBackward:
    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._driver: LightningDriver | None = None
        self._lightning_ran_backward = False  # since the last optimizer step
        self._step_had_backward = False  # one of Lightning's, in this training step
        self._fresh: set[int] = set()  # averaged since their optimizer's last step
        self._asks_alone = True
        self._warned = False
        fit.on("takeover", self._on_takeover)
        fit.on("training_step", lambda: setattr(self, "_step_had_backward", False))
        fit.on("synchronising_backward", self._on_backward)
        fit.on("local_backward", self._on_backward)
        fit.on("bare_backward", self._on_bare_backward)
        fit.on("averaged", self._on_averaged)
        fit.on("gradients_due", self._settle)
        fit.on("stepped", self._on_stepped)

    def _on_takeover(self, driver: LightningDriver) -> None:
        self._driver, self._fresh = driver, set()
        driver.takeover.when_retired(lambda: setattr(self, "_driver", None))

    def _on_backward(self) -> None:
        self._lightning_ran_backward = self._step_had_backward = True

    def _on_bare_backward(self, local: bool) -> None:
        # In a step without `manual_backward`, this is the backward that ends an accumulation.
        if self._driver and not local and not self._lightning_ran_backward:
            self._driver.bare.update(self._driver.averager.pending)

    def _on_averaged(self, _: LightningDriver, indices: Collection[int]) -> None:
        if not self._fit.is_automatic:
            self._fresh.update(indices)

    def _on_stepped(self, optimizer: Any) -> None:
        self._lightning_ran_backward = False
        if self._driver:
            self._fresh -= self._driver.averager.roster.indices(parameters_of(optimizer))

    def _settle(self, optimizer: Any, closure_to_come: bool) -> None:
        if not self._driver:
            return
        averager = self._driver.averager
        if averager.is_unfinished:
            averager.flush()
        # A rank with nothing to average must still vote, unless all ranks know that Lightning ran the backward.
        must_vote = not self._lightning_ran_backward
        if not (must_vote or (self._driver.bare and self._asks_alone) or averager.postponed):
            return
        indices = averager.roster.indices(parameters_of(optimizer))
        with_gradient = {index for index in indices if averager.roster.parameters[index].grad is not None}
        bare = self._driver.bare & with_gradient
        accounted_for = self._step_had_backward or not indices.isdisjoint([*self._fresh, *averager.pending])
        if must_vote and not closure_to_come and not accounted_for and self._driver.wrapper.require_backward_grad_sync:
            bare = with_gradient  # assigned by hand, say from `torch.autograd.grad`
        postponed = not closure_to_come and not indices.isdisjoint(averager.postponed)
        if not indices or not (must_vote or (bare and self._asks_alone) or postponed):
            return
        answers = averager.council.vote(Topic.OPTIMIZER_STEP, (bool(bare), postponed), subject=min(indices))
        # Nobody came, so this rank runs a backward of its own. Waiting for the others again would only cost time.
        self._asks_alone &= bool(answers)
        if any(map(any, answers)):
            averager.pending.update(dict.fromkeys(sorted(bare)))
            averager.flush(only=indices)
            averager.postponed -= indices
        if any(had_bare for had_bare, _ in answers) and not self._warned and self._fit.trainer.is_global_zero:
            self._warned = True
            warn(
                "an optimizer is about to use gradients that did not come from self.manual_backward(loss), as after "
                "loss.backward(). They are averaged now, but code in between, such as gradient clipping, saw only "
                "its own rank's. Call self.manual_backward(loss) instead."
            )
