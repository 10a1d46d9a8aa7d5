"""How a rank waits for the store. Time counts only while it sleeps, so a suspended job does not time out."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any, Callable, Iterator

SECONDS_TO_NAME_A_WAIT = 300.0
_SECONDS_BEFORE_PROBE = 2.0


class TimedOut(RuntimeError):
    """The process group's own time-out has passed."""


def pauses(longest: float) -> Iterator[float]:
    """For polling. Sleeps a little longer each time, and yields the seconds slept so far."""
    slept = 0.0
    while True:
        yield slept
        pause = min(0.0002 + slept / 10, longest)
        time.sleep(pause)
        slept += pause


@dataclass
class _Pulse:
    heartbeat: Any
    heard: float
    next_probe: float = _SECONDS_BEFORE_PROBE


class Pulses:
    """Of the ranks that we wait for. Silence proves nothing, but it is a reason to look at the connection."""

    def __init__(self, raise_if_dead: Callable[[int], None]) -> None:
        self._raise_if_dead = raise_if_dead
        self._pulses: dict[int, _Pulse] = {}

    def silence(self, rank: int, heartbeat: Any, slept: float) -> float:
        """The seconds since that rank's heartbeat last changed."""
        if rank not in self._pulses or self._pulses[rank].heartbeat != heartbeat:
            self._pulses[rank] = _Pulse(heartbeat, slept)
        pulse = self._pulses[rank]
        if slept - pulse.heard > pulse.next_probe:
            pulse.next_probe *= 2
            self._raise_if_dead(rank)
        return slept - pulse.heard
