"""Makes a repeated batch count for nothing.

The rank skips its `training_step`, and `skipped_batch` has it take part in the reduction. Where the other ranks need
it to run the step, it does, with its loss multiplied by zero. Both ways give the same gradients.
"""

from __future__ import annotations

import contextlib
from typing import Any

from ...fit.fit import Fit, hook_call, lineage
from ...gradients import autograd
from ...patching.wrapping import Wraps
from ...releases.pytorch import collectives_issued, never_compiled


class StandingBy(contextlib.ExitStack):  # type: ignore[type-arg, unused-ignore]
    def __init__(self, fit: Fit) -> None:
        super().__init__()
        self._fit = fit
        self._is_watching = self._skips = False
        self._has_collectives: bool | None = None  # in a step, of which we have yet to see one
        self._last_outputs: list[Any] = []
        self.callback(setattr, fit, "has_run_out", False)

    def before_batch(self, is_repeated: bool) -> None:
        """Call it from when this rank is known to run out."""
        fit = self._fit
        if not self._is_watching:
            self._is_watching = True
            wraps = self.enter_context(Wraps())
            wraps.wrap(fit.module, "training_step", never_compiled(self._training_step))
            for target in {fit.internals.hooks, fit.internals.loop.module_hooks}:
                fit.wrap_target(target, self._hook, wraps)
        if is_repeated and not fit.has_run_out:
            fit.has_run_out, self._skips = True, self._can_skip()
            if not self._skips:
                self.enter_context(autograd.listening(self._on_backward))

    def _can_skip(self) -> bool:
        fit = self._fit
        if self._has_collectives is not False or not fit.is_automatic or fit.averager is None:
            return False
        has_step_end = fit.is_own_hook(fit.module, "training_step_end")
        needs_loss = any("LBFGS" in lineage(optimizer) for optimizer in fit.optimizers())
        # The step may move frozen weights, as in a moving average.
        has_frozen = not all(parameter.requires_grad for parameter in fit.module.parameters())
        return not (has_step_end or needs_loss or has_frozen or fit.averager.holding.has_collectives)

    def _training_step(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """This runs inside DDP's `forward`, which has taken part in the broadcast of buffers."""
        fit = self._fit
        if fit.is_standing_by:
            how = "skipped the step" if self._skips else "repeated its last batch"
            what = f"the data ran out {fit.place}. Stock would have hung. That rank {how}, and counted as zero"
            fit.changes.note("uneven_inputs", what)
            return None if self._skips else wrapped(*args, **kwargs)
        collectives = collectives_issued()
        result = wrapped(*args, **kwargs)
        self._has_collectives = bool(self._has_collectives) or collectives_issued() != collectives
        return result

    def _on_backward(self, backward: autograd.Backward) -> None:
        if self._fit.is_standing_by:
            backward.multiply_by_zero()

    def _hook(self, wrapped: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """After a skipped step, hooks that read its outputs get those of the last real one."""
        trainer, name, arguments = hook_call(instance, args)
        if name == "on_train_batch_end" and arguments and self._fit.is_mine(trainer):
            place = len(args) - len(arguments)
            if self._skips and self._last_outputs:
                args = (*args[:place], *self._last_outputs, *args[place + 1 :])
            self._last_outputs = [args[place]]
        return wrapped(*args, **kwargs)
