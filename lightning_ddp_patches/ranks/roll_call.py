"""Learns through the job's store whether every rank has the package, with the same settings.

A rank without the package takes no part, so no collective is sent until all are known to have it. A rank is counted
only once, so the keys that an earlier attempt has left in torchrun's store change nothing.

`add` is the one way to read a key on every torch without waiting for it. A wait that times out corrupts the client.
"""

from __future__ import annotations

import weakref
from collections import Counter
from typing import Any, NamedTuple

import torch

from ..patching.messages import PREFIX, log, ranks_in_words
from ..releases.pytorch import enforced_timeout, store_of
from .collectives import Ranks
from .mailbox import Folder, delete_key, pauses

SECONDS_TO_NAME_A_WAIT = 300.0
_LONGEST_PAUSE = 0.25
_PRESENT, _EXCUSED = "present", "excused"

_calls: weakref.WeakKeyDictionary[Any, Counter[str]] = weakref.WeakKeyDictionary()  # so far, by group and occasion


class Attendance(NamedTuple):
    is_complete: bool
    complaint: str | None = None  # on one rank only


class RollCall:
    def __init__(self, group: Any, occasion: str, settings: str) -> None:
        self._group, self._occasion, self._settings = group, occasion, settings
        self._store: Any = None

    def answer(self, is_excused: bool = False) -> None:
        """Say that this rank has the package. One that is excused has it switched off, and asks nothing."""
        store = store_of(self._group)
        if store is None or self._store is not None:
            return
        calls = _calls.setdefault(self._group, Counter())
        calls[self._occasion] += 1
        self._store = Folder(store, f"{self._occasion}{calls[self._occasion]}of{self._group.size()}")
        own_key = f"rank{self._group.rank()}"
        if is_excused:
            self._store.add(_EXCUSED, 1)
        if not self._store.add(own_key, 0):
            self._store.add(_PRESENT, 1)
            self._store.add(own_key, -1 if is_excused else 1)

    def attendance(self, device: torch.device, follows_barrier: bool) -> Attendance:
        """Return whether all ranks take part. One that has not answered before a barrier never will."""
        if self._store is not None:
            if not follows_barrier:
                self._wait_for_all(device)
            if self._store.add(_PRESENT, 0) < self._group.size() or self._store.add(_EXCUSED, 0):
                absent = ranks_in_words(self._absent()) or "some rank"
                is_first = self._store.add("complaints", 1) == 1
                return Attendance(False, f"the package is missing or switched off on {absent}" if is_first else None)
        ranks = Ranks(self._group, device)
        settings = ranks.gather(self._settings)
        if self._store is not None:
            self._delete_keys(ranks)
        unlike = ranks_in_words(rank for rank, theirs in enumerate(settings) if theirs != settings[0])
        if unlike:
            complaint = f"the package's version or settings on {unlike} are not those of rank 0"
            return Attendance(False, None if ranks.rank else complaint)
        return Attendance(True)

    def _delete_keys(self, ranks: Ranks) -> None:
        """The count goes last, so a job that dies here leaves it too high, which is harmless, and never too low."""
        delete_key(self._store, f"rank{ranks.rank}")
        ranks.barrier()
        if ranks.rank == 0:
            delete_key(self._store, _PRESENT)
            delete_key(self._store, _EXCUSED)

    def _absent(self) -> list[int]:
        return [rank for rank in range(self._group.size()) if self._store.add(f"rank{rank}", 0) <= 0]

    def _wait_for_all(self, device: torch.device) -> None:
        timeout, has_named_wait = enforced_timeout(self._group, device), False
        for slept in pauses(_LONGEST_PAUSE):
            if self._store.add(_PRESENT, 0) >= self._group.size():
                return
            is_overdue = timeout is not None and slept > timeout.total_seconds()
            if is_overdue or (slept > SECONDS_TO_NAME_A_WAIT and not has_named_wait):
                has_named_wait = True
                absent = ranks_in_words(self._absent())
                wait = f"{PREFIX}{self._occasion} has waited {slept:.0f} s for {absent}, which may lack the package."
                if is_overdue:
                    raise RuntimeError(f"{wait} That is the process group's time-out.")
                log.warning("%s", wait)
