"""Votes among a wrapper's ranks. Every decision about a collective is taken from one."""

from __future__ import annotations

import hashlib
import pickle
import threading
import time
from typing import Any, Callable, TypeVar

import torch

from ..patching.messages import PREFIX
from .ballot import Ballot, Outcome, Place, Topic, describe, describe_row, outcome
from .line import Line, Parcel
from .torch_versions import collective_counter

_Answer = TypeVar("_Answer")
_STALL_SECONDS = 3


class PeerFailed(Exception):
    """Backward raised on other ranks."""


class Council:
    def __init__(self, group: Any, device: torch.device) -> None:
        self.place = Place()
        self.count_collectives = collective_counter(group)
        self._line = Line(group, device)
        self._lock = threading.Lock()
        self._is_voting = False
        self._waiting_since = 0.0
        self._closed = threading.Event()
        self._watchdog: threading.Thread | None = None
        self.adjourn()

    @property
    def is_private(self) -> bool:
        """Whether a vote may be outstanding while other collectives run."""
        return self._line.is_private

    def convene(self) -> None:
        """Until `adjourn`, ranks are known to be together, so the watchdog stays silent."""
        self._in_session = True

    def adjourn(self) -> None:
        self._baseline = self.count_collectives() if self.count_collectives else 0
        self._in_session = False

    def vote(self, topic: Topic, answer: _Answer, subject: int = 0) -> list[_Answer]:
        """Every rank's answer, by rank. Empty if the topic is not binding and some rank did not come."""
        return self.cast(topic, answer, subject)()

    def cast(self, topic: Topic, answer: _Answer, subject: int = 0) -> Callable[[], list[_Answer]]:
        """Vote without waiting. The function returned gives the result, and must be called before the next vote."""
        data = pickle.dumps(answer, protocol=4)
        digest = int.from_bytes(hashlib.blake2b(data, digest_size=7).digest(), "little")
        mine = Ballot(topic, subject, self._collectives(), len(data), digest, self.place)
        with self._lock:
            self._is_voting = True
            parcel = self._line.send(mine.encode())
        return lambda: self._count(parcel, mine, answer, data)

    def _count(self, parcel: Parcel, mine: Ballot, answer: _Answer, data: bytes) -> list[_Answer]:
        self._waiting_since = time.monotonic()
        try:
            while True:
                rows = self._receive(parcel, mine)
                if rows.count(mine.encode()) == len(rows):
                    return [answer] * len(rows)
                row = [Ballot.decode(values) for values in rows]
                verdict = outcome(row, mine)
                if verdict is not Outcome.WAIT:
                    break
                parcel = self._line.send(mine.encode())
            if verdict is Outcome.PEER_FAILED:
                raise PeerFailed(", ".join(f"rank {rank}" for rank, ballot in enumerate(row) if ballot.topic.is_note))
            if verdict is Outcome.OUT_OF_STEP:
                raise RuntimeError(
                    f"{PREFIX}the ranks are out of step ({describe_row(row)}). Every rank must run the same "
                    "synchronising backwards on the same steps. To let one rank sit a backward out, give it "
                    "torch.zeros((), requires_grad=True) as its loss."
                )
            return self._gather(data, row, mine) if verdict is Outcome.MET else []
        finally:
            self._is_voting = False

    def note(self, topic: Topic) -> None:
        self._line.send(Ballot(topic, 0, self._collectives(), 0, 0, self.place).encode())

    def watch_for_stalls(self) -> None:
        """A rank that blocks in a collective cannot vote, so a thread tells the voters where it is."""
        if self._line.is_private and self._line.size > 1:
            self._watchdog = threading.Thread(target=self._watch, name="lightning_ddp_patches", daemon=True)
            self._watchdog.start()

    def close(self) -> None:
        self._closed.set()
        if self._watchdog:
            self._watchdog.join()
        self._line.close()

    def _collectives(self) -> int:
        return self.count_collectives() - self._baseline if self.count_collectives else 0

    def _gather(self, data: bytes, row: list[Ballot], mine: Ballot) -> list[Any]:
        padded = data.ljust(max(ballot.size for ballot in row), b"\0")
        return [pickle.loads(bytes(raw)) for raw in self._receive(self._line.send(list(padded), torch.uint8), mine)]

    def _receive(self, parcel: Parcel, mine: Ballot) -> list[list[int]]:
        try:
            return self._line.receive(parcel, self._waiting_since)
        except RuntimeError as error:
            raise RuntimeError(
                f"{PREFIX}rank {self._line.rank} lost the other ranks while {describe(mine)}: {error}"
            ) from error

    def _watch(self) -> None:
        state, seconds_still = None, 0
        while not self._closed.wait(1):
            previous, state = state, (self.place, self._collectives())
            seconds_still = seconds_still + 1 if state == previous else 0
            # One note is out at a time. A vote uses it up, and the next vote needs another.
            with self._lock:
                if seconds_still >= _STALL_SECONDS and not (self._in_session or self._is_voting) and self._line.is_idle:
                    self.note(Topic.STALLED)
