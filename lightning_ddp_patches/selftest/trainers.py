"""How a script asks each release of Lightning for the same Trainer."""

from __future__ import annotations

import os
from typing import Any

import torch
import torch.distributed as dist

from ..patching.versions import release_of


def release(package: Any) -> tuple[int, ...]:
    """Return the release of Lightning or torch, to compare with tuples such as (1, 5)."""
    version = release_of(package.__version__)
    return version.release if version else ()


def quiet(lightning: Any, checkpoints: bool = False) -> dict[str, Any]:
    if release(lightning) >= (1, 5):
        return dict(
            logger=False, enable_checkpointing=checkpoints, enable_progress_bar=False, enable_model_summary=False
        )
    return dict(logger=False, checkpoint_callback=checkpoints, progress_bar_refresh_rate=0, weights_summary=None)


def plain(lightning: Any, is_manual: bool, shards: bool) -> dict[str, Any]:
    """Return Trainer arguments for one epoch with no logger, checkpoint, progress bar or sanity check."""
    arguments = {"max_epochs": 1, "num_sanity_val_steps": 0, **quiet(lightning)}
    arguments["use_distributed_sampler" if release(lightning) >= (2, 0) else "replace_sampler_ddp"] = shards
    if release(lightning) < (1, 2):
        arguments["automatic_optimization"] = not is_manual
    return arguments


def strategy_class(lightning: Any) -> Any:
    if release(lightning) >= (1, 6):
        return lightning.strategies.DDPStrategy
    return lightning.plugins.DDPPlugin if release(lightning) >= (1, 2) else lightning.plugins.ddp_plugin.DDPPlugin


def announce_rank(lightning: Any, per_node: int) -> None:
    """Tell Lightning, as torchrun does, that this process is a rank of the group that it has joined."""
    rank, size = dist.get_rank(), dist.get_world_size()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank % per_node), WORLD_SIZE=str(size))
    os.environ.update(GROUP_RANK=str(rank // per_node), LOCAL_WORLD_SIZE=str(per_node), TORCHELASTIC_RUN_ID="selftest")
    os.environ.setdefault("MASTER_PORT", "0")
    if release(lightning) >= (1, 2):  # or early 1.2 would start ranks of its own
        os.environ["PL_IN_DDP_SUBPROCESS"] = "1"
    lightning.utilities.rank_zero_only.rank = rank


def on_ranks(lightning: Any, per_node: int, on_gpu: bool, ddp: dict[str, Any], strategy: Any = None) -> dict[str, Any]:
    """Return Trainer arguments for the ranks that `announce_rank` told of. `ddp` holds the wrapper's options."""
    found, nodes = release(lightning), dist.get_world_size() // per_node
    arguments: dict[str, Any] = {"num_nodes": nodes, "gpus" if on_gpu else "num_processes": per_node}
    launcher = "ddp" if on_gpu else "ddp_cpu"
    if found < (1, 0, 4):  # which always looks for unused parameters
        return dict(arguments, distributed_backend=launcher)
    if found == (1, 1, 0):  # which leaves an argument out for running ranks on the CPU
        lightning.accelerators.DDPCPUHPCAccelerator.model_to_device.__defaults__ = (None,)
    strategy, accelerator = strategy or strategy_class(lightning), "gpu" if on_gpu else "cpu"
    if found >= (1, 6):
        return dict(num_nodes=nodes, devices=per_node, accelerator=accelerator, strategy=strategy(**ddp))
    if found >= (1, 5):
        return dict(arguments, accelerator=accelerator, strategy=strategy(**ddp))
    if found >= (1, 2):
        devices = [torch.device(f"cuda:{index}" if on_gpu else "cpu") for index in range(per_node)]
        return dict(arguments, accelerator=launcher, plugins=[strategy(devices, nodes, **ddp)])
    return dict(arguments, accelerator=launcher, plugins=[strategy(**(ddp if found >= (1, 0, 6) else {}))])


def make_manual(lightning: Any, module: Any) -> None:
    if release(lightning) >= (1, 2):
        module.automatic_optimization = False


def manual_backward(lightning: Any, module: Any, loss: Any, optimizer: Any, **keywords: Any) -> None:
    module.manual_backward(*((loss,) if release(lightning) >= (1, 2) else (loss, optimizer)), **keywords)


def optimizers_of(lightning: Any, module: Any) -> list[Any]:
    if release(lightning)[:2] == (1, 1):  # whose own optimizer also accumulates and zeroes
        return [getattr(optimizer, "_optimizer", optimizer) for optimizer in module.trainer.optimizers]
    found = module.optimizers()
    return found if isinstance(found, list) else [found]
