"""Ways in which a job copes with uneven shards by itself."""

from __future__ import annotations

import math

from ...fit.fit import Fit, is_a, is_lightnings

_EPOCH_END_HOOKS = ("training_epoch_end", "on_train_epoch_end", "on_epoch_end")
_DEFAULT_EPOCHS = 1000  # early releases set these under `max_time` too


def may_answer_at_epoch_end(fit: Fit) -> bool:
    """Whether it has a hook there, in which a rank without data could join the others' collective."""
    hooks = [getattr(each, name, None) for each in (fit.module, *fit.trainer.callbacks) for name in _EPOCH_END_HOOKS]
    return not all(is_lightnings(hook, fit.package) for hook in hooks)


def ends_by_count(fit: Fit, batches_an_epoch: float) -> bool:
    """The ranks' epochs may drift apart if a count of steps ends them together. For a rank with so many batches.

    No peer can show this in time, since its backward is the same whether or not this rank will run out for good.
    """
    trainer = fit.trainer
    if fit.internals.loop.stream_end_is_a_step and trainer.num_training_batches == math.inf:
        return False
    max_steps, max_epochs = (
        math.inf if each in (None, -1) else each for each in (trainer.max_steps, trainer.max_epochs)
    )
    steps_an_epoch = -(-batches_an_epoch // trainer.accumulate_grad_batches)
    has_timer = any(
        is_a(each, "Timer", fit.package) and each.time_remaining() is not None for each in trainer.callbacks
    )
    steps_left = steps_an_epoch * (max_epochs - trainer.current_epoch) if batches_an_epoch else 0
    reaches_max_steps = max_steps != math.inf and steps_an_epoch * trainer.current_epoch + steps_left >= max_steps
    return (reaches_max_steps or (has_timer and max_epochs >= _DEFAULT_EPOCHS)) and not _needs_epochs_to_end_together(
        fit
    )


def _needs_epochs_to_end_together(fit: Fit) -> bool:
    trainer = fit.trainer
    validates = trainer.enable_validation and trainer.check_val_every_n_epoch is not None
    saves = any(
        getattr(each, "_every_n_epochs", getattr(each, "_every_n_val_epochs", 1)) and each.save_top_k != 0
        for each in trainer.callbacks
        if is_a(each, "ModelCheckpoint", fit.package)
    )
    schedules = fit.is_automatic and any(each["interval"] == "epoch" for each in fit.schedulers())
    return bool(validates or saves or schedules)
