"""RuntimeError: Expected to mark a variable ready only once.

Under automatic optimization DDP guesses the gradients from what `training_step` returns. The guess misses parameters
inside re-entrant checkpoints, gradients that were accumulated earlier, and a loss that reaches no parameter.

A healthy step stays as it is: torch's `forward` arms the reducer, and we only ask afterwards whether it has finished.
"""

from __future__ import annotations

from typing import Any

from ..fit.listener import override
from ..fit.patch import Patch
from ..patching.versions import Releases
from .autograd import Backward
from .averager import Averager
from .faults import Fault


class AutomaticBackward(Patch):
    name = "automatic_backward"
    repairs = "gradients that DDP does not foresee"
    releases = Releases("1.0")

    @override
    def on_fit_start(self) -> None:
        self.fit.wrap(self.fit.internals.inner_backward, self._backward)

    def _backward(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        averager = self.fit.averager
        if averager is None or not averager.has_step_requested_arming:  # as on stock, `forward` has decided
            return wrapped(*args, **kwargs)
        reductions, averager.is_in_synchronising_backward = averager.reductions, True
        try:
            result = wrapped(*args, **kwargs)
        finally:
            averager.is_in_synchronising_backward = False
        if averager.reductions == reductions:
            averager.refuse_retry()  # the module's `backward` hook may have swallowed an error
            _take_part_without_loss(averager)
        return result

    @override
    def on_empty_backward(self, backward: Backward) -> None:
        """Take part at once if no other backward can follow. Before 1.4, AMP unscales before `_backward` ends."""
        fit, averager = self.fit, self.fit.averager
        if averager and averager.is_in_synchronising_backward and fit.is_automatic and not fit.has_own_hook("backward"):
            _take_part_without_loss(averager)


def _take_part_without_loss(averager: Averager) -> None:
    had_local_gradients = bool(averager.local)
    if averager.average_now(has_loss=False) or had_local_gradients:
        averager.owner.note_fault(Fault.NO_GRADIENT)
    else:  # the hook may have put the backward off on every rank, and stock would still average it
        averager.is_arming_requested = True
