"""Speaks for a rank that is too busy, or too blocked, to vote."""

from __future__ import annotations

import os
import sys
import threading
import time
from typing import Callable

from ..patching.garbage import collection_paused

TICK_SECONDS = 0.25
_SILENCE_SECONDS = 2.0
# A thread that stays on one instruction in these files of torch waits for a collective.
_COLLECTIVE_FILES = ("distributed_c10d.py", os.path.join("parallel", "distributed.py"), "distributed/utils.py")


class Heartbeat:
    def __init__(
        self,
        speak: Callable[[bool, bool], bool],
        count_collectives: Callable[[], int],
        count_backwards: Callable[[], int],
    ) -> None:
        """`speak(is_still, is_in_collective)` takes part in one vote, and returns whether a rank waits in it."""
        self._speak, self._count_collectives, self._count_backwards = speak, count_collectives, count_backwards
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="lightning_ddp_patches", daemon=True)
        self._voter, self._last_vote = threading.get_ident(), time.monotonic()

    @property
    def is_stopped(self) -> bool:
        return self._stopped.is_set()

    def start(self) -> None:
        self._thread.start()

    def note_vote(self) -> None:
        self._last_vote = time.monotonic()

    def stop(self) -> None:
        self._stopped.set()
        # The garbage collector can end a wrapper on any thread, this one included.
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self) -> None:
        state = self._sample()
        awaited_since, last_spoke, backwards_told = None, 0.0, 0
        while not self._stopped.wait(TICK_SECONDS):
            if time.monotonic() - self._last_vote < TICK_SECONDS:
                continue
            previous, state = state, self._sample()
            is_still = state == previous
            is_in_collective = is_still and state[0].endswith(_COLLECTIVE_FILES)
            is_silent = time.monotonic() - max(self._last_vote, last_spoke) > _SILENCE_SECONDS
            has_news = is_still and state[-1] != backwards_told  # it may be stuck in a backward that took no vote
            if is_silent or is_in_collective or has_news or awaited_since == self._last_vote:
                backwards_told = state[-1]
                awaited_since = state[1] if self._speak(is_still, is_in_collective) else None
                last_spoke = time.monotonic()

    def _sample(self) -> tuple[str, float, int, int, int]:
        with collection_paused():  # Python 3.11 can deadlock if it collects in here
            frame = sys._current_frames().get(self._voter)
        file, instruction = (frame.f_code.co_filename, frame.f_lasti) if frame else ("", 0)
        return file, self._last_vote, instruction, self._count_collectives(), self._count_backwards()
