"""Where we meet each release of Lightning. A new release is a row here."""

from __future__ import annotations

import sys
from typing import Any, Callable, NamedTuple

import torch.distributed as dist
from packaging.version import Version

from ..patching.targets import Method, Target
from ..patching.versions import Releases, row_for
from .loaders import LOADER_INTERNALS, LoaderInternals
from .logs import LOG_INTERNALS, LogInternals
from .loops import LOOP_INTERNALS, LoopInternals

SUPPORTED_LIGHTNING = Releases("1.0")
TESTED_LIGHTNING = Releases("1.0", "2.7")
SUPPORTED_TORCH = Releases("1.7")
TESTED_TORCH = Releases("1.7", "2.17")


class Internals(NamedTuple):
    runs: tuple[Target, ...]  # a whole training loop, in each rank. `self` is the trainer, or has it
    hooks: Target  # calls the callbacks: (trainer, hook name, *arguments)
    training_step: Method
    backward: Method  # Lightning's own backward, with the hooks before and after it
    inner_backward: Method  # the part of that between those hooks
    step_output: Target  # turns what `training_step` returned into a loss
    step_result: Target  # hands the step's outputs to the loop
    # Takes placeholder losses out of those: (step_result's object, its result, what step_output made of each).
    forget_placeholders: Callable[[Any, Any, list[Any]], None]
    strategy: str
    precision: str
    automatic: str  # the object that has `automatic_optimization`
    whole_run: Target = Target("trainer.trainer", "Trainer.fit", 1)  # from before the process group exists
    all_gather: Target | None = None  # of the strategy, which `self.all_gather` calls with each tensor
    averages_manual_backward: bool = False  # where DDP's guess is right
    has_prediction_writer: bool = False
    rejects_none: bool = False  # raises if `training_step` returns None on several ranks
    stage: Target | None = None  # a run that also evaluates and predicts, and has a barrier that the loop may lack
    meets_at_setup: bool = False  # it has a barrier right after the hook `setup`, which is before any loader is made
    # These have tables of their own.
    loop: LoopInternals = LOOP_INTERNALS["1.0"]
    data: LoaderInternals = LOADER_INTERNALS["1.0"]
    log: LogInternals = LOG_INTERNALS["1.0"]


def _forget_in_batch_outputs(_: Any, result: Any, placeholders: list[Any]) -> None:
    # These releases skip the optimizer's step or `zero_grad` after a None, so the loop must see a loss.
    for outputs in result.get("training_step_output_for_epoch_end", ()):
        outputs[:] = [output for output in outputs if not any(output is placeholder[0] for placeholder in placeholders)]


def _precision_backward(holder: str) -> Method:
    return Method(f"{holder}.precision_plugin", Target("plugins.precision", "PrecisionPlugin.backward", 2))


