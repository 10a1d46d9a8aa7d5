"""On the CPU, `ddp_spawn` hands every rank the same parameter memory, so each update lands once a rank.

The first rank of a node keeps that memory, which is how the trained weights reach the parent
process. The others take a copy.
"""

from __future__ import annotations

import copy

import torch

from ..fit.listener import override
from ..fit.patch import Patch
from ..patching.versions import Releases
from .parameters import is_in_shared_memory


class SpawnMemory(Patch):
    name = "spawn_memory"
    repairs = "CPU ranks that share their weights' memory"
    releases = Releases("1.0", "2.0.8")

    @override
    def on_fit_start(self) -> None:
        fit = self.fit
        if fit.wrapper.device_type != "cpu":
            return
        if fit.trainer.local_rank != 0:
            states = [state for optimizer in fit.optimizers() for state in getattr(optimizer, "state", {}).values()]
            held = [value for state in states if isinstance(state, dict) for value in state.values()]
            tensors = [*fit.module.parameters(), *fit.module.buffers(), *filter(torch.is_tensor, held)]
            shared = [tensor for tensor in tensors if is_in_shared_memory(tensor)]
            # One deep copy, so that tensors that are views of one storage still are.
            for tensor, own in zip(shared, copy.deepcopy([tensor.data for tensor in shared])):
                tensor.data = own
            if shared:
                self.note_change(
                    f"rank {fit.ranks.rank} shared the memory of {len(shared)} tensors with rank 0. Stock would have "
                    "applied each update once for each rank. It got its own copy"
                )
        # The first rank must not write before the others have read.
        fit.ranks.barrier()
