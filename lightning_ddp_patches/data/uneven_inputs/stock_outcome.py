"""Stock can finish with uneven shards: the ranks' epochs drift apart, and a count of steps ends them together."""

from __future__ import annotations

import math

from ...fit.fit import Fit, is_a

_DEFAULT_EPOCHS = 1000  # early releases set these under `max_time` too


def stock_finishes(fit: Fit, batches_an_epoch: float) -> bool:
    """For a rank with so many batches. Such a job keeps stock's result."""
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
    ends_by_count = max_steps != math.inf and steps_an_epoch * trainer.current_epoch + steps_left >= max_steps
    return (ends_by_count or (has_timer and max_epochs >= _DEFAULT_EPOCHS)) and not _needs_epochs_to_end_together(fit)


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
