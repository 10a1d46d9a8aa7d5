"""What a process holds. Linux only."""

import gc
import os
import time

import torch


def leftovers():
    gc.collect()
    return {
        "threads": len(os.listdir("/proc/self/task")),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "tensors": sum(type(each) in (torch.Tensor, torch.nn.Parameter) for each in gc.get_objects()),
    }


def growth_since(before):
    """A thread stays in /proc for a moment after `join`, and loaders and loggers end theirs a little after a fit."""
    deadline = time.monotonic() + 5
    while True:
        growth = {kind: count - before[kind] for kind, count in leftovers().items() if count > before[kind]}
        if not growth or time.monotonic() > deadline:
            return growth
        time.sleep(0.1)
