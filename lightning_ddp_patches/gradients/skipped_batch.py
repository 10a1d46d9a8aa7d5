"""A `training_step` that returns None skips its backward, and leaves the other ranks waiting.

Lightning also skips that rank's clipping and `GradScaler`, and from 2.3 it raises. Unless every rank
returns None, we give the rank a loss that reaches no parameter, and keep that loss out of the outputs.
"""

from __future__ import annotations

from typing import Any

import torch

from ..fit.fit import Fit
from ..fit.listener import override
from ..fit.patch import Patch
from ..patching.targets import Target
from ..patching.versions import Releases
from ..ranks.positions import Topic
from ..ranks.tallies import tallies_of
from ..releases.lightning import Internals, fit_targets
from .engines.autograd_hook import Driver
from .engines.driven_wrapper import LastForward

_NONE = object()  # carries a None past Lightning's check


class SkippedBatch(Patch):
    name = "skipped_batch"
    repairs = "a training_step that returns None"
    releases = Releases("1.0")
    needs_one_of = ("automatic_backward",)

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._expects_output = False
        self._stand_ins: list[Any] = []  # as Lightning has processed them

    @staticmethod
    @override
    def targets(internals: Internals) -> list[Target]:
        return [*fit_targets(internals), internals.step_output, internals.step_result]

    @override
    def on_fit_start(self) -> None:
        fit, internals = self.fit, self.fit.internals
        fit.wraps.wrap(internals.step_output.owner(fit.package), internals.step_output.name, self._step_output)
        fit.wraps.wrap(internals.step_result.owner(fit.package), internals.step_result.name, self._step_result)
        if internals.rejects_none:
            fit.wrap(internals.training_step, self._training_step)

    @override
    def on_training_step(self) -> None:
        # The internals are shared by every trainer of the process, and by manual optimization.
        self._expects_output = self.fit.is_automatic

    def _training_step(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output = wrapped(*args, **kwargs)
        return _NONE if output is None and self._expects_output else output

    def _step_output(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_ours, self._expects_output = self._expects_output, False
        if not (is_ours and args and (args[0] is None or args[0] is _NONE)):
            return wrapped(*args, **kwargs)
        if not self.fit.driver or not self._others_have_a_loss(self.fit.driver):
            if args[0] is _NONE:
                self._note_skip("the batch was skipped")
            return wrapped(None, *args[1:], **kwargs)
        self._note_skip("counted as zero")
        processed = wrapped(torch.zeros((), device=self.fit.wrapper.device, requires_grad=True), *args[1:], **kwargs)
        self._stand_ins.append(processed)
        return processed

    def _note_skip(self, outcome: str) -> None:
        fit = self.fit
        if not fit.has_no_loss:
            fit.has_no_loss = True
            self.note_change(f"rank {fit.coordinator.rank} returned None{fit.coordinator.step}, and {outcome}", outcome)

    def _others_have_a_loss(self, driver: Driver) -> bool:
        """In a backward that synchronises."""
        if driver.driven.last_forward is not LastForward.ARMED:
            return False
        engine = driver.engine
        has_gradients = bool(engine.local.slots() or engine.admission.applicants())
        answer = engine.coordinator.ask(Topic.SKIPPED_BATCH, tallies=tallies_of(has_gradients=has_gradients))
        if answer.all_came and answer.tallies["has_gradients"].highest:
            self._note_skip("its accumulated gradients were averaged")
            driver.flush()  # the optimizer still steps, on what earlier batches accumulated
        # A last batch that only this rank has is no harm if it is skipped.
        return bool(answer.others) and not any(each.has_ended or each.has_left for each in answer.others)

    def _step_result(self, wrapped: Any, loop: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = wrapped(*args, **kwargs)
        if self._stand_ins:
            stand_ins, self._stand_ins = self._stand_ins, []
            self.fit.internals.forget_stand_ins(loop, result, stand_ins)
        return result
