"""Turns what Lightning does into the moments of a fit."""

from __future__ import annotations

from typing import Any, Callable

import torch

from ..patching.wrapping import Wraps
from ..releases.pytorch import grad_scaler_class, never_compiled
from .fit import Fit, unwrap_optimizer
from .listener import FitListener, override

_EVALUATIONS = ("validation", "test", "predict")


def _start_evaluation_batch(fit: Fit, args: tuple[Any, ...]) -> None:
    loader = args[2] if len(args) > 2 and isinstance(args[2], int) else 0
    fit.tell.on_batch(args[0] if args else None, loader)
    fit.tell.on_evaluation_batch(loader)


def _start_evaluation(fit: Fit, _: tuple[Any, ...]) -> None:
    fit.is_evaluating = True
    fit.tell.on_evaluation_start()


def _end_evaluation(fit: Fit, _: tuple[Any, ...]) -> None:
    fit.is_evaluating = False
    fit.tell.on_evaluation_end()


def _start_batch(fit: Fit, args: tuple[Any, ...]) -> None:
    if fit.batch_index is None:
        fit.until_first_batch.undo()
    fit.batch_index = args[1] if len(args) > 1 and isinstance(args[1], int) else 0
    fit.is_in_batch, fit.has_shared_step = True, False
    fit.tell.on_batch(args[0] if args else None, 0)
    fit.tell.on_batch_start(fit.batch_index)


MOMENT_OF_HOOK: dict[str, Callable[[Fit, tuple[Any, ...]], object]] = {
    "on_train_start": lambda fit, _: fit.tell.on_train_start(),
    "on_train_epoch_start": lambda fit, _: fit.tell.on_epoch_start(),
    "on_train_batch_start": _start_batch,
    "on_train_batch_end": lambda fit, _: fit.tell.on_batch_end(),
    "on_train_epoch_end": lambda fit, _: fit.tell.on_epoch_end(),
    **dict.fromkeys(["on_validation_epoch_end", "on_epoch_end"], lambda fit, _: None),  # callbacks may decide in these
    "on_train_end": lambda fit, _: None if fit.is_interrupted else fit.tell.on_train_end(),
    **{f"on_{stage}_start": _start_evaluation for stage in _EVALUATIONS},
    **{f"on_{stage}_batch_start": _start_evaluation_batch for stage in _EVALUATIONS},
    **{f"on_{stage}_end": _end_evaluation for stage in _EVALUATIONS},
}


