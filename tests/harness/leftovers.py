"""What a process holds. Linux only."""

import gc
import os

import torch


def leftovers():
    gc.collect()
    return {
        "threads": len(os.listdir("/proc/self/task")),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "tensors": sum(type(each) in (torch.Tensor, torch.nn.Parameter) for each in gc.get_objects()),
    }
