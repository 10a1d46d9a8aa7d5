"""Runs one job on new ranks, and has another process check what they noted."""

from __future__ import annotations

import importlib
import json
import os
import sys
import time
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .cluster import MEETING_TIME, Cluster, Layout
from .job import Job, Notes, WrongResult
from .processes import call_apart

RIGHT, WRONG, FAILED = "right", "wrong", "failed"
_PARTING_SECONDS = 2


class Result(NamedTuple):
    result: str
    detail: str  # one line
    log: str  # the traceback of each rank that failed
    warnings: list[str]  # this package's


def run_job(job: type[Job], package: str, cluster: Cluster, timeout: float, store: Any = None) -> Result:
    """Run and judge one job. Under a launcher every process calls this, with the store in which they met."""
    runs_on = Cluster(start_method=cluster.start_method) if job.stays_on_one_host else cluster
    outcomes = [] if job.stays_on_one_host and cluster.rank else _run_ranks(job, package, runs_on, timeout)
    if cluster.rank is None:
        return _judge(job, package, runs_on, timeout, outcomes)
    store = dist.PrefixStore(f"{package}/{job.__name__}", store)
    store.set_timeout(MEETING_TIME + timedelta(seconds=2 * timeout))
    store.set(str(cluster.rank), json.dumps(outcomes))
    if cluster.rank == 0:
        if not job.stays_on_one_host:
            outcomes = [json.loads(store.get(str(rank)))[0] for rank in range(cluster.layout.size)]
        store.set("result", json.dumps(_judge(job, package, runs_on, timeout, outcomes)))
    return Result(*json.loads(store.get("result")))


def _run_ranks(job: type[Job], package: str, cluster: Cluster, timeout: float) -> list[Any]:
    ranks = range(cluster.layout.size) if cluster.rank is None else [cluster.rank]
    calls = [partial(_run_rank, job, package, cluster, rank, timeout) for rank in ranks]
    return call_apart(calls, timeout, cluster.start_method)


def _judge(job: type[Job], package: str, cluster: Cluster, timeout: float, outcomes: list[Any]) -> Result:
    warnings = sorted({message for outcome in outcomes for message in outcome["warnings"]})
    failed = [(rank, outcome) for rank, outcome in enumerate(outcomes) if "failure" in outcome]
    if failed:
        rank, first = min(failed, key=lambda pair: pair[1]["ended"])  # the others may only have lost this one
        log = "\n".join(f"rank {rank}: {outcome['log']}" for rank, outcome in failed)
        return Result(FAILED, f"rank {rank}: {first['failure']}", log, warnings)
    notes = [outcome["value"] for outcome in outcomes]
    (check,) = call_apart([partial(_check, job, package, cluster.layout, notes)], timeout, cluster.start_method)
    if "failure" in check:
        return Result(FAILED, f"the reference: {check['failure']}", check["log"], warnings)
    return Result(WRONG if check["value"] else RIGHT, check["value"], "", warnings)


def _run_rank(job: type[Job], package: str, cluster: Cluster, rank: int, timeout: float) -> Any:
    layout, patience = cluster.layout, timedelta(seconds=timeout / 2)  # so that the group's own error comes first
    for variable in [name for name in os.environ if name.startswith("SLURM_") or name == "NODE_RANK"]:
        del os.environ[variable]  # Lightning is to believe `announce_rank`
    if layout.on_gpu:
        _choose_gpu(cluster, rank)
    if cluster.rank is None:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        store = dist.FileStore(os.path.abspath("store"), layout.size)
    else:
        shared = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), layout.size, False, patience)
        store = dist.PrefixStore(f"{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{package}/{job.__name__}", shared)
    dist.init_process_group(layout.backend, store=store, rank=rank, world_size=layout.size, timeout=patience)
    module = job.build(importlib.import_module(package), layout)
    module.run()
    # A peer may still be reading this rank's last message. One that waits for more learns of it when we leave.
    store.add("finished", 1)
    deadline = time.monotonic() + min(_PARTING_SECONDS, timeout / 10)
    while store.add("finished", 0) < layout.size and time.monotonic() < deadline:
        time.sleep(0.005)
    return {"steps": [], **module.notes}


def _choose_gpu(cluster: Cluster, rank: int) -> None:
    if cluster.only_gpu is not None:
        visible, index = os.environ.get("CUDA_VISIBLE_DEVICES"), cluster.only_gpu
        os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index] if visible else str(index)
    if cluster.rank is None and cluster.layout.per_node == 1:
        os.environ["NCCL_HOSTID"] = f"rank{rank}"  # NCCL takes two ranks on one GPU only if they seem to be two hosts
    torch.cuda.set_device(rank % cluster.layout.per_node)
    # The reference runs on the CPU, which does not round to TensorFloat-32.
    torch.backends.cuda.matmul.allow_tf32 = False


def _check(job: type[Job], package: str, layout: Layout, notes: Notes) -> str:
    try:
        job.build(importlib.import_module(package), layout).check(notes)
    except WrongResult as error:
        return str(error)
    return ""
