"""Events for which Lightning has no hook that every release and every optimizer goes through."""

from __future__ import annotations

from typing import Any

import torch

from ..gradients.torch_versions import never_compiled
from .fit import Fit, unwrap_optimizer


def observe_backwards(fit: Fit) -> None:
    """Emits "synchronising_backward" or "local_backward" before each of Lightning's own."""

    def backward(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        synchronises = getattr(fit.wrapper, "require_backward_grad_sync", True)
        fit.emit("synchronising_backward" if synchronises else "local_backward")
        return wrapped(*args, **kwargs)

    fit.wrap(fit.seams.backward, never_compiled(backward))


class ManualStepObserver:
    """Emits "gradients_due" (optimizer, whether a closure is still to run), then "stepped" (optimizer)."""

    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._emit = never_compiled(fit.emit)
        self._watched: dict[int, tuple[Any, Any]] = {}  # by id: the optimizer, and its own `step` attribute
        fit.on("on_train_batch_start", self._watch_optimizers)

    def _watch_optimizers(self, *_: Any) -> None:
        if self._fit.is_automatic:
            return
        if not self._watched:
            # A scaler looks for overflow in the gradients, and must find the same on every rank.
            scaler = getattr(getattr(torch, "amp", None), "GradScaler", None) or torch.cuda.amp.GradScaler
            for name in ("unscale_", "step"):
                self._fit.wraps.wrap(scaler, name, self._before_scaler)
        for optimizer in self._fit.optimizers():
            # A new scheduler puts a `step` on the optimizer that goes around ours.
            if id(optimizer) not in self._watched or self._watched[id(optimizer)][1] is not vars(optimizer).get("step"):
                self._fit.wraps.wrap_method(optimizer, "step", self._step_of(optimizer))
                self._watched[id(optimizer)] = (optimizer, vars(optimizer).get("step"))

    def _before_scaler(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        optimizer = unwrap_optimizer(args[0] if args else kwargs.get("optimizer"))
        if id(optimizer) in self._watched:
            self._emit("gradients_due", optimizer, False)
        return wrapped(*args, **kwargs)

    def _step_of(self, optimizer: Any) -> Any:
        def step(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            closure: Any = kwargs.get("closure", args[0] if args else None)

            def closure_then_gradients(*arguments: Any, **keywords: Any) -> Any:
                loss = closure(*arguments, **keywords)
                self._emit("gradients_due", optimizer, False)
                return loss

            self._emit("gradients_due", optimizer, callable(closure))
            if callable(closure) and "closure" in kwargs:
                kwargs = {**kwargs, "closure": closure_then_gradients}
            elif callable(closure):
                args = (closure_then_gradients, *args[1:])
            result = wrapped(*args, **kwargs)
            self._emit("stepped", optimizer)
            return result

        return step
