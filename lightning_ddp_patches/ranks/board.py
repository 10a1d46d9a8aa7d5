"""The ranks' reports, in the job's key-value store. Unlike a collective, it can be read though some rank never comes.

Each rank has one key. A rank that asks writes its question there, and reads the key until it holds the answer. One of
the waiting ranks reads all keys and writes the answers. A thread posts the report of a rank that is busy or blocked,
but only while somebody waits. Every pause and period here decides how soon an answer comes, and never which.
"""

from __future__ import annotations

import contextlib
import pickle
import threading
from functools import partial
from typing import Any, NamedTuple

from ..patching.messages import PREFIX, ranks_in_words, warn
from ..releases.pytorch import SHORTEST_SAFE_VALUE, enforced_timeout, raise_if_disconnected
from .mailbox import Folder
from .masks import members_of
from .positions import Answer, Position, Question, Report, settle
from .progress import Progress
from .tallies import Tallies
from .waiting import Pulses, TimedOut, pauses

_SHORTEST_PERIOD = 0.1
_PERIOD_PER_RANK = 0.002  # which bounds the store's load, however many ranks there are
_IDLE_PERIODS = 3  # between two looks while nobody waits, since each takes the GIL
_EAGER_PERIODS = 100  # after a question was given up, ranks post each move at once
_LOCK, _SETTLER, _NEWS = "lock", "settler", "news"
_ADVICE = (
    "Every rank must run the same synchronising backwards. To let one rank sit a backward out, give it "
    "torch.zeros((), requires_grad=True) as its loss."
)


class _Entry(NamedTuple):
    report: Report
    answer: Answer | None = None
    heartbeat: int = 0


class _News(NamedTuple):
    """A question was given up, or a rank has left."""

    rank: int
    position: Position


class _Settler(NamedTuple):
    rank: int
    heartbeat: float


