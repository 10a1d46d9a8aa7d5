"""Learns through the job's key-value store whether every rank has the package, with the same settings.

A rank without it takes no part, so nothing here is a collective. `add` is the one way to read a key
on every torch without waiting for it, and a wait that times out corrupts the store's client.
"""

from __future__ import annotations

import contextlib
import weakref
import zlib
from collections import Counter
from typing import Any, Callable, NamedTuple

import torch
import torch.distributed as dist

from ..patching.messages import PREFIX, log, ranks_in_words
from ..releases.pytorch import enforced_timeout, store_of
from .waiting import SECONDS_TO_NAME_A_WAIT, pauses

_ONE_RANK = 1 << 44  # a rank's mark is this plus a digest of its settings, so a sum of marks also counts ranks
_DIGEST = (1 << 24) - 1
_COMPLETE, _INCOMPLETE = 1, 2
_LONGEST_PAUSE = 0.25

_calls: weakref.WeakKeyDictionary[Any, Counter[str]] = weakref.WeakKeyDictionary()  # so far, by group and occasion


class Attendance(NamedTuple):
    is_complete: bool
    complaint: str | None = None  # on one rank only


class RollCall:
    def __init__(self, group: Any, occasion: str, settings: str) -> None:
        self._group, self._occasion = group, occasion
        self._mark = _ONE_RANK + (zlib.crc32(settings.encode()) & _DIGEST)
        self._store: Any = None

    def answer(self) -> None:
        store = store_of(self._group)
        if store is not None and self._store is None:
            calls = _calls.setdefault(self._group, Counter())
            calls[self._occasion] += 1
            self._store = dist.PrefixStore(f"lightning_ddp_patches/{self._occasion}{calls[self._occasion]}", store)
            self._store.add(f"rank{self._group.rank()}", self._mark)
            self._store.add("marks", self._mark)

    def attendance(self, device: torch.device, follows_barrier: bool) -> Attendance:
        """A rank that has not answered before a barrier never will. Without one, we wait for every rank's answer."""
        if self._store is None:
            return Attendance(True)
        if not follows_barrier:
            self._poll("marks", lambda total: total // _ONE_RANK >= self._group.size(), device)
        complaint, absent = None, 0
        if self._store.add("readers", 1) == 1:  # one rank decides for all
            complaint, absent = self._decide()
            self._store.add("verdict", _INCOMPLETE if complaint else _COMPLETE)
        verdict = self._poll("verdict", bool, device)
        self.leave(absent)
        return Attendance(verdict == _COMPLETE, complaint)

    def leave(self, absent: int = 0) -> None:
        """The last rank to leave deletes the keys."""
        size = self._group.size()
        if self._store is not None and self._store.add("left", 1 + absent) == size:
            with contextlib.suppress(RuntimeError):  # an old FileStore cannot delete
                for key in ("marks", "readers", "verdict", "left", *(f"rank{rank}" for rank in range(size))):
                    self._store.delete_key(key)

    def _decide(self) -> tuple[str | None, int]:
        if self._store.add("marks", 0) == self._group.size() * self._mark:
            return None, 0
        marks = self._marks()
        absent = [rank for rank, mark in enumerate(marks) if not mark]
        unlike = [rank for rank, mark in enumerate(marks) if mark != marks[0]]
        if absent:
            return f"the package is missing or switched off on {ranks_in_words(absent)}", len(absent)
        if unlike:
            return f"the package's version or settings on {ranks_in_words(unlike)} are not those of rank 0", 0
        return None, 0

    def _marks(self) -> list[int]:
        return [self._store.add(f"rank{rank}", 0) for rank in range(self._group.size())]

    def _poll(self, key: str, is_final: Callable[[int], bool], device: torch.device) -> int:
        timeout, has_named = enforced_timeout(self._group, device), False
        for slept in pauses(_LONGEST_PAUSE):
            value: int = self._store.add(key, 0)
            if is_final(value):
                return value
            is_overdue = timeout is not None and slept > timeout.total_seconds()
            if is_overdue or (slept > SECONDS_TO_NAME_A_WAIT and not has_named):
                has_named = True
                absent = ranks_in_words(rank for rank, mark in enumerate(self._marks()) if not mark)
                wait = f"{PREFIX}{self._occasion} has waited {slept:.0f} s for {absent}, which may lack the package."
                if is_overdue:
                    raise RuntimeError(f"{wait} That is the process group's time-out.")
                log.warning("%s", wait)
        raise AssertionError("pauses never end")
