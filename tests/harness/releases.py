"""One way to ask every release of Lightning for a Trainer."""

import os
import re

import pytorch_lightning as pl
import torch
import torch.distributed as dist

from .ranks import SIMULATED, device


def _release(version):
    return tuple(map(int, re.match(r"(\d+)\.(\d+)\.(\d+)", version).groups()))


LIGHTNING, TORCH = _release(pl.__version__), _release(torch.__version__)


def quiet(checkpoints=False):
    if LIGHTNING >= (1, 5):
        return dict(
            logger=False, enable_checkpointing=checkpoints, enable_progress_bar=False, enable_model_summary=False
        )
    return dict(logger=False, checkpoint_callback=checkpoints, progress_bar_refresh_rate=0, weights_summary=None)


def strategy_class(package=pl):
    if LIGHTNING >= (1, 6):
        return package.strategies.DDPStrategy
    return package.plugins.DDPPlugin if LIGHTNING >= (1, 2) else package.plugins.ddp_plugin.DDPPlugin


def strategy_of(trainer):
    if LIGHTNING >= (1, 6):
        return trainer.strategy
    return trainer.training_type_plugin if LIGHTNING >= (1, 2) else trainer.accelerator_backend


def running_ranks(ddp=None, strategy=None, package=pl):
    """Trainer arguments for a process that has already joined its group, as under torchrun."""
    rank, count = str(dist.get_rank()), dist.get_world_size()
    os.environ.update(RANK=rank, LOCAL_RANK=rank, GROUP_RANK="0", MASTER_PORT="0", TORCHELASTIC_RUN_ID="test")
    os.environ.update(WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count), PL_IN_DDP_SUBPROCESS="1")
    package.utilities.rank_zero_only.rank = dist.get_rank()
    if LIGHTNING < (1, 0, 4):  # which always looks for unused parameters
        return dict(distributed_backend="ddp_cpu", num_processes=count)
    if LIGHTNING == (1, 1, 0):  # which leaves an argument out for running ranks on the CPU
        package.accelerators.DDPCPUHPCAccelerator.model_to_device.__defaults__ = (None,)
    strategy, ddp = strategy or strategy_class(package), ddp or {}
    if device().type == SIMULATED:
        from .simulated.backend import trainer_arguments

        return trainer_arguments(package, strategy, ddp)
    if LIGHTNING >= (1, 6):
        return dict(accelerator="cpu", devices=count, strategy=strategy(**ddp))
    if LIGHTNING >= (1, 5):
        return dict(accelerator="cpu", num_processes=count, strategy=strategy(**ddp))
    if LIGHTNING >= (1, 2):
        return dict(
            accelerator="ddp_cpu", num_processes=count, plugins=[strategy([torch.device("cpu")] * count, **ddp)]
        )
    return dict(
        accelerator="ddp_cpu", num_processes=count, plugins=[strategy(**(ddp if LIGHTNING >= (1, 0, 6) else {}))]
    )


def rank_trainer(manual=False, ddp=None, strategy=None, package=pl, shards=False, **arguments):
    """With everything switched off that a test of gradients does not need."""
    arguments = {"max_epochs": 1, "num_sanity_val_steps": 0, **quiet(), **arguments}
    arguments["use_distributed_sampler" if LIGHTNING >= (2, 0) else "replace_sampler_ddp"] = shards
    if LIGHTNING < (1, 2):
        arguments.update(automatic_optimization=not manual)
    return package.Trainer(**arguments, **running_ranks(ddp, strategy, package))


def make_manual(module):
    if LIGHTNING >= (1, 2):
        module.automatic_optimization = False


def manual_backward(module, loss, optimizer, **keywords):
    module.manual_backward(*((loss,) if LIGHTNING >= (1, 2) else (loss, optimizer)), **keywords)


def optimizers_of(module):
    # In 1.1 Lightning's optimizer also accumulates and zeroes, which a portable step cannot expect.
    found = module.optimizers(use_pl_optimizer=False) if LIGHTNING[:2] == (1, 1) else module.optimizers()
    return found if isinstance(found, list) else [found]
