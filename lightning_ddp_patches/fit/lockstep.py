"""Finds out whether the ranks go through their epochs together. If not, a training epoch has no meeting points.

Ranks whose loaders differ in length, or have none, may drift apart on purpose. Stock lets them, as long as their
backwards pair up. We take them to if a count of steps ends the fit and nothing at an epoch's end brings them together,
or if their first step shows that they have a way of their own.
"""

from __future__ import annotations

import math
from typing import Any

from ..patching.wrapping import Wraps
from ..releases.pytorch import collectives_issued, is_joining
from .fit import Fit, is_a
from .listener import FitListener, override
from .notice import Notice

NO_LENGTH = -1
_DEFAULT_EPOCHS = 1000  # early releases set these under `max_time` too


class Lockstep(FitListener):
    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._may_be_uneven = self._has_no_length = False
        self._collectives_before_hooks = 0
        self._has_synchronised = False
        self._until_first_step = Wraps()

    @override
    def on_fit_start(self) -> None:
        self._fit.cleanup.callback(self._until_first_step.undo)
        self._fit.wrap(self._fit.internals.training_step, self._first_training_step, self._until_first_step)

    @override
    def on_batches_due(self) -> None:
        # Under torch's Join a rank mimics backwards with collectives of its own, which ours would get in the way of.
        self._fit.is_joining |= is_joining(self._fit.wrapper)

    @override
    def on_epoch_notice_due(self, notice: Notice) -> None:
        count = self._fit.trainer.num_training_batches
        notice.batch_count = NO_LENGTH if count == math.inf else int(count)
        notice.accumulation = hash(self._fit.trainer.accumulate_grad_batches)  # it may be a float, or infinite

    @override
    def on_epoch_notice(self, highest: Notice, lowest: Notice) -> None:
        fit = self._fit
        self._has_no_length = lowest.batch_count == NO_LENGTH
        lengths_differ = highest.batch_count != lowest.batch_count
        self._may_be_uneven = lengths_differ or self._has_no_length or bool(highest.has_stream)
        if highest.accumulation != lowest.accumulation:
            self._let_drift()
        if not (self._may_be_uneven and fit.in_lockstep):
            return
        if ends_by_count(fit, math.inf if self._has_no_length else lowest.batch_count):
            fit.in_lockstep = False
            fit.evaluates_in_lockstep = fit.trainer.check_val_every_n_epoch is None  # and so by a count too
        elif lengths_differ and not (fit.repairs_gradients and "uneven_inputs" in fit.patches):
            self._let_drift()

    @override
    def on_batch_start(self, index: int) -> None:
        self._collectives_before_hooks = collectives_issued()
        self._fit.stop_telling(self.on_batch_start)

    def _first_training_step(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """With a collective in `on_train_batch_start`, a rank can tell the others that it has run out."""
        self._until_first_step.undo()
        if self._may_be_uneven and collectives_issued() != self._collectives_before_hooks:
            self._let_drift()
        return wrapped(*args, **kwargs)

    @override
    def on_backward_start(self, is_local: bool) -> None:
        fit = self._fit
        if not is_local:
            self._has_synchronised = True
            fit.stop_telling(self.on_backward_start, self.on_optimizer_stepped, self.on_batch_end)
        elif self._has_no_length and not fit.is_automatic and fit.trainer.max_steps not in (None, -1):
            self._let_drift()  # each rank may be accumulating a stream to a budget of its own

    @override
    def on_optimizer_stepped(self, optimizer: Any) -> None:
        if self._may_be_uneven and not self._has_synchronised and self._fit.is_backward_local:
            self._let_drift()  # as in local SGD

    @override
    def on_batch_end(self) -> None:
        fit = self._fit
        if (
            fit.is_automatic
            and fit.batch_index is not None
            and fit.batch_index + 1 >= fit.trainer.accumulate_grad_batches
        ):
            if self._may_be_uneven and not self._has_synchronised and fit.is_backward_local:
                self._let_drift()
            fit.stop_telling(self.on_batch_end)

    @override
    def on_notice(self, highest: Notice, lowest: Notice) -> None:
        if highest.batch_index != lowest.batch_index and self._fit.in_lockstep:
            self._let_drift()

    def _let_drift(self) -> None:
        self._fit.in_lockstep = self._fit.evaluates_in_lockstep = False


def ends_by_count(fit: Fit, batches_an_epoch: float) -> bool:
    """Return True if steps or time end the fit on all ranks together, and nothing needs their epochs to end so."""
    trainer = fit.trainer
    if fit.internals.loop.stream_end_is_a_step and batches_an_epoch == math.inf:
        return False
    max_steps = math.inf if trainer.max_steps in (None, -1) else trainer.max_steps
    max_epochs = math.inf if trainer.max_epochs in (None, -1) else trainer.max_epochs
    most_steps = 0.0
    if batches_an_epoch:
        is_known = batches_an_epoch != math.inf
        most_steps = max_epochs * (
            math.ceil(batches_an_epoch / trainer.accumulate_grad_batches) if is_known else math.inf
        )
    timers = [callback for callback in trainer.callbacks if is_a(callback, "Timer", fit.package)]
    ends_by_time = max_epochs >= _DEFAULT_EPOCHS and any(timer.time_remaining() is not None for timer in timers)
    return (most_steps >= max_steps != math.inf or ends_by_time) and not _needs_epochs_to_end_together(fit)


def _needs_epochs_to_end_together(fit: Fit) -> bool:
    trainer = fit.trainer
    validates = trainer.enable_validation and trainer.check_val_every_n_epoch is not None
    saves = any(
        getattr(callback, "_every_n_epochs", getattr(callback, "_every_n_val_epochs", 1)) and callback.save_top_k != 0
        for callback in trainer.callbacks
        if is_a(callback, "ModelCheckpoint", fit.package)
    )
    schedules = fit.is_automatic and any(scheduler["interval"] == "epoch" for scheduler in fit.schedulers())
    return bool(validates or saves or schedules)
