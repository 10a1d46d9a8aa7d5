"""A line for small messages between a wrapper's ranks, beside the group that carries gradients."""

from __future__ import annotations

import contextlib
import ctypes
import secrets
import time
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ..patching.messages import warn
from .torch_versions import enforced_timeout, global_rank_of_first

_CONNECT_TIMEOUT = timedelta(seconds=30)
# A note may lie unanswered for any time, so the group has no limit of its own and `receive` has one.
_NO_TIMEOUT = timedelta(days=24)
_SIGNAL_INTERVAL = timedelta(seconds=1)


class Parcel(NamedTuple):
    work: Any
    sent: torch.Tensor
    received: list[torch.Tensor]


def private_store(group: Any, device: torch.device) -> Any:
    """A fresh corner of the job's key-value store, the same on each rank of `group`. A collective."""
    token = torch.tensor([secrets.randbits(62)], dtype=torch.int64, device=device)
    dist.broadcast(token, global_rank_of_first(group), group=group)
    store = dist.distributed_c10d._get_default_store()
    return None if store is None else dist.PrefixStore(f"lightning_ddp_patches/{token.item()}", store)


class Line:
    """All-gathers over gloo, on the CPU: reading one waits for no GPU, and none can meet a user's collective."""

    def __init__(self, group: Any, device: torch.device) -> None:
        self.rank, self.size = group.rank(), group.size()
        self._timeout = enforced_timeout(group, device)
        self._parcels: list[Parcel] = []
        side_group = _connect(group, device)
        self.is_private = side_group is not None
        self._group = side_group if self.is_private else group
        self._device = torch.device("cpu") if self.is_private else device

    @property
    def is_idle(self) -> bool:
        return all(parcel.work.is_completed() for parcel in self._parcels)

    def send(self, values: list[int], dtype: torch.dtype = torch.int64) -> Parcel:
        sent = torch.tensor(values, dtype=dtype, device=self._device)
        received = [torch.empty_like(sent) for _ in range(self.size)]
        parcel = Parcel(self._group.allgather([received], [sent]), sent, received)
        self._parcels = [*(earlier for earlier in self._parcels if not earlier.work.is_completed()), parcel]
        return parcel

    def receive(self, parcel: Parcel, waiting_since: float) -> list[list[int]]:
        while self.is_private and not parcel.work.is_completed():
            if self._timeout and time.monotonic() - waiting_since > self._timeout.total_seconds():
                raise RuntimeError(f"no answer within the process group's time-out of {self._timeout}")
            # Short waits let signal handlers run. A real failure is raised again below.
            with contextlib.suppress(RuntimeError):
                parcel.work.wait(_SIGNAL_INTERVAL)
        parcel.work.wait()
        return [row.tolist() for row in parcel.received]

    def close(self) -> None:
        if self.is_private and not self.is_idle:
            # gloo's destructor would wait for an answer that may never come, and hang a dying rank.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._group, self._parcels)))
        self._group = None


def _connect(group: Any, device: torch.device) -> Any:
    store = private_store(group, device)

    def gloo(name: str, timeout: timedelta) -> Any:
        # Not `new_group`, which needs every rank of the job and shifts the names of the user's groups.
        return dist.ProcessGroupGloo(dist.PrefixStore(name, store), group.rank(), group.size(), timeout)

    # A cluster that is set up for NCCL may offer gloo no route, so try first, and agree on the outcome.
    probe, failure = None, "it failed on another rank"
    try:
        probe = gloo("probe", _CONNECT_TIMEOUT)
        probe.barrier().wait()
    except (RuntimeError, TypeError, AttributeError) as error:
        probe, failure = None, str(error)
    failures = torch.tensor([probe is None], dtype=torch.int32, device=device)
    dist.all_reduce(failures, group=group)
    if not failures.item():
        return gloo("line", _NO_TIMEOUT)
    if group.rank() == 0:
        warn(
            f"gloo cannot connect the ranks ({failure}). Gradients are still right, but each backward waits "
            "for the device, and ranks out of step may hang. Set GLOO_SOCKET_IFNAME to your network interface."
        )
    return None
