"""One way to ask every release of Lightning for a Trainer: that of the self-test, for `pytorch_lightning`."""

import os
from functools import partial

import pytorch_lightning as pl
import torch
import torch.distributed as dist

from lightning_ddp_patches.selftest import trainers

from .ranks import SIMULATED, device

LIGHTNING, TORCH = trainers.release(pl), trainers.release(torch)

quiet = partial(trainers.quiet, pl)
make_manual = partial(trainers.make_manual, pl)
manual_backward = partial(trainers.manual_backward, pl)
optimizers_of = partial(trainers.optimizers_of, pl)


def strategy_class(package=pl):
    return trainers.strategy_class(package)


def running_ranks(ddp=None, strategy=None, package=pl):
    """Trainer arguments for a process that has already joined its group, as under torchrun."""
    os.environ["MASTER_PORT"] = "0"
    trainers.announce_rank(package, dist.get_world_size())
    if device().type == SIMULATED:
        from .simulated.backend import trainer_arguments

        return trainer_arguments(package, strategy or strategy_class(package), ddp or {})
    return trainers.on_ranks(package, dist.get_world_size(), False, ddp or {}, strategy)


def rank_trainer(manual=False, ddp=None, strategy=None, package=pl, shards=False, **arguments):
    """With everything switched off that a test of gradients does not need."""
    arguments = {**trainers.plain(package, manual, shards), **arguments}
    return package.Trainer(**arguments, **running_ranks(ddp, strategy, package))
