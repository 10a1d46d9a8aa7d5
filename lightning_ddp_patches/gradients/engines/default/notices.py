"""One small all-reduce after each backward, over the job's own group. A healthy rank reads it a backward later."""

from __future__ import annotations

import ctypes
import enum
import struct
from typing import Any, NamedTuple, Sequence

import torch
import torch.distributed as dist

from ....ranks.traffic import unwatched
from ....releases.pytorch import of_accelerator


class Holding(enum.IntEnum):
    """What a rank has for one parameter."""

    NOTHING = 0
    OLD_GRADIENT = 1  # such as the zeros of `zero_grad`
    NEW_GRADIENT = 2


class Notice(NamedTuple):
    """What a rank says. The ranks' notices are merged by taking each field's maximum, since NCCL has no OR."""

    # About this backward.
    is_deaf: int = 0  # it does not read the notices until its next backward
    has_ended: int = 0  # its backward did not raise
    has_newcomers: int = 0  # gradients of parameters that torch's reducer does not know
    # Its rank plus one, if that applies.
    late_rank: int = 0  # it has gradients that its buckets did not carry
    failed_rank: int = 0  # its backward raised after buckets had left
    # About later ones.
    evidence: int = 0  # its place in `Evidence`, counted from 1
    has_functions: int = 0
    has_collectives: int = 0
    # For the fit. With a value's negative beside it, the maxima tell whether the ranks agree on it.
    step: int = 0
    minus_step: int = 0
    epoch_length: int = 0
    minus_epoch_length: int = 0
    # The bulletin.
    wants_to_stop: int = 0
    wants_to_end_epoch: int = 0
    has_epoch_values: int = 0
    uneven_epoch: int = 0
    changed_patches: int = 0


_HEADER = struct.Struct(f"{len(Notice._fields)}i")
_LATE = Notice._fields.index("late_rank")
_NOT_ARRIVED = -(1 << 31)  # which no field can be


class _HostBuffer:
    def __init__(self, size: int, device: torch.device) -> None:
        # A copy to or from a GPU leaves the host free only if the memory is pinned.
        self.tensor = torch.zeros(size, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
        self.memory = (ctypes.c_char * (4 * size)).from_address(self.tensor.data_ptr())


class Notices:
    def __init__(self, group: Any, device: torch.device, slots: int) -> None:
        self._allreduce, self._options = unwatched(group, "allreduce"), dist.AllreduceOptions()
        self._options.reduceOp = dist.ReduceOp.MAX
        self._holdings = struct.Struct(f"{slots}i")
        self._all_new = self._holdings.pack(*[Holding.NEW_GRADIENT] * slots)
        # These last as long as we do. If gloo's thread had to free one, a loader worker forked just then would hang.
        size = len(Notice._fields) + slots
        self._outbox = _HostBuffer(size, device)
        self._on_cpu = device.type == "cpu"
        self._inbox = self._outbox if self._on_cpu else _HostBuffer(size, device)
        self._on_device = self._outbox.tensor.to(device)
        event = of_accelerator(device, "Event")
        self._event = event() if event else None
        self._work: Any = None  # while the last notice is in flight
        self._merged: Notice | None = None

    def post(self, notice: Notice, holdings: Sequence[Holding] | None = None, guards_device: bool = False) -> None:
        """The host does not wait. Without `holdings`, every gradient is new.

        With `guards_device`, a device stops short of the optimizer's step if some rank's gradients are incomplete.
        """
        assert self._work is None, "the last notice has been read"
        self._outbox.memory.raw = _HEADER.pack(*notice) + (
            self._holdings.pack(*holdings) if holdings else self._all_new
        )
        if self._on_cpu:
            self._work = self._allreduce([self._on_device], self._options)
        else:
            self._post_from_device(guards_device)

    def read(self) -> Notice | None:
        """The last notices, merged. Waits until every rank has posted its own."""
        if self._work is not None:
            if self._on_cpu:
                self._work.wait()
            elif self._event:
                self._event.synchronize()
            elif self._inbox.tensor.eq(_NOT_ARRIVED).any():  # with no event, we can only wait for everything
                self._inbox.tensor.copy_(self._on_device)
            self._work, self._merged = None, Notice._make(_HEADER.unpack_from(self._inbox.memory))
        return self._merged

    def holdings(self) -> Sequence[int]:
        """After `read`: for each slot, the most that any rank has."""
        return self._holdings.unpack_from(self._inbox.memory, _HEADER.size)

    def _post_from_device(self, guards_device: bool) -> None:
        self._on_device.copy_(self._outbox.tensor, non_blocking=True)
        self._work = self._allreduce([self._on_device], self._options)
        self._work.wait()  # makes the stream wait, and not the host
        # Reading the device's memory later would wait for all that is queued by then. An event waits for less.
        if not self._event:
            self._inbox.tensor.fill_(_NOT_ARRIVED)
        self._inbox.tensor.copy_(self._on_device, non_blocking=True)
        if self._event:
            current_stream = of_accelerator(self._on_device.device, "current_stream")
            self._event.record(*([current_stream(self._on_device.device)] if current_stream else []))
        if guards_device and hasattr(torch, "_assert_async"):
            torch._assert_async(self._on_device[_LATE] == 0)
