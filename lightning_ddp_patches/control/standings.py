"""What a rank is doing when a vote finds the ranks at different operations, and what follows from that."""

from __future__ import annotations

import enum
from typing import Any, Dict, NamedTuple

from ..patching.messages import ranks_in_words
from .bits import members_of


class Operation(enum.Enum):
    """What a vote is about, in the words of an error message."""

    # A rank waits at these until every rank has come.
    BACKWARD_START = "starting a synchronising backward"
    BACKWARD_END = "ending a synchronising backward"
    BACKWARD = "in or past a synchronising backward"  # on torch's reducer, where that takes no vote
    EXCHANGE = "comparing notes with the other ranks"
    # These are questions, which are dropped if some rank does not come.
    OPTIMIZER_STEP = "stepping an optimizer"
    EMPTY_BACKWARD = "stepping an optimizer after a backward that reached no parameter"
    SKIPPED_BATCH = "skipping the batch"
    NEW_PARAMETERS = "training new parameters"
    CHECK = "comparing weights"
    END = "ending training"
    DRAW = "drawing an epoch's samples"
    FIRST_BATCH = "fetching the epoch's first batch"
    NEXT_BATCH = "waiting to learn whether the epoch goes on"
    HAND_OVER = "handing its state to ranks that have run out of data"
    EVALUATION_START = "starting an evaluation"
    STEP_VALUE = "logging a value with sync_dist"
    EPOCH_VALUES = "reducing an epoch's logged values"
    MONITOR = "following a monitored value"
    STOP = "asking to stop"
    EPOCH_END = "ending an epoch"
    FAILURE = "leaving by an exception"
    # These only show the others where a rank is, and are no rivals of a question.
    STAND_BY = "standing by, with no data left"
    FETCHED = "starting a batch"
    BACKWARD_NOTICE = "starting a backward"
    # The heartbeat's.
    ELSEWHERE = "elsewhere, with no backward"

    @property
    def is_binding(self) -> bool:
        return self in (Operation.BACKWARD_START, Operation.BACKWARD_END, Operation.BACKWARD, Operation.EXCHANGE)


_NO_QUESTIONS = (Operation.ELSEWHERE, Operation.STAND_BY, Operation.FETCHED, Operation.BACKWARD_NOTICE)
# A rank that stands by comes to these when it sees them.
SERVED_ON_STAND_BY = (Operation.OPTIMIZER_STEP, Operation.SKIPPED_BATCH)
# Their askers use the tallies of whoever came, so they wait for ranks that may still come.
_COLLECT_VALUES = (Operation.STEP_VALUE, Operation.EPOCH_VALUES, Operation.MONITOR)
# A rank that has begun a later step will not come to these. With torch's reducer no vote would show that.
_OF_ONE_STEP = (Operation.STOP, Operation.EPOCH_END, Operation.EPOCH_VALUES, Operation.MONITOR)
# Among questions that are asked at the same progress, the higher stands.
_PRECEDENCE = {
    Operation.EMPTY_BACKWARD: -5,
    Operation.STOP: -4,
    Operation.DRAW: -3,
    Operation.STEP_VALUE: -2,
    Operation.EPOCH_VALUES: -1,
    Operation.NEXT_BATCH: 1,
}


class StepId(NamedTuple):
    """Ranks of a sound job may be at different steps, so this decides on no backward."""

    epoch: int = 0
    batch: int = -1
    has_ended: bool = False

    def __str__(self) -> str:
        return f" {'after' if self.has_ended else 'in'} step {self.batch} of epoch {self.epoch}" * (self.batch >= 0)


class Standing(NamedTuple):
    operation: Operation
    subject: int = 0
    step: StepId = StepId()
    # Since the last vote at which all ranks met:
    progress: int = 0  # the points of the loop that it has passed
    collectives: int = 0
    notice: Any = None  # `Coordinator.notice`
    detail: Any = None  # of a rank that shows itself
    # Of a rank in a backward:
    sits_out: bool = False  # it has no loss, and only stands by for the others' gradients
    # Of a rank that asks:
    gives_up: bool = False
    # Of a rank that is elsewhere:
    is_still: bool = False
    is_in_collective: bool = False
    backwards: int = 0  # `Coordinator.backwards`


Row = Dict[Standing, int]  # each distinct standing, with a mask of its ranks


class Outcome(enum.Enum):
    WAIT = enum.auto()  # vote again
    DROPPED = enum.auto()
    OUT_OF_STEP = enum.auto()


def as_seen_by(mine: Standing, row: Row) -> Row:
    """A rank that has begun more backwards needs this one's gradients first. One that has begun fewer may yet come."""
    seen: Row = {}
    for each, ranks in row.items():
        if each.backwards != mine.backwards:
            operation = Operation.BACKWARD if each.backwards > mine.backwards else Operation.ELSEWHERE
            each = Standing(operation, step=each.step, notice=each.notice)
        seen[each] = seen.get(each, 0) | ranks
    return seen


def outcome(row: Row, mine: Standing) -> Outcome:
    """For a row whose ranks are not all at one operation. Ranks at the same one get the same outcome."""
    binding = {each[:2] for each in row if each.operation.is_binding}
    # Neither a rank that has ended training, nor one that waits at another binding vote, will ever come.
    if binding and (len(binding) > 1 or any(each.operation is Operation.END for each in row)):
        return Outcome.OUT_OF_STEP
    if mine.operation.is_binding:
        return Outcome.WAIT
    if any(each.gives_up for each in row if each[:2] == mine[:2]):
        return Outcome.DROPPED
    steps = [each.step for each in row if each[:2] == mine[:2]]
    asked_at, absent = min(steps), [each for each in row if each.operation is Operation.ELSEWHERE]
    if absent and mine.operation in _OF_ONE_STEP and all(each.step[:2] > max(steps)[:2] for each in absent):
        return Outcome.DROPPED
    if absent and mine.operation in _COLLECT_VALUES:
        return Outcome.WAIT
    is_unserved = mine.operation not in SERVED_ON_STAND_BY
    if binding or any(is_unserved and each.operation is Operation.STAND_BY and each.step >= asked_at for each in row):
        return Outcome.DROPPED
    # Of rival questions the latest stands, as the others' ranks may still come to it. Rank 0 gives way in a tie.
    questions = [each for each in row if each.operation not in _NO_QUESTIONS]
    latest = max(questions, key=lambda each: (*_lateness(each), row[each]))
    return Outcome.WAIT if latest[:2] == mine[:2] else Outcome.DROPPED


def _lateness(question: Standing) -> tuple[bool, int, int]:
    return question.operation is Operation.END, question.progress, _PRECEDENCE.get(question.operation, 0)


def looks_deadlocked(row: Row, trusts_counter: bool) -> bool:
    """Whether all the ranks that do not vote seem to wait for those that do. It is a guess."""
    absent = [each for each in row if each.operation is Operation.ELSEWHERE]
    issued = max(each.collectives for each in row if each.operation is not Operation.ELSEWHERE)
    return bool(absent) and all(
        each.is_still and (each.is_in_collective or (trusts_counter and each.collectives > issued)) for each in absent
    )


def describe(row: Row) -> str:
    ranks: dict[str, int] = {}
    for each, mask in row.items():
        activity = "waiting in a collective" if each.is_in_collective else each.operation.value
        ranks[f"{activity}{each.step}"] = ranks.get(f"{activity}{each.step}", 0) | mask
    by_first_rank = sorted((members_of(mask), activity) for activity, mask in ranks.items())
    return "; ".join(f"{ranks_in_words(members)}: {activity}" for members, activity in by_first_rank)
