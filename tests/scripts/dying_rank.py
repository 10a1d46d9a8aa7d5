"""usage: dying_rank.py forward|backward. Rank 1 raises there, and both ranks leave as a script does."""

import os
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from lightning_ddp_patches import patch_ddp


def fail(*_):
    raise ValueError("rank 1 fails")


def train(rank):
    dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    wrapper = patch_ddp(DistributedDataParallel(torch.nn.Linear(2, 2)))
    for step in range(4):
        loss = wrapper(torch.ones(2)).sum()
        if (step, rank) == (2, 1):
            fail() if sys.argv[1] == "forward" else loss.register_hook(fail)
        loss.backward()


if __name__ == "__main__":
    torch.multiprocessing.spawn(train, nprocs=2)
