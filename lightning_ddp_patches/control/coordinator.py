"""Votes among the ranks of a process group. Every decision about a collective is taken from one."""

from __future__ import annotations

import contextlib
import marshal
import math
import operator
import pickle
import threading
import time
from datetime import timedelta
from typing import Any, Callable, Iterator, NamedTuple, Sequence, TypeVar

from ..patching.messages import PREFIX, warn
from .bits import NEVER_UNANIMOUS, both_ways, is_unanimous
from .channel import POLL_SECONDS, Channel, ChannelLost
from .heartbeat import Heartbeat
from .standings import Operation, Outcome, Row, Standing, StepId, as_seen_by, describe, looks_deadlocked, outcome
from .tallies import PlainTallies, Tallies, Tally, merge_tallies

_Value = TypeVar("_Value")
_CODES = {operation: code for code, operation in enumerate(Operation)}
ROUNDS_TO_GIVE_UP = 2
_ROUNDS_TO_WARN = 16  # one a heartbeat
# A launcher reports the first rank that dies, which should be the one that has the cause.
_SECONDS_OF_GRACE = 2.0
_ADVICE = (
    "Every rank must run the same synchronising backwards. To let one rank sit a backward out, give it "
    "torch.zeros((), requires_grad=True) as its loss."
)


class Result(NamedTuple):
    """Of a vote at which all ranks met."""

    words: Sequence[int]  # each is the bitwise OR over the ranks
    same_step: bool
    epoch_lengths: int  # `both_ways`
    flags: int = 0  # the OR of `Coordinator.flags`


class Reply(NamedTuple):
    result: Result | None  # None if the question was dropped
    row: Row  # then: where the ranks were
    tallies: Tallies  # over the ranks that came


