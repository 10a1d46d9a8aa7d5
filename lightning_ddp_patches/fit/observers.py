"""Turns what Lightning does into the moments of a fit."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, Callable

import torch

from ..patching.wrapping import Wraps
from ..ranks.positions import StepId
from ..releases.pytorch import grad_scaler_class, never_compiled
from .fit import Fit, unwrap_optimizer
from .listener import FitListener, override

if TYPE_CHECKING:
    from ..gradients.engines.engine import Averaged

_EVALUATIONS = ("validation", "test", "predict")


def _show_batch(fit: Fit, args: tuple[Any, ...]) -> None:
    fit.tell.on_batch(args[0] if args else None, args[2] if len(args) > 2 and isinstance(args[2], int) else 0)


def _start_evaluation(fit: Fit, _: tuple[Any, ...]) -> None:
    fit.is_evaluating = True
    fit.tell.on_evaluation_start()


def _end_evaluation(fit: Fit, _: tuple[Any, ...]) -> None:
    fit.is_evaluating = False
    fit.tell.on_evaluation_end()


def _start_evaluation_batch(fit: Fit, args: tuple[Any, ...]) -> None:
    if fit.has_met:  # it is no stage, since a rank with more of these is not further on
        fit.coordinator.progress.is_among_batches = True
    _show_batch(fit, args)


def _start_batch(fit: Fit, args: tuple[Any, ...]) -> None:
    _show_batch(fit, args)
    fit.tell.on_batch_start(args[1] if len(args) > 1 and isinstance(args[1], int) else 0)


MOMENT_OF_HOOK: dict[str, Callable[[Fit, tuple[Any, ...]], object]] = {
    "on_train_start": lambda fit, _: fit.tell.on_train_start(),
    "on_train_epoch_start": lambda fit, _: fit.tell.on_epoch_start(),
    "on_train_batch_start": _start_batch,
    "on_before_backward": lambda fit, _: fit.tell.on_before_backward(),
    "on_train_batch_end": lambda fit, _: fit.tell.on_batch_end(),
    "on_train_epoch_end": lambda fit, _: fit.tell.on_epoch_end(),
    "on_train_end": lambda fit, _: None if fit.is_interrupted else fit.tell.on_train_end(),
    **{f"on_{stage}_start": _start_evaluation for stage in _EVALUATIONS},
    **{f"on_{stage}_batch_start": _start_evaluation_batch for stage in _EVALUATIONS},
    **{f"on_{stage}_end": _end_evaluation for stage in _EVALUATIONS},
}


class StepTracker(FitListener):
    """Keeps this rank's position in step with the loop."""

    def __init__(self, fit: Fit) -> None:
        self._fit = fit

    @override
    def on_batch_start(self, index: int) -> None:
        trainer, coordinator = self._fit.trainer, self._fit.coordinator
        length = trainer.num_training_batches
        coordinator.epoch_length = int(length) if length < sys.maxsize else 0
        coordinator.progress.step = StepId(trainer.current_epoch, index)
        coordinator.progress.next_stage(is_among_batches=True)
        coordinator.progress.is_before_step = True

    @override
    def on_batch_end(self) -> None:
        self._fit.coordinator.progress.next_stage(is_among_batches=True)

    @override
    def on_gradients_averaged(self, averaged: Averaged) -> None:
        self._fit.in_lockstep &= averaged.same_step

    @override
    def on_epoch_end(self) -> None:
        self._fit.coordinator.leave_batches()

    on_epoch_start = on_epoch_done = on_evaluation_start = on_evaluation_end = on_train_end = on_epoch_end


class EpochObserver(FitListener):
    def __init__(self, fit: Fit) -> None:
        self._fit = fit

    @override
    def on_fit_start(self) -> None:
        epoch = self._fit.internals.loop.epoch_done
        if not epoch.base.flaw(self._fit.package):
            self._fit.wrap(epoch, self._epoch)

    def _epoch(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = wrapped(*args, **kwargs)
        self._fit.tell.on_epoch_done()
        return result


class BackwardObserver(FitListener):
    def __init__(self, fit: Fit) -> None:
        self._fit = fit

    @override
    def on_fit_start(self) -> None:
        self._fit.wrap(self._fit.internals.backward, never_compiled(self._backward))

    def _backward(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._fit.tell.on_backward_start(not getattr(self._fit.wrapper, "require_backward_grad_sync", True))
        if args and torch.is_tensor(args[0]):
            self._fit.tell.on_loss(args[0])
        return wrapped(*args, **kwargs)


class ManualStepObserver(FitListener):
    """No hook of Lightning's hears every optimizer's step on every release."""

    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._due: Callable[[Any, bool], None] = never_compiled(lambda *args: fit.tell.on_gradients_due(*args))
        self._stepped: Callable[[Any], None] = never_compiled(lambda each: fit.tell.on_optimizer_stepped(each))
        self._watched: dict[int, int] = {}
        self._wraps = Wraps()
        self._watches_scaler = False
        self._steps = 0

    @override
    def on_fit_start(self) -> None:
        self._fit.cleanup.callback(self._watch, [])

    @override
    def on_batch_start(self, index: int) -> None:
        if self._fit.is_automatic:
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

    def _before_scaler(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        optimizer = unwrap_optimizer(args[0] if args else kwargs.get("optimizer"))
        if id(optimizer) in self._watched:
            self._due(optimizer, False)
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
                self._due(optimizer, False)
                return loss

            self._due(optimizer, callable(closure))
            if callable(closure) and "closure" in kwargs:
                kwargs = {**kwargs, "closure": closure_then_gradients}
            elif callable(closure):
                args = (closure_then_gradients, *args[1:])
            result = wrapped(*args, **kwargs)
            self._steps += 1
            self._stepped(optimizer)
            return result

        return step


def _own_steps(optimizers: list[Any]) -> dict[int, int]:
    return {id(each): id(vars(each).get("step")) for each in optimizers}
