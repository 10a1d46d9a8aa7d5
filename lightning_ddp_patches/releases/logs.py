"""Where each release keeps what `self.log` is given, reduces it, and acts on it."""

from __future__ import annotations

from typing import NamedTuple

from ..patching.targets import Method, Target


class LogInternals(NamedTuple):
    # Takes one logged value. Before 1.4 every value is kept, and from then on a running total for each key.
    record: Target
    keeps_every_value: bool
    batches_done: tuple[Method, ...]  # each is called before an epoch's values are reduced
    hooks_done: Method | None  # reads them for the last time, after the hooks at the epoch's end
    read: Target | None  # gives the values so far: (self, on_step)
    update_rates: Method  # steps the schedulers of one interval
    checkpoint_decision: Target
    connector: str = "logger_connector"
    schedulers: str = "lr_schedulers"
    decides_in_hooks: bool = False  # callbacks are called only through `Internals.hooks`
    forces_sync: bool = False  # of epoch values, whatever `sync_dist` says
    stopping_decision: Target = Target("callbacks.early_stopping", "EarlyStopping._run_early_stopping_check", 2)


_CONNECTOR = "trainer.connectors.logger_connector"
_RESULT = f"{_CONNECTOR}.result"
_CHECKPOINT = "callbacks.model_checkpoint"


def _of_connector(holder: str, class_name: str, *names: str) -> tuple[Method, ...]:
    return tuple(Method(holder, Target(_CONNECTOR, f"{class_name}.{name}", 1)) for name in names)


def _rates_in(module: str, class_name: str) -> Method:
    return Method("fit_loop.epoch_loop", Target(module, f"{class_name}._update_learning_rates", 2))


_V1_0 = LogInternals(
    record=Target("core.step_result", "Result.log", 3),
    keeps_every_value=True,
    batches_done=(
        Method("evaluation_loop", Target("trainer.evaluation_loop", "EvaluationLoop.evaluation_epoch_end", 1)),
        *_of_connector("logger_connector", "LoggerConnector", "log_train_epoch_end_metrics", "on_train_epoch_end"),
    ),
    hooks_done=None,
    read=None,
    update_rates=Method(
        "optimizer_connector",
        Target("trainer.connectors.optimizer_connector", "OptimizerConnector.update_learning_rates", 2),
    ),
    checkpoint_decision=Target(_CHECKPOINT, "ModelCheckpoint.save_checkpoint", 2),
)
_V1_4 = _V1_0._replace(
    record=Target(_RESULT, "ResultMetric.forward", 3),
    keeps_every_value=False,
    batches_done=_of_connector("logger_connector", "LoggerConnector", "epoch_end_reached"),
    hooks_done=_of_connector("logger_connector", "LoggerConnector", "on_epoch_end")[0],
    read=Target(_RESULT, "ResultCollection.metrics", 2),
    forces_sync=True,
)
_V1_5 = _V1_4._replace(
    update_rates=_rates_in("loops.epoch.training_epoch_loop", "TrainingEpochLoop"), decides_in_hooks=True
)
_V1_6 = _V1_5._replace(
    record=Target(_RESULT, "_ResultMetric.forward", 3),
    batches_done=_of_connector("_logger_connector", "LoggerConnector", "epoch_end_reached"),
    hooks_done=_of_connector("_logger_connector", "LoggerConnector", "on_epoch_end")[0],
    read=Target(_RESULT, "_ResultCollection.metrics", 2),
    checkpoint_decision=Target(_CHECKPOINT, "ModelCheckpoint._monitor_candidates", 2),
    connector="_logger_connector",
    schedulers="lr_scheduler_configs",
)
_V1_7 = _V1_6._replace(forces_sync=False)
_V2_0 = _V1_7._replace(
    batches_done=_of_connector("_logger_connector", "_LoggerConnector", "epoch_end_reached"),
    hooks_done=_of_connector("_logger_connector", "_LoggerConnector", "on_epoch_end")[0],
    update_rates=_rates_in("loops.training_epoch_loop", "_TrainingEpochLoop"),
)

LOG_INTERNALS = {"1.0": _V1_0, "1.4": _V1_4, "1.5": _V1_5, "1.6": _V1_6, "1.7": _V1_7, "2.0": _V2_0}