class Board:
    def __init__(self, store: Folder, group: Any, device: Any, progress: Progress) -> None:
        """All ranks have to meet between this and `start`."""
        self._store: Any = store
        self._progress = progress
        self._rank: int = group.rank()
        self._size: int = group.size()
        timeout = enforced_timeout(group, device)
        self._timeout = timeout.total_seconds() if timeout else float("inf")
        self._raise_if_dead = partial(raise_if_disconnected, group, device)
        self._period = max(_SHORTEST_PERIOD, self._size * _PERIOD_PER_RANK)
        self._own_key = threading.Lock()  # the thread must not write over a question
        self._heartbeats = 0
        self._has_warned = False
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._keep_posting, name="lightning_ddp_patches", daemon=True)
        self.post()
        if self._rank == 0:
            self._set(_NEWS, None)
            self._set(_SETTLER, None)
        store.add(_LOCK, 0)  # which also waits until the store has the rest

    def start(self) -> None:
        self._thread.start()

    def post(self) -> None:
        if self._own_key.acquire(blocking=False):
            try:
                with contextlib.suppress(RuntimeError):  # the rank that hosts the store may have finished
                    self._heartbeats += 1
                    self._write(self._rank, _Entry(self._progress.report(), heartbeat=self._heartbeats))
            finally:
                self._own_key.release()

    def ask(self, question: Question, tallies: Tallies, stock_waits: bool) -> Answer:
        """Raises RuntimeError if the store has gone, or a rank has died."""
        report = self._progress.report()
        with self._own_key:
            asking = report._replace(position=report.position._replace(question=question), tallies=tallies)
            self._write(self._rank, _Entry(asking))
            pulses = Pulses(self._raise_if_dead)
            for slept in pauses(self._period / 2):
                answer = self._read(self._rank).answer
                if answer:
                    return answer
                settler: _Settler | None = self._get(_SETTLER)
                if settler:
                    if pulses.silence(settler.rank, settler.heartbeat, slept) > self._timeout:
                        raise TimedOut(self._describe_wait(question, slept, [settler.rank]))
                elif self._store.add(_LOCK, 1) == 1:
                    try:
                        self._settle_until_answered(question, stock_waits)
                    finally:
                        self._set(_SETTLER, None)
                        self._store.set(_LOCK, "0")
        raise AssertionError("pauses never end")

    def post_last_words(self, words: Any) -> None:
        with contextlib.suppress(RuntimeError):
            self._set(f"last{self._rank}", words)
            self._progress.has_ended = True
            self.post()

    def last_words(self, seconds: float) -> list[Any] | None:
        """By rank. None if some rank has none, or is later than that."""
        self._say_goodbye()
        with contextlib.suppress(RuntimeError):
            waits = pauses(self._period / 2)
            for rank in range(self._size):
                while True:
                    position = self._read(rank).report.position
                    if position.has_ended:
                        break
                    self._warn_if_out_of_step(_News(self._rank, self._progress.report().position), rank, position)
                    if position.has_left or position.place.segment > self._progress.place.segment:
                        return None
                    if next(waits) > min(seconds, self._timeout):
                        return None
            return [self._get(f"last{rank}") for rank in range(self._size)]
        return None

    def close(self, is_failing: bool) -> None:
        """The last rank to leave deletes the keys."""
        self._stopped.set()
        # The garbage collector can end a wrapper on any thread, this one included.
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()
        with contextlib.suppress(RuntimeError):  # the store may have gone, and an old one cannot delete
            if is_failing:
                self._read_news()
            self._say_goodbye()
            if self._store.add("left", 1) == self._size:
                own = [f"{kind}{rank}" for kind in ("rank", "last") for rank in range(self._size)]
                for key in (_LOCK, _SETTLER, _NEWS, "left", *own):
                    self._store.delete_key(key)
        self._store = None

    def _settle_until_answered(self, question: Question, stock_waits: bool) -> None:
        entries: list[Any] = [None] * self._size
        pulses = Pulses(self._raise_if_dead)
        for slept in pauses(self._period / 2):
            self._set(_SETTLER, _Settler(self._rank, slept))
            for rank, known in enumerate(entries):
                if not (known and known.report.position.question):  # which only an answer of ours can change
                    entries[rank] = self._read(rank)
            if entries[self._rank].answer:
                return
            answer = settle([entry.report for entry in entries])
            if answer:
                self._hand_out(answer, entries)
                if answer.askers >> self._rank & 1:
                    return
                continue
            positions = [entry.report.position for entry in entries]
            awaited = [rank for rank, each in enumerate(positions) if not (each.question or each.has_passed(question))]
            silences = [pulses.silence(rank, entries[rank].heartbeat, slept) for rank in awaited]
            # Where stock would not wait, neither would it time out. So there we give up only on a rank that is dead.
            if (slept if stock_waits else max(silences, default=0)) > self._timeout:
                raise TimedOut(self._describe_wait(question, slept, awaited))

    def _describe_wait(self, question: Question, seconds: float, awaited: list[int]) -> str:
        return (
            f"{PREFIX}rank {self._rank} is {question.topic.value}{self._progress.step}, and has waited "
            f"{seconds:.0f} s for {ranks_in_words(awaited)} to do so too, or to begin a collective."
        )

    def _hand_out(self, answer: Answer, entries: list[Any]) -> None:
        if not answer.all_came:
            self._set(_NEWS, _News(self._rank, self._progress.report().position))
        for rank in members_of(answer.askers):
            report = entries[rank].report
            entries[rank] = _Entry(
                report._replace(position=report.position._replace(question=None), tallies={}), answer
            )
            self._write(rank, entries[rank])

    def _say_goodbye(self) -> None:
        if not self._progress.has_left:
            self._progress.has_left = True
            with self._own_key, contextlib.suppress(RuntimeError):
                report = self._progress.report()
                self._write(self._rank, _Entry(report))
                self._set(_NEWS, _News(self._rank, report.position))

    def _keep_posting(self) -> None:
        last_news, eager_periods, is_wanted = None, 0, False
        with contextlib.suppress(RuntimeError):
            while not self._stopped.wait(self._period * (1 if is_wanted else _IDLE_PERIODS)):
                news = self._read_news()
                last_news, eager_periods = news, _EAGER_PERIODS if news != last_news else max(eager_periods - 1, 0)
                is_awaited = news is not None and news.position.has_left
                self._progress.on_move = self.post if eager_periods else None
                is_wanted = bool(eager_periods or is_awaited or self._get(_SETTLER))
                if is_wanted:
                    self.post()

    def _read_news(self) -> _News | None:
        news: _News | None = self._get(_NEWS)
        if news and news.position.has_left:
            self._warn_if_out_of_step(news, self._rank, self._progress.report().position)
        return news

    def _warn_if_out_of_step(self, gone: _News, rank: int, position: Position) -> None:
        if gone.position.has_ended and position.is_in_backward_after(gone.position.place) and not self._has_warned:
            self._has_warned = True
            warn(
                f"the ranks are out of step: rank {rank} waits in a synchronising backward{position.step}, and "
                f"rank {gone.rank} has ended training{gone.position.step}. {_ADVICE}"
            )

    def _read(self, rank: int) -> _Entry:
        entry: _Entry = self._get(f"rank{rank}")
        return entry

    def _write(self, rank: int, entry: _Entry) -> None:
        self._set(f"rank{rank}", entry)

    def _get(self, key: str) -> Any:
        return pickle.loads(self._store.get(key))

    def _set(self, key: str, value: Any) -> None:
        self._store.set(key, pickle.dumps(value).ljust(SHORTEST_SAFE_VALUE))
