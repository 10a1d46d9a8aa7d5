"""A `training_step` that returns None skips its backward, and leaves the other ranks waiting.

Lightning also skips that rank's clipping and `GradScaler`, and from 2.3 it raises. Such a rank takes part in the
reduction at once, with no gradient. If no rank had a loss, the batch goes on as on one device. Otherwise we hand
Lightning a placeholder loss, whose backward delivers the average, and keep that loss out of the outputs.
"""

from __future__ import annotations

from typing import Any

import torch

from ..fit.fit import Fit
from ..fit.listener import override
from ..fit.patch import Patch
from ..patching.targets import Target
from ..patching.versions import Releases
from ..releases.lightning import Internals, fit_targets
from .averager import Averager

_NONE = object()  # carries a None past Lightning's check


class SkippedBatch(Patch):
    name = "skipped_batch"
    repairs = "a training_step that returns None"
    releases = Releases("1.0")
    needs_one_of = ("automatic_backward",)

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._expects_output = False  # the internals are shared by every trainer of the process
        self._placeholders: list[Any] = []  # as Lightning has processed them

    @staticmethod
    @override
    def targets(internals: Internals) -> list[Target]:
        return [*fit_targets(internals), internals.step_output, internals.step_result]

    @override
    def on_fit_start(self) -> None:
        fit, internals = self.fit, self.fit.internals
        fit.wrap(internals.training_step, self._training_step)
        fit.wraps.wrap(internals.step_output.owner(fit.package), internals.step_output.name, self._step_output)
        fit.wraps.wrap(internals.step_result.owner(fit.package), internals.step_result.name, self._step_result)

    def _training_step(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output = wrapped(*args, **kwargs)
        self._expects_output = self.fit.averager is not None and self.fit.is_automatic
        return _NONE if output is None and self._expects_output and self.fit.internals.rejects_none else output

    def _step_output(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_ours, self._expects_output = self._expects_output, False
        averager = self.fit.averager
        if not (is_ours and averager and args and (args[0] is None or args[0] is _NONE)):
            return wrapped(*args, **kwargs)
        had_local_gradients = bool(averager.local)
        placeholder = self._take_part(averager) if averager.has_step_requested_arming else None
        if placeholder is not None:
            self._note("Stock would have crashed or hung. It counted as zero")
        elif args[0] is _NONE:
            self._note("This Lightning would have raised. The batch was skipped")
        elif had_local_gradients and averager.has_step_requested_arming:
            self._note("Stock would have stepped on each rank's own accumulated gradients. They were averaged")
        if placeholder is None:
            return wrapped(None, *args[1:], **kwargs)
        averager.has_step_requested_arming = False
        processed = wrapped(placeholder, *args[1:], **kwargs)
        self._placeholders.append(processed)
        return processed

    def _take_part(self, averager: Averager) -> torch.Tensor | None:
        """Join the reduction, and return the placeholder loss, or None if no rank had a loss."""
        # Lightning calls `zero_grad` after the step. So unless it is accumulating, the gradients are the last batch's.
        is_accumulating = (self.fit.batch_index or 0) % self.fit.trainer.accumulate_grad_batches != 0
        stale = [] if is_accumulating else [(parameter, parameter.grad) for parameter in averager.parameters]
        for parameter, _ in stale:
            parameter.grad = None
        some_rank_had_a_loss = averager.average_now(has_loss=False)
        averaged = [(one, one.grad) for one in averager.parameters if one.grad is not None]
        if averager.ddp.gradient_as_bucket_view:  # `zero_grad` would clear the buckets
            averaged = [(parameter, gradient.clone()) for parameter, gradient in averaged]
        for parameter, gradient in stale:
            parameter.grad = gradient
        if not some_rank_had_a_loss:
            _deliver(averaged)  # what other ranks have accumulated
            return None
        placeholder = torch.zeros((), device=self.fit.device, requires_grad=True)
        placeholder.register_hook(lambda _: _deliver(averaged))
        return placeholder

    def _note(self, outcome: str) -> None:
        if not self.fit.is_standing_by:
            self.note_change(f"training_step returned None {self.fit.place}. {outcome}", outcome)

    def _step_result(self, wrapped: Any, loop: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = wrapped(*args, **kwargs)
        if self._placeholders:
            placeholders, self._placeholders = self._placeholders, []
            self.fit.internals.forget_placeholders(loop, result, placeholders)
        return result


def _deliver(averaged: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Write in place where there is a gradient, which may be a view of some buffer of the user's."""
    while averaged:
        parameter, gradient = averaged.pop()
        if parameter.grad is None or parameter.grad.is_sparse:
            parameter.grad = gradient
        elif parameter.grad is not gradient:
            parameter.grad.detach().copy_(gradient)