class EpochObserver(FitListener):
    def __init__(self, fit: Fit) -> None:
        self._fit = fit

    @override
    def on_fit_start(self) -> None:
        self._fit.wrap(self._fit.internals.loop.feed, self._feed)
        self._fit.wrap(self._fit.internals.loop.epoch_done, self._epoch_done)

    def _feed(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._fit.epoch = self._fit.find(self._fit.internals.loop.epoch)
        self._fit.tell.on_batches_due()
        return wrapped(*args, **kwargs)

    def _epoch_done(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = wrapped(*args, **kwargs)
        self._fit.tell.on_epoch_done()
        return result


class BatchesObserver(FitListener):
    """No hook comes between the batches and the reduction of what they have logged."""

    def __init__(self, fit: Fit) -> None:
        self._fit = fit

    @override
    def on_fit_start(self) -> None:
        for method in self._fit.internals.log.batches_done:
            self._fit.wrap(method, self._batches_done)

    def _batches_done(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        fit = self._fit
        if fit.meetings and fit.can_talk:
            fit.meetings.catch_up()
        fit.tell.on_batches_done()
        return wrapped(*args, **kwargs)


class BackwardObserver(FitListener):
    def __init__(self, fit: Fit) -> None:
        self._fit = fit

    @override
    def on_fit_start(self) -> None:
        self._fit.wrap(self._fit.internals.backward, never_compiled(self._backward))

    @override
    def on_local_backward(self) -> None:
        if not self._fit.is_automatic:
            self._fit.is_backward_local = not self._fit.wrapper.require_backward_grad_sync

    def _backward(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        fit = self._fit
        if fit.averager and fit.is_automatic:  # there `forward` has decided, whatever the flag says now
            fit.is_backward_local = not (fit.averager.has_step_requested_arming or fit.has_shared_step)
        else:
            fit.is_backward_local = not getattr(fit.wrapper, "require_backward_grad_sync", True)
        if fit.averager is None:  # an averager sets this itself, and not for an inner loop's backward
            fit.has_shared_step |= not fit.is_backward_local
        fit.tell.on_backward_start(fit.is_backward_local)
        if args and isinstance(args[0], torch.Tensor):
            fit.tell.on_loss(args[0])
        return wrapped(*args, **kwargs)


class StepObserver(FitListener):
    """No hook of Lightning's hears every optimizer's step on every release."""

    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._due: Callable[[Any], None] = never_compiled(lambda optimizer: fit.tell.on_gradients_due(optimizer))
        self._stepped: Callable[[Any], None] = never_compiled(
            lambda optimizer: fit.tell.on_optimizer_stepped(optimizer)
        )
        self._watched: dict[int, int] = {}
        self._wraps = Wraps()
        self._watches_scaler = False
        self._steps = 0

    @override
    def on_fit_start(self) -> None:
        self._fit.cleanup.callback(self._watch, [])

    @override
    def on_batch_start(self, index: int) -> None:
        if self._fit.is_automatic and not self._fit.watches_steps:
            return
        if not self._watches_scaler:
            # A scaler looks for overflow in the gradients, and must find the same on every rank.
            self._watches_scaler = True
            self._fit.wraps.wrap(grad_scaler_class(), "unscale_", self._before_scaler)
            self._fit.wraps.wrap(grad_scaler_class(), "step", self._scaler_step)
        self._watch(self._fit.optimizers())

    def _watch(self, optimizers: list[Any]) -> None:
        # A new scheduler puts a `step` on the optimizer that goes around ours.
        if self._watched != _own_steps(optimizers):
            self._wraps.undo()
            self._wraps = Wraps()
            for optimizer in optimizers:
                self._wraps.wrap(optimizer, "step", self._step_of(optimizer))
            self._watched = _own_steps(optimizers)

    def _before_scaler(self, wrapped: Any, scaler: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        optimizer = unwrap_optimizer(args[0] if args else kwargs.get("optimizer"))
        if id(optimizer) in self._watched:
            self._fit.scalers[id(scaler)] = scaler
            self._due(optimizer)
        return wrapped(*args, **kwargs)

    def _scaler_step(self, wrapped: Any, scaler: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        steps = self._steps
        result = self._before_scaler(wrapped, scaler, args, kwargs)
        optimizer = unwrap_optimizer(args[0] if args else kwargs.get("optimizer"))
        if self._steps == steps and id(optimizer) in self._watched:  # skipped for an overflow, on all ranks alike
            self._stepped(optimizer)
        return result

    def _step_of(self, optimizer: Any) -> Any:
        def step(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            closure: Any = kwargs.get("closure", args[0] if args else None)

            def closure_then_gradients(*arguments: Any, **keywords: Any) -> Any:
                loss = closure(*arguments, **keywords)
                self._due(optimizer)
                return loss

            if not callable(closure):
                self._due(optimizer)
            elif "closure" in kwargs:
                kwargs = {**kwargs, "closure": closure_then_gradients}
            else:
                args = (closure_then_gradients, *args[1:])
            result = wrapped(*args, **kwargs)
            self._steps += 1
            self._stepped(optimizer)
            return result

        return step


def _own_steps(optimizers: list[Any]) -> dict[int, int]:
    return {id(optimizer): id(vars(optimizer).get("step")) for optimizer in optimizers}
