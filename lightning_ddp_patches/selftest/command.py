"""Chooses the jobs, runs them and prints the results."""

from __future__ import annotations

import json
import sys
import time
from typing import Any

import torch

from .. import _startup
from ..catalogue import PATCHES
from ..gate import SWITCHED_OFF
from ..installation import Installation
from .cluster import Cluster, count_gpus, find_cluster
from .jobs import CUDA_JOBS, JOBS
from .processes import call_apart
from .runner import RIGHT, run_job
from .trainers import release


def jobs_for(installation: Installation, on_gpu: bool) -> list[str]:
    """Return the jobs to run. That of a default patch runs even if it is switched off, to show what that costs."""
    names, found = [], installation.gate.release
    for patch in PATCHES:
        is_named = installation.states[patch.name].state != SWITCHED_OFF or patch.name in installation.settings.enabled
        if (found is None or patch.releases.holds(found)) and (is_named or not patch.is_opt_in):
            names.append(patch.name)
    if release(torch) < (1, 9):  # which has no static graph
        names = [name for name in names if name != "static_graph"]
    return [*names, "healthy", *(CUDA_JOBS if on_gpu else ())]


def selftest(status: dict[str, Any], only: list[str], timeout: float, as_json: bool) -> bool:
    """Return True if every result is right. `status` is what `status()` returned, and `only` may name jobs."""
    gpus = count_gpus()
    cluster, store = find_cluster(gpus)
    cluster = cluster._replace(start_method=start_method(gpus))
    layout, rows = cluster.layout, []
    versions = {package["package"]: package["version"] for package in status["lightning"] if not package["error"]}
    chosen = {package: jobs_for(_startup.installations[package], layout.on_gpu) for package in versions}
    available = list(dict.fromkeys(name for names in chosen.values() for name in names))
    if not set(only) <= set(available):
        raise ValueError(f"Not all of {', '.join(only)} are jobs here. The jobs are: {', '.join(available)}.")

    def show(line: str) -> None:
        if not cluster.rank and not as_json:
            print(line.rstrip(), flush=True)

    where = f"{layout.size} ranks, {layout.per_node} a node, on {'GPUs' if layout.on_gpu else 'the CPU'}"
    show(f"lightning-ddp-patches {status['version']}, mode {status['mode']}, torch {status['torch']}")
    show(f"{where} with {layout.backend}")
    for package, names in chosen.items():
        show(f"\n{package} {versions[package]}\n  {'job':20}{'patch':17}{'result':8}seconds")
        for name in [name for name in names if name in only or not only]:
            row = _row(name, package, cluster, timeout, store)
            rows.append(row)
            show(f"  {name:20}{row['patch'] or '':17}{row['result']:8}{row['seconds']:7.1f}  {row['detail'][:200]}")
    right = sum(row["result"] == RIGHT for row in rows)
    passed = right == len(rows)
    show(f"\n{'PASSED' if passed else 'FAILED'}: {right} of {len(rows)} results are right")
    if as_json and not cluster.rank:
        head = {key: status[key] for key in ("version", "mode", "torch")}
        report = {"passed": passed, **head, "lightning": versions, **layout._asdict(), "jobs": rows}
        print(json.dumps(report, indent=2), flush=True)
    if cluster.rank is not None:
        _leave_together(store, cluster.rank, layout.size)
    return passed


def start_method(gpus: int) -> str:
    """Return "fork", which saves importing Lightning again, unless some import has started CUDA here."""
    if sys.platform != "linux":
        return "spawn"
    if not gpus:
        return "fork"
    (probe,) = call_apart([lambda: torch.ones(1, device="cuda").item()], 60, "fork")
    return "spawn" if "failure" in probe else "fork"


def _row(name: str, package: str, cluster: Cluster, timeout: float, store: Any) -> dict[str, Any]:
    start = time.monotonic()
    result = run_job({**JOBS, **CUDA_JOBS}[name], package, cluster, timeout, store)
    patch = _startup.installations[package].states.get(name)
    head = {"package": package, "job": name, "patch": patch.state if patch else None}
    return {**head, **result._asdict(), "seconds": round(time.monotonic() - start, 2)}


def _leave_together(store: Any, rank: int, size: int) -> None:
    """A launcher ends all ranks when one fails, so none leaves before rank 0 has printed. That one has the store."""
    if rank == 0:
        store.set("printed", "")
        store.wait([f"left/{other}" for other in range(1, size)])
    else:
        store.wait(["printed"])
        store.set(f"left/{rank}", "")
