"""Where we meet each release's loops: around an epoch, a batch and a hook."""

from __future__ import annotations

import enum
from typing import NamedTuple

from ..patching.targets import Method, Target


class Feed(enum.Enum):
    """How `LoopInternals.feed` hands the epoch its batches."""

    RETURNED = enum.auto()  # it returns an iterator of (index, (batch, is_last))
    STORED = enum.auto()  # it leaves such an iterator in `_dataloader_iter`
    FETCHER = enum.auto()  # its argument is an iterator of batches, whose `done` marks the last


class LoopInternals(NamedTuple):
    evaluations: tuple[Target, ...]  # a whole `validate`, `test` or `predict`, in each rank
    module_hooks: Target  # calls the module: (trainer, hook name, *arguments)
    batch_done: Method  # the last thing that a batch runs, after its hooks
    validation: Method  # one whole validation in a fit, with its hooks
    epoch_done: Method  # the last thing that an epoch runs
    feed: Method
    feed_kind: Feed
    # Attribute paths from the trainer.
    epoch: str = "current_epoch"  # what `set_epoch` gets
    batch_count: str = "num_training_batches"  # where it can be set
    batches_begun: str | None = None  # in this epoch, which a resumed one does not start at
    train_start: Method | None = None  # calls `on_train_start`, where the loop then looks at `should_stop`
    loader_setup: Target | None = None  # counts the training loader's batches, for `estimated_stepping_batches`
    fetches_indices: bool = False  # its fetcher yields (batch, batch index, loader index)
    stream_end_is_a_step: bool = False  # `global_step` moves on once more when a loader without a length ends
    saves_after_failure: Method | None = None  # the last checkpoint, which an exception does not skip


_TRAINER = "trainer.trainer"
_EPOCH_LOOP = "loops.epoch.training_epoch_loop"
_LOGGER_CONNECTOR = "trainer.connectors.logger_connector"
_VALIDATION_LOOP = "fit_loop.epoch_loop.val_loop"
_V1_0 = LoopInternals(
    evaluations=(Target(_TRAINER, "Trainer.run_test", 1),),
    module_hooks=Target(_TRAINER, "Trainer.call_hook", 2),
    batch_done=Method("train_loop", Target("trainer.training_loop", "TrainLoop.on_train_batch_end", 1)),
    validation=Method("", Target(_TRAINER, "Trainer.run_evaluation", 1)),
    epoch_done=Method("train_loop", Target("trainer.training_loop", "TrainLoop.run_training_epoch", 1)),
    feed=Method(
        "data_connector", Target("trainer.connectors.data_connector", "DataConnector.get_profiled_train_dataloader", 2)
    ),
    feed_kind=Feed.RETURNED,
    stream_end_is_a_step=True,
)
_V1_1 = _V1_0._replace(
    saves_after_failure=Method("train_loop", Target("trainer.training_loop", "TrainLoop.check_checkpoint_callback", 1))
)
_V1_2 = _V1_1._replace(
    evaluations=(*_V1_0.evaluations, Target(_TRAINER, "Trainer.run_predict", 1)),
    stream_end_is_a_step=False,
)
_V1_3 = _V1_2._replace(
    evaluations=(Target(_TRAINER, "Trainer.run_evaluate", 1), Target(_TRAINER, "Trainer.run_predict", 1)),
    saves_after_failure=None,
)
_V1_4 = _V1_3._replace(
    evaluations=(Target(_TRAINER, "Trainer._run_evaluate", 1), Target(_TRAINER, "Trainer._run_predict", 1)),
    train_start=Method("fit_loop", Target("loops.fit_loop", "FitLoop.on_run_start", 1)),
    batch_done=Method("logger_connector", Target(_LOGGER_CONNECTOR, "LoggerConnector.on_batch_end", 1)),
    validation=Method(_VALIDATION_LOOP, Target("loops.dataloader.evaluation_loop", "EvaluationLoop.run", 1)),
    epoch_done=Method("fit_loop", Target("loops.fit_loop", "FitLoop.on_advance_end", 1)),
)
_V1_5 = _V1_4._replace(
    feed=Method("fit_loop.epoch_loop", Target(_EPOCH_LOOP, "TrainingEpochLoop.on_run_start", 2)),
    feed_kind=Feed.STORED,
    batches_begun="fit_loop.epoch_loop.batch_progress.current.ready",
)
_V1_6 = _V1_5._replace(
    module_hooks=Target(_TRAINER, "Trainer._call_lightning_module_hook", 2),
    feed_kind=Feed.FETCHER,
    epoch="fit_loop.epoch_progress.current.processed",
    batch_done=Method("_logger_connector", Target(_LOGGER_CONNECTOR, "LoggerConnector.on_batch_end", 1)),
    loader_setup=Target(_TRAINER, "Trainer.reset_train_dataloader", 1),
)
_V2_0 = _V1_6._replace(
    evaluations=(),  # `Internals.stage` runs them
    module_hooks=Target("trainer.call", "_call_lightning_module_hook", 2),
    epoch_done=Method("fit_loop", Target("loops.fit_loop", "_FitLoop.on_advance_end", 1)),
    feed=Method("fit_loop.epoch_loop", Target("loops.training_epoch_loop", "_TrainingEpochLoop.on_run_start", 2)),
    batch_count="fit_loop.max_batches",
    train_start=Method("fit_loop", Target("loops.fit_loop", "_FitLoop.on_run_start", 1)),
    batch_done=Method("_logger_connector", Target(_LOGGER_CONNECTOR, "_LoggerConnector.on_batch_end", 1)),
    validation=Method(_VALIDATION_LOOP, Target("loops.evaluation_loop", "_EvaluationLoop.run", 1)),
    loader_setup=Target("loops.fit_loop", "_FitLoop.setup_data", 1),
)

LOOP_INTERNALS = {
    "1.0": _V1_0,
    "1.1": _V1_1,
    "1.2": _V1_2,
    "1.3": _V1_3,
    "1.4": _V1_4,
    "1.5": _V1_5,
    "1.6": _V1_6,
    "2.0": _V2_0,
    "2.1": _V2_0._replace(fetches_indices=True),
}
