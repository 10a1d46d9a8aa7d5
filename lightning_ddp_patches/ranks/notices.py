"""A notice is one small asynchronous all-reduce. Only a rank that has something to say waits for it."""

from __future__ import annotations

import ctypes
import struct
from operator import neg
from typing import Any, Collection

import torch
import torch.distributed as dist

from ..releases.pytorch import of_accelerator
from .collectives import Ranks


class Notices:
    """A series of notices of so many integers each. One is in flight at a time."""

    def __init__(self, ranks: Ranks, count: int) -> None:
        self._ranks, self._count = ranks, count
        self._format = struct.Struct(f"{2 * count}q")  # the numbers and their negatives, so one MAX gives both ends
        # A copy to or from a GPU leaves the host free only if the host's memory is pinned.
        is_pinned = ranks.device.type == "cuda"
        self._on_host = torch.zeros(2 * count, dtype=torch.int64, device="cpu", pin_memory=is_pinned)
        self._memory = (ctypes.c_char * self._format.size).from_address(self._on_host.data_ptr())
        self._on_device = self._on_host.to(ranks.device)
        event_class = of_accelerator(ranks.device, "Event")
        self._event = event_class() if event_class else None
        self._work: Any = None

    def send(self, numbers: Collection[int]) -> None:
        """Start the next notice, after waiting for the last if nobody has read it."""
        if self._work is not None:
            self.read()
        self._format.pack_into(self._memory, 0, *numbers, *map(neg, numbers))
        if self._on_device is not self._on_host:
            self._on_device.copy_(self._on_host, non_blocking=True)
        self._work = self._ranks.start_reducing_numbers(self._on_device, dist.ReduceOp.MAX)
        if self._event:
            # Reading the device's memory later would wait for all that is queued by then. An event waits for less.
            self._work.wait()  # makes the stream wait, and not the host
            self._on_host.copy_(self._on_device, non_blocking=True)
            current_stream = of_accelerator(self._ranks.device, "current_stream")
            self._event.record(*([current_stream(self._ranks.device)] if current_stream else []))

    def read(self) -> tuple[list[int], list[int]]:
        """Wait until every rank has sent the last notice, and return the highest and the lowest of each number."""
        if self._work is not None:
            if self._event:
                self._event.synchronize()
            else:
                self._work.wait()
                if self._on_device is not self._on_host:
                    self._on_host.copy_(self._on_device)
            self._work = None
        numbers = self._format.unpack_from(self._memory)
        return list(numbers[: self._count]), list(map(neg, numbers[self._count :]))
