"""Which ranks there are: those of torchrun or srun, or else two that we start."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

MEETING_TIME = timedelta(minutes=5)  # nodes can be slow to start, and to import Lightning


class Layout(NamedTuple):
    size: int = 2
    per_node: int = 2
    on_gpu: bool = False
    backend: str = "gloo"


class Cluster(NamedTuple):
    layout: Layout = Layout()
    rank: int | None = None  # the one that a launcher gave this process. Without a launcher it starts them all
    only_gpu: int | None = None  # on nodes of unequal size, each rank poses as a node that has this one GPU
    start_method: str = "fork"


def count_gpus() -> int:
    """Count them in another process, because one that has started CUDA cannot fork."""
    if not torch.backends.cuda.is_built():
        return 0
    code = "import torch; print(torch.cuda.device_count() if torch.cuda.is_available() else 0)"
    return int(subprocess.check_output([sys.executable, "-W", "ignore", "-c", code]).split()[-1])


def find_cluster(gpus: int) -> tuple[Cluster, Any]:
    """Return the cluster, and under a launcher the store in which its processes have met."""
    os.environ.update(slurm_as_torchrun(dict(os.environ)))
    if "RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) < 2:
        return Cluster(_layout(2, 2, gpus >= 2)), None
    store, rank, size = next(dist.rendezvous("env://", timeout=MEETING_TIME))
    store = dist.PrefixStore(f"selftest-{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    store.set(f"place/{rank}", json.dumps([local_rank, local_rank < gpus]))
    local_ranks, have_gpus = zip(*(json.loads(store.get(f"place/{other}")) for other in range(size)))
    per_node = max(local_ranks) + 1
    if list(local_ranks) == list(range(per_node)) * (size // per_node):
        return Cluster(_layout(size, per_node, all(have_gpus)), rank), store
    return Cluster(_layout(size, 1, all(have_gpus)), rank, only_gpu=local_rank), store


def _layout(size: int, per_node: int, on_gpu: bool) -> Layout:
    usual = "nccl" if on_gpu and dist.is_nccl_available() else "gloo"
    return Layout(size, per_node, on_gpu, os.environ.get("PL_TORCH_DISTRIBUTED_BACKEND", usual))


def slurm_as_torchrun(variables: dict[str, str]) -> dict[str, str]:
    """Return the variables that torchrun would set for this task of srun, or none for any other process."""
    # A batch script has the job's number of tasks too, but runs only once.
    of_job = "1" if variables.get("ENVIRONMENT") == "BATCH" else variables.get("SLURM_NTASKS", "1")
    size = variables.get("SLURM_STEP_NUM_TASKS", of_job)
    if "SLURM_PROCID" not in variables or "TORCHELASTIC_RUN_ID" in variables or size == "1":
        return {}
    nodes = variables.get("SLURM_STEP_NODELIST") or variables.get("SLURM_NODELIST", "127.0.0.1")
    first_node = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]  # gpu03, of gpu[03-05,09],big1
    sees_only_its_gpu = "SLURM_GPUS_PER_TASK" in variables
    return {
        "RANK": variables["SLURM_PROCID"],
        "WORLD_SIZE": size,
        "LOCAL_RANK": "0" if sees_only_its_gpu else variables.get("SLURM_LOCALID", "0"),
        "MASTER_ADDR": variables.get("MASTER_ADDR", first_node),
        # The port that Lightning takes.
        "MASTER_PORT": variables.get("MASTER_PORT", str(15000 + int(variables.get("SLURM_JOB_ID", "0")[-4:]))),
    }
