"""A thread that notices when its rank stands still. While some rank waits, all say where they are, and rank 0 reads.

In a job that moves it sends nothing, and reads one key of the store every ten seconds.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import sys
import threading
import time
import traceback
from typing import Any

import torch
import torch.distributed as dist

from ...patching.garbage import collection_paused
from ...patching.messages import PREFIX, log
from ...patching.wrapping import Wraps
from ...ranks.mailbox import Mailbox, attempt_number
from ...releases.lightning import module_of
from ...releases.pytorch import (
    STORE_HAS_LOCK,
    collectives_issued,
    default_group,
    event_after_pending_work,
    store_for_threads,
)
from ..verdict import Verdict
from .report import Whereabouts, busy_line, stuck
from .stacks import Activity, Site, Stack, activity_of, site_of, stack_of

SECONDS_A_TICK = 2.0
_TICKS_TO_REPORT, _TICKS_TO_NAME_BUSY, _TICKS_A_POLL = 15, 150, 5
_IDLE_SHARE_OF_CPU = 0.2
_PEER_HAS_GONE = re.compile("Connection (closed|reset) by peer|remote process exit|ncclRemoteError")
_WAITS = "waits"
_OF_STRATEGY = ("barrier", "broadcast", "reduce", "all_gather")


class Watchdog:
    def __init__(self, trainer: Any) -> None:
        self.moves = 0  # such as Lightning's calls of hooks
        self.verdict: Verdict | None = None
        self._trainer, self._home, self._process = trainer, threading.get_ident(), os.getpid()
        self._mailbox: Mailbox | None = None
        self._is_connected = self._has_polled = False
        self._wraps = Wraps()
        self._last_collectives: list[Stack] = []
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="lightning_ddp_patches watchdog", daemon=True)
        # The thread's.
        self._state: Any = None
        self._event: Any = None  # of the device, from an earlier tick
        self._still_ticks = self._ticks_of_waiting = 0
        self._cpu_seconds = 0.0  # when the rank came to stand still
        self._heartbeat = self._quiet_ticks = 0
        self._first_heard: dict[int, int] = {}  # the heartbeat with which each rank first said that it waits
        self._has_reported = self._has_named_busy = False

    @property
    def is_in_this_process(self) -> bool:
        """Return False in a forked rank, which has none of its parent's threads."""
        return self._process == os.getpid()

    def __enter__(self) -> Watchdog:
        self._thread.start()
        return self

    def __exit__(self, kind: Any, error: Any, trace: Any) -> None:
        self._stopped.set()
        self._thread.join(SECONDS_A_TICK)  # it may be stuck with the store
        self.verdict = self._event = None
        self._wraps.undo()
        with contextlib.suppress(Exception):
            if isinstance(error, RuntimeError) and _PEER_HAS_GONE.search(str(error)):
                self._add_report_to(error)
        with contextlib.suppress(RuntimeError):
            if self._mailbox and self._has_polled and not self._thread.is_alive():
                self._mailbox.delete(_WAITS)
                self._mailbox.delete(f"rank{self._mailbox.rank}")

    def connect(self) -> None:
        """Open the store from the rank's own thread, since old torch blocks the whole process meanwhile."""
        if not self._is_connected and dist.is_initialized():
            self._is_connected = True
            if self._device.type != "cpu":
                self._watch_collectives()
            with contextlib.suppress(RuntimeError, OSError):
                self._open_mailbox()

    def _watch_collectives(self) -> None:
        """Note where collectives are called. On an accelerator the host goes on past one that is stuck."""
        strategy = self._strategy
        metric_class = getattr(sys.modules.get("torchmetrics"), "Metric", None)
        for owner, name in (*((strategy, name) for name in _OF_STRATEGY), (metric_class, "_sync_dist")):
            if hasattr(owner, name):
                self._wraps.wrap(owner, name, self._note_collective)

    def _note_collective(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        called = [(wrapped.__code__, 0)] if hasattr(wrapped, "__code__") else []
        self._last_collectives = [*self._last_collectives[-3:], stack_of(sys._getframe()) + called]
        return wrapped(*args, **kwargs)

    @property
    def _strategy(self) -> Any:
        return getattr(self._trainer, "strategy", None) or getattr(self._trainer, "training_type_plugin", None)

    @property
    def _device(self) -> Any:
        of_strategy = getattr(self._strategy, "root_device", None)  # the module moves there only after `setup`
        return of_strategy or getattr(module_of(self._trainer), "device", torch.device("cpu"))

    def _open_mailbox(self) -> None:
        if self._mailbox is None:
            store = store_for_threads()
            self._mailbox = Mailbox(store, f"hangs{attempt_number()}") if store is not None else None

    def _watch(self) -> None:
        waits = 0
        with contextlib.suppress(Exception):  # as when the store has gone. What only watches cannot fail a job
            for tick in itertools.count(1):
                if self._stopped.wait(SECONDS_A_TICK):
                    return
                if STORE_HAS_LOCK and dist.is_initialized():
                    self._open_mailbox()
                if self._mailbox is None or not dist.is_initialized():
                    continue
                stack = self._look()
                is_waiting = self._still_ticks >= _TICKS_TO_REPORT and self._waits_for_others(stack)
                if is_waiting or self._ticks_of_waiting or not tick % _TICKS_A_POLL:
                    self._has_polled = True
                    waits, earlier = self._mailbox.count(_WAITS, int(is_waiting)), waits
                    self._take_part(self._mailbox, stack, is_waiting, some_rank_waits=waits > earlier)

    def _look(self) -> Stack:
        with collection_paused():  # on Python 3.11 a collection inside this call can deadlock
            # No variable may hold all frames. Ours is among them, and the cycle would keep the rank's tensors.
            stack = stack_of(sys._current_frames().get(self._home))
        state = stack, self.moves, collectives_issued(default_group())
        self._still_ticks = self._still_ticks + 1 if state == self._state else 0
        self._state = state
        if not self._still_ticks:
            self._cpu_seconds = time.process_time()
        return stack

    def _waits_for_others(self, stack: Stack) -> bool:
        activity = activity_of(stack)
        if self._device.type != "cpu":
            return activity is Activity.COLLECTIVE or self._is_device_stuck(activity)
        is_idle = time.process_time() - self._cpu_seconds < _IDLE_SHARE_OF_CPU * self._still_ticks * SECONDS_A_TICK
        return activity is Activity.COLLECTIVE or (activity is Activity.BACKWARD and is_idle)

    def _is_device_stuck(self, activity: Activity) -> bool:
        """Return True if the device has not finished the work that was queued at an earlier tick."""
        if self._event is not None and not self._event.query():
            return True
        self._event = event_after_pending_work(self._device)
        return self._event is None and activity is Activity.READING

    def _take_part(self, mailbox: Mailbox, stack: Stack, is_waiting: bool, some_rank_waits: bool) -> None:
        # The ranks' ticks are not in step, so one tick without news does not end a wait.
        self._quiet_ticks = 0 if some_rank_waits else self._quiet_ticks + 1
        if not (some_rank_waits or (self._ticks_of_waiting and self._quiet_ticks < 3)):
            self._ticks_of_waiting, self._has_reported, self._first_heard = 0, False, {}
            return
        self._ticks_of_waiting += 1
        self._heartbeat += 1
        mailbox.put(f"rank{mailbox.rank}", self._whereabouts(stack, is_waiting))
        if mailbox.rank or self._has_reported:
            return
        is_long = self._ticks_of_waiting >= _TICKS_TO_NAME_BUSY - _TICKS_TO_REPORT and not self._has_named_busy
        if is_waiting or is_long:
            self._read(mailbox, is_long)

    def _read(self, mailbox: Mailbox, is_long: bool) -> None:
        of_ranks: list[Whereabouts | None] = [mailbox.peek(f"rank{rank}") for rank in range(mailbox.size)]
        # What a rank said in an earlier wait may be stale, so only what it has just said again counts.
        waiting = {
            rank: whereabouts.heartbeat
            for rank, whereabouts in enumerate(of_ranks)
            if whereabouts and whereabouts.is_waiting
        }
        self._first_heard = {rank: self._first_heard.get(rank, beat) for rank, beat in waiting.items()}
        if len(waiting) < mailbox.size:
            if is_long and waiting:
                self._has_named_busy = True
                log.warning("%s%s", PREFIX, busy_line(of_ranks, minutes=5))
        elif all(beat > self._first_heard[rank] for rank, beat in waiting.items()) and not _are_together(of_ranks):
            self._has_reported = True
            finding = stuck(of_ranks, "all ranks have waited for each other for 30 s.")
            log.warning("%s%s", PREFIX, finding)
            if self.verdict:
                self.verdict.keep(finding)

    def _whereabouts(self, stack: Stack, is_waiting: bool) -> Whereabouts:
        site = site_of(stack)
        earlier = [collective for collective in map(site_of, self._last_collectives) if collective.hook]
        last: Site | None = earlier[-1] if earlier and earlier[-1].line != site.line else None
        callbacks = tuple(type(callback).__name__ for callback in self._trainer.callbacks)
        step = self._trainer.global_step
        return Whereabouts(site, activity_of(stack), is_waiting, last, callbacks, step, self._heartbeat)

    def _add_report_to(self, error: RuntimeError) -> None:
        frames = [*traceback.walk_tb(error.__traceback__)]
        stack = [*stack_of(frames[0][0].f_back), *((frame.f_code, line) for frame, line in frames)]
        of_ranks: list[Whereabouts | None] = [None] * dist.get_world_size()
        mine = self._whereabouts(stack, is_waiting=True)
        with contextlib.suppress(RuntimeError):
            if self._mailbox:
                self._has_polled = True
                self._mailbox.put(f"rank{self._mailbox.rank}", mine)
                time.sleep(min(0.2 * (len(of_ranks) - 2), SECONDS_A_TICK))  # for others that have the same error
                of_ranks = [self._mailbox.peek(f"rank{rank}") for rank in range(len(of_ranks))]
        of_ranks[dist.get_rank()] = mine
        finding = stuck(of_ranks, "a rank has gone while another waited for it. If it raised, its error is the cause.")
        error.args = (f"{error}\n{PREFIX}{finding}",)


def _are_together(of_ranks: list[Whereabouts | None]) -> bool:
    """Return True if all are in one backward, barrier or collective of Lightning's own, which is then merely slow."""
    first = of_ranks[0]
    if first is None or len({theirs and (theirs.activity, theirs.step, theirs.place) for theirs in of_ranks}) > 1:
        return False
    is_of_user = bool(first.site.hook) or "_sync_dist" in first.site.calls
    return first.activity is Activity.BACKWARD or not is_of_user or first.site.calls[-1:] == ("barrier",)
