"""On the CPU, `ddp_spawn` hands every rank the same parameter memory, so each update lands once a rank.

The first rank of a node keeps that memory, which is how the trained weights reach the parent
process. The others take a copy.
"""

from __future__ import annotations

import copy

import torch

from ..fit.fit import Fit
from ..patching.versions import Releases
from .patch import Patch


def _join(fit: Fit) -> None:
    if fit.why_foreign() or fit.wrapper.device_type != "cpu":
        return
    if fit.trainer.local_rank != 0:
        states = [state for optimizer in fit.optimizers() for state in getattr(optimizer, "state", {}).values()]
        held = [value for state in states if isinstance(state, dict) for value in state.values()]
        tensors = [*fit.module.parameters(), *fit.module.buffers(), *filter(torch.is_tensor, held)]
        shared = [tensor for tensor in tensors if is_in_shared_memory(tensor)]
        # One deep copy, so that tensors that are views of one storage still are.
        for tensor, own in zip(shared, copy.deepcopy([tensor.data for tensor in shared])):
            tensor.data = own
    # The first rank must not write before the others have read.
    torch.distributed.barrier(group=fit.wrapper.process_group)


def is_in_shared_memory(tensor: torch.Tensor) -> bool:
    return bool(tensor.device.type == "cpu" and tensor.layout == torch.strided and tensor.is_shared())


PATCH = Patch("spawn_memory", Releases("1.0", "2.0.8"), join=_join)