_TRAINER = "trainer.trainer"
_ACCELERATOR_BACKWARD = Target("accelerators.accelerator", "Accelerator.backward", 2)
_V1_0 = Internals(
    runs=(Target(_TRAINER, "Trainer.train", 1),),
    hooks=Target(_TRAINER, "Trainer.call_hook", 2),
    training_step=Method(
        "accelerator_backend", Target("accelerators.ddp_accelerator", "DDPAccelerator.training_step", 1)
    ),
    backward=Method("accelerator_backend", _ACCELERATOR_BACKWARD),
    inner_backward=Method("accelerator_backend", _ACCELERATOR_BACKWARD),
    step_output=Target("trainer.training_loop", "TrainLoop._process_training_step_output", 2),
    step_result=Target("trainer.training_loop", "TrainLoop.run_training_batch", 1),
    forget_placeholders=_forget_in_batch_outputs,
    strategy="accelerator_backend",
    precision="precision_connector.backend",
    automatic="train_loop",
)
_V1_0_6 = _V1_0._replace(
    step_result=Target("trainer.training_loop", "TrainLoop.training_step_and_backward", 1),
    forget_placeholders=lambda loop, _, __: setattr(loop, "_curr_step_result", None),
)
_V1_2 = _V1_0_6._replace(
    runs=(Target(_TRAINER, "Trainer.run_train", 1),),
    training_step=Method("accelerator", Target("accelerators.accelerator", "Accelerator.training_step", 1)),
    backward=Method("accelerator", _ACCELERATOR_BACKWARD),
    inner_backward=_precision_backward("accelerator"),
    strategy="training_type_plugin",
    precision="precision_plugin",
    automatic="lightning_module",
    averages_manual_backward=True,
)
_V1_3 = _V1_2._replace(
    whole_run=Target(_TRAINER, "Trainer._run", 1),
    has_prediction_writer=True,
    all_gather=Target("plugins.training_type.parallel", "ParallelPlugin.all_gather", 2),
)
_V1_4 = _V1_3._replace(
    runs=(Target(_TRAINER, "Trainer._run_train", 1),),
    step_output=Target("loops.batch.training_batch_loop", "TrainingBatchLoop._process_training_step_output", 2),
    step_result=Target("loops.batch.training_batch_loop", "TrainingBatchLoop._run_optimization", 1),
    forget_placeholders=lambda _, result, __: result.clear(),
)
_V1_5 = _V1_4._replace(
    step_output=Target("loops.optimization.optimizer_loop", "ClosureResult.from_training_step_output", 1),
    step_result=Target("loops.optimization.optimizer_loop", "Closure.consume_result", 1),
    forget_placeholders=lambda _, result, __: setattr(result, "loss", None),
)
_V1_6 = _V1_5._replace(
    hooks=Target(_TRAINER, "Trainer._call_callback_hooks", 2),
    training_step=Method("strategy", Target("strategies", "Strategy.training_step", 1)),
    backward=Method("strategy", Target("strategies", "Strategy.backward", 2)),
    inner_backward=_precision_backward("strategy"),
    strategy="strategy",
    meets_at_setup=True,
    all_gather=Target("strategies.parallel", "ParallelStrategy.all_gather", 2),
)
_V1_8 = _V1_6._replace(runs=(*_V1_6.runs, Target("loops.fit_loop", "FitLoop.run", 1)))
_V2_0 = _V1_8._replace(
    runs=(Target("loops.fit_loop", "_FitLoop.run", 1),),
    stage=Target(_TRAINER, "Trainer._run_stage", 1),
    hooks=Target("trainer.call", "_call_callback_hooks", 2),
    step_output=Target("loops.optimization.automatic", "ClosureResult.from_training_step_output", 1),
    step_result=Target("loops.optimization.automatic", "Closure.consume_result", 1),
)
_V2_2 = _V2_0._replace(
    inner_backward=Method("strategy.precision_plugin", Target("plugins.precision", "Precision.backward", 2)),
    rejects_none=True,
)

_BY_FIRST_RELEASE = {
    "1.0": _V1_0,
    "1.0.6": _V1_0_6,
    "1.2": _V1_2,
    "1.3": _V1_3,
    "1.4": _V1_4,
    "1.5": _V1_5,
    "1.6": _V1_6,
    "1.8": _V1_8,
    "2.0": _V2_0,
    "2.2": _V2_2,
}


def internals_of(release: Version) -> Internals:
    return row_for(release, _BY_FIRST_RELEASE)._replace(
        loop=row_for(release, LOOP_INTERNALS),
        data=row_for(release, LOADER_INTERNALS),
        log=row_for(release, LOG_INTERNALS),
    )


def fit_targets(internals: Internals) -> list[Target]:
    """Return the functions that anything which attaches to a fit needs."""
    loop = internals.loop
    of_step = (internals.training_step, internals.backward, internals.inner_backward)
    of_loop = (loop.feed, loop.batch_done, loop.validation, loop.epoch_done, *filter(None, [loop.train_start]))
    methods = (*of_step, *of_loop, *internals.log.batches_done)
    return [*internals.runs, internals.hooks, *(method.base for method in methods)]


def module_of(trainer: Any) -> Any:
    return trainer.lightning_module if hasattr(type(trainer), "lightning_module") else trainer.get_model()


def world_size_of(trainer: Any) -> int:
    """Return the number of ranks. Under torchrun, Lightning 1.2 forgets it after the first run."""
    return int(trainer.world_size or (dist.get_world_size() if dist.is_initialized() else 1))


def known_forwards(package: str) -> list[Any]:
    """Return the `forward` that Lightning 1.0 and 1.1 give the wrapper, which we understand."""
    legacy = getattr(sys.modules.get(f"{package}.overrides.data_parallel"), "LightningDistributedDataParallel", None)
    return [legacy.forward] if legacy else []