class Coordinator:
    def __init__(
        self, channel: Channel, timeout: timedelta | None, count_collectives: Callable[[], int] | None
    ) -> None:
        self.rank, self.size = channel.rank, channel.size
        self.counts_collectives = count_collectives is not None
        self.count_collectives = count_collectives or int
        self.progress = 0
        self.backwards = 0  # synchronising ones that this rank has begun on torch's reducer
        self.was_passed_by = False  # it put a question, or showed itself, to ranks that were in a backward
        self.flags: Callable[[], int] = int  # go along with every vote
        self.notice: Any = None  # goes along with this rank's standing, also when the heartbeat speaks
        self.on_row: Callable[[Row], None] = lambda row: None  # on the heartbeat's thread too
        self.kept_alive: Any = None
        self._channel, self._timeout = channel, timeout
        self.step, self.epoch_length = StepId(), 0
        self._collectives_at_meeting = self.count_collectives()
        self._turn = threading.Lock()  # the channel is the voter's or the heartbeat's
        self._heartbeat = Heartbeat(self._speak_for_absent_voter, self.count_collectives, lambda: self.backwards)

    def start(self) -> None:
        self._heartbeat.start()

    def close(self) -> None:
        self._heartbeat.stop()
        self._channel.close()
        self.kept_alive = None

    def advance(self, step: StepId | None = None, epoch_length: int | None = None) -> None:
        """Training has moved on: to another step, or within one."""
        self.progress += 1
        self.step = step or self.step
        self.epoch_length = self.epoch_length if epoch_length is None else epoch_length

    def begin_backward(self) -> int:
        """The count is this rank's word that it has passed every question before it. Returns that of collectives."""
        self.backwards += 1
        self.progress, self._collectives_at_meeting = 0, self.count_collectives()
        return self._collectives_at_meeting

    def vote(
        self, operation: Operation, *words: int, sits_out: bool = False, while_waiting: Callable[[], None] | None = None
    ) -> Result:
        """Wait for every rank to come to this operation. Raises if one provably never will."""
        with self._binding(operation, while_waiting) as waiting:
            return self._meet(operation, words, waiting, sits_out)

    def barrier(self) -> None:
        self.vote(Operation.EXCHANGE)

    def exchange(self, value: _Value, merge: Callable[[_Value, _Value], _Value]) -> _Value:
        """Merge any Python value over the ranks, in no fixed order. For rare needs that a vote has shown to all."""
        with self._binding(Operation.EXCHANGE, None) as waiting:
            self._meet(Operation.EXCHANGE, (), waiting)
            return self._channel.reduce(value, merge, pickle, waiting)

    def group_ranks(self, value: _Value) -> dict[_Value, int]:
        """An exchange that gives each distinct value, with a mask of the ranks that hold it."""
        return self.exchange({value: 1 << self.rank}, merge_masks)

    def first_objection(self, objection: str | None) -> str | None:
        """An exchange that gives the objection of the lowest rank that has one."""
        held = self.group_ranks(objection)
        objections = sorted((mask & -mask, each) for each, mask in held.items() if each)
        if not objections:
            return None
        lowest, first = objections[0]
        return first if len(held) == 1 else f"on rank {lowest.bit_length() - 1}, {first}"

    def ask(
        self,
        operation: Operation,
        *words: int,
        subject: int = 0,
        patience: float = math.inf,
        trusts_counter: bool = True,
        tallies: Tallies | None = None,
    ) -> Reply:
        """A vote that other ranks need not come to. It ends when they have gone on, or seem to wait for this one."""
        deadline, gives_up, suspicions = time.monotonic() + patience, False, 0
        with contextlib.suppress(ChannelLost), self._holding_the_turn(None) as waiting:
            while True:
                mine = self._standing(operation, subject, gives_up=gives_up)
                reply = self._round(mine, words, waiting, tallies)
                if reply.result or self._judge(reply.row, mine) is Outcome.DROPPED or time.monotonic() > deadline:
                    return reply
                # One round is not enough, because a heartbeat may have lain in the channel for long.
                suspicions = suspicions + 1 if looks_deadlocked(reply.row, trusts_counter) else 0
                gives_up = suspicions >= ROUNDS_TO_GIVE_UP
        return Reply(None, {}, tallies or {})

    def show(
        self, operation: Operation, is_over: Callable[[Row, Standing], bool] = lambda *_: True, detail: Any = None
    ) -> Row:
        """Let the others see this rank's standing, round after round until `is_over`. Returns the last row."""
        with self._binding(operation, None) as waiting:
            while True:
                mine = self._standing(operation, detail=detail)
                row = self._round(mine, (), waiting, wants_row=True).row
                if is_over(row, mine):
                    return row

    def _meet(
        self, operation: Operation, words: Sequence[int], waiting: Callable[[], None], sits_out: bool = False
    ) -> Result:
        mine, suspicions = self._standing(operation, sits_out=sits_out), 0
        while True:
            result, row, _ = self._round(mine, words, waiting)
            if result:
                return result
            self._judge(row, mine)
            suspicions = suspicions + 1 if looks_deadlocked(row, trusts_counter=False) else 0
            first_voter = min(mask & -mask for each, mask in row.items() if each.operation is operation)
            if suspicions == _ROUNDS_TO_WARN and first_voter == 1 << self.rank:
                warn(f"the ranks seem to be out of step, and to wait for each other ({describe(row)}). {_ADVICE}")

    def _round(
        self,
        mine: Standing,
        words: Sequence[int],
        waiting: Callable[[], None],
        tallies: Tallies | None = None,
        wants_row: bool = False,
    ) -> Reply:
        """One bitwise reduction. Only if the ranks are at different operations does a second one say which."""
        # A GPU's host runs ahead of its peers, so the same question may be that of a later step.
        backwards = 0 if mine.operation is Operation.ELSEWHERE else mine.backwards
        header = (
            NEVER_UNANIMOUS if wants_row else both_ways(hash((mine.subject, _CODES[mine.operation], backwards))),
            both_ways(hash(mine.step)),
            both_ways(self.epoch_length),
            self.flags(),
        )
        plain: PlainTallies = {(backwards, key): tuple(each) for key, each in tallies.items()} if tallies else {}
        merged, plain = self._channel.reduce(((*header, *words), plain), _merge_votes, marshal, waiting)
        tallies = {key: Tally(*each) for (count, key), each in plain.items() if count == backwards}
        if not is_unanimous(merged[0]):
            row = self._channel.reduce({mine: 1 << self.rank}, merge_masks, pickle, waiting)
            self.on_row(row)
            row = as_seen_by(mine, row)
            if mine.operation is not Operation.ELSEWHERE and not mine.operation.is_binding:
                self.was_passed_by |= any(each.operation.is_binding for each in row)
            return Reply(None, row, tallies)
        if mine.operation is not Operation.ELSEWHERE:
            self.progress, self._collectives_at_meeting = 0, self.count_collectives()
        return Reply(Result(merged[len(header) :], is_unanimous(merged[1]), merged[2], merged[3]), {}, tallies)

    def _judge(self, row: Row, mine: Standing) -> Outcome:
        verdict = outcome(row, mine)
        if verdict is Outcome.OUT_OF_STEP:
            raise RuntimeError(f"{PREFIX}the ranks are out of step ({describe(row)}). {_ADVICE}")
        return verdict

    def _standing(self, operation: Operation, subject: int = 0, **details: Any) -> Standing:
        collectives = self.count_collectives() - self._collectives_at_meeting
        return Standing(
            operation, subject, self.step, self.progress, collectives, self.notice, backwards=self.backwards, **details
        )

    @contextlib.contextmanager
    def _binding(self, operation: Operation, while_waiting: Callable[[], None] | None) -> Iterator[Callable[[], None]]:
        try:
            with self._holding_the_turn(while_waiting) as waiting:
                yield waiting
        except ChannelLost as error:
            time.sleep(_SECONDS_OF_GRACE)
            raise RuntimeError(
                f"{PREFIX}rank {self.rank} lost the other ranks while {operation.value}{self.step}: {error}."
            ) from error

    @contextlib.contextmanager
    def _holding_the_turn(self, while_waiting: Callable[[], None] | None) -> Iterator[Callable[[], None]]:
        began = time.monotonic()

        def waiting() -> None:
            if while_waiting:
                while_waiting()
            if self._timeout and time.monotonic() - began > self._timeout.total_seconds():
                raise ChannelLost(f"no answer within the process group's time-out of {self._timeout}")

        self._heartbeat.note_vote()
        while not self._turn.acquire(timeout=POLL_SECONDS):
            waiting()
        try:
            yield waiting
        finally:
            self._heartbeat.note_vote()
            self._turn.release()

    def _speak_for_absent_voter(self, is_still: bool, is_in_collective: bool) -> bool:
        def waiting() -> None:
            if self._heartbeat.is_stopped:
                raise ChannelLost("this rank has left")

        if not self._turn.acquire(blocking=False):
            return False
        try:
            mine = self._standing(Operation.ELSEWHERE, is_still=is_still, is_in_collective=is_in_collective)
            return not self._round(mine, (), waiting).result
        except (ChannelLost, OSError):  # the next vote reports it
            return False
        finally:
            self._turn.release()


def _merge_votes(first: Any, second: Any) -> Any:
    # Votes of different lengths differ in their headers too, and then the words are not read.
    return tuple(map(operator.or_, first[0], second[0])), merge_tallies(first[1], second[1])


def merge_masks(first: dict[Any, int], second: dict[Any, int]) -> dict[Any, int]:
    return {**first, **{key: first.get(key, 0) | mask for key, mask in second.items()}}
