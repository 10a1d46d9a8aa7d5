"""What a rank holds. Linux only.

A rank's exit closes its peers' sockets to it, so all ranks call these functions, and wait until all have counted.
"""

import gc
import os
import time

import torch
import torch.distributed as dist


def _count():
    gc.collect()
    return {
        "threads": len(os.listdir("/proc/self/task")),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "tensors": sum(type(each) in (torch.Tensor, torch.nn.Parameter) for each in gc.get_objects()),
    }


def leftovers():
    held = _count()
    dist.barrier()
    return held


def growth_since(before):
    """A thread stays in /proc for a moment after `join`, and loaders and loggers end theirs a little after a fit."""
    deadline = time.monotonic() + 5
    while True:
        growth = {kind: count - before[kind] for kind, count in _count().items() if count > before[kind]}
        if not growth or time.monotonic() > deadline:
            dist.barrier()
            return growth
        time.sleep(0.1)
