"""Where a rank is, in its own words, and which waiting ranks may go on when all have said so.

All ranks issue the same collectives in the same order, which cuts each rank's run into the same segments. A question
is met only by ranks that ask it in the same segment. So who meets whom follows from the ranks' programs, and never
from their speed.
"""

from __future__ import annotations

import enum
from typing import Any, Dict, NamedTuple

from .masks import mask_of
from .tallies import Tallies, merge_tallies


class Topic(enum.Enum):
    """What a rank asks the others about, in the words of a message.

    Of two questions that are asked at one point, the one that is listed first is given up first, so that its askers
    can go on to the other.
    """

    OUT_OF_DATA = "waiting to learn whether the others need it, with no data left"
    EMPTY_BACKWARD = "stepping an optimizer after a backward that reached no parameter"
    STOP = "asking to stop"
    DRAW = "drawing an epoch's samples"
    STEP_VALUE = "logging a value with sync_dist"
    EPOCH_VALUES = "reducing an epoch's logged values"
    MONITOR = "following a monitored value"
    CHECK = "comparing weights"
    REPORT = "making the parameter report"
    NEW_PARAMETERS = "training new parameters"
    STAND_BY = "standing by, with no data left"
    SKIPPED_BATCH = "skipping the batch"
    OPTIMIZER_STEP = "stepping an optimizer"
    HAND_OVER = "handing its state to ranks that have run out of data"
    EVALUATION_START = "starting an evaluation"
    EPOCH_END = "ending an epoch"
    GATHER = "gathering or reducing a tensor"
    FAILURE = "leaving by an exception"
    FIRST_BATCH = "fetching the epoch's first batch"
    NEXT_BATCH = "waiting to learn whether the epoch goes on"


_ORDER_OF_TOPICS = {topic: number for number, topic in enumerate(Topic)}
# After these, stock would wait for the same ranks in the step's backward.
TOPICS_BEFORE_BACKWARD = (Topic.CHECK, Topic.FIRST_BATCH, Topic.STAND_BY, Topic.SKIPPED_BATCH)


class StepId(NamedTuple):
    """Ranks of a sound job may be at different steps, so this decides no meeting."""

    epoch: int = 0
    batch: int = -1

    def __str__(self) -> str:
        return f" in step {self.batch} of epoch {self.epoch}" if self.batch >= 0 else ""


class Segment(NamedTuple):
    backwards: int = 0  # synchronising ones that the rank has begun
    collectives: int = 0  # of all ranks, since the last of those


class Place(NamedTuple):
    """Places compare as a rank passes them."""

    segment: Segment = Segment()
    stage: int = 0  # the starts and ends of batches, evaluations and epochs in this segment
    point: int = 0  # the places within that stage at which ranks may ask

    def is_in_stage_of(self, other: Place) -> bool:
        return (self.segment, self.stage) == (other.segment, other.stage)


class Question(NamedTuple):
    topic: Topic
    subject: Any
    segment: Segment
    stage: int | None  # if only ranks in this one can meet it


class Position(NamedTuple):
    place: Place = Place()
    step: StepId = StepId()
    question: Question | None = None  # at which it waits
    backward_began_at: Place = Place()  # its last synchronising one
    sits_out: bool = False  # it has no loss for that backward
    is_in_step: bool = False  # in `training_step`
    collectives_in_steps: int = 0  # the user's own, of all ranks
    talked_before: StepId = StepId(-1)  # the last step between whose batch's start and itself it began a collective
    has_ended: bool = False  # its training
    has_left: bool = False  # the fit
    waits_elsewhere: bool = False  # for a waiting rank, in `recv` or in a smaller group. Only `settle` can tell
    data_reach: Any = None  # how far its shard goes, for `uneven_inputs`

    def has_passed(self, question: Question) -> bool:
        if self.has_left or self.place.segment > question.segment:
            return True
        return question.stage is not None and (self.place.segment, self.place.stage) > (
            question.segment,
            question.stage,
        )

    def is_in_backward_after(self, place: Place) -> bool:
        """Whether it has begun one that a rank at `place` has not."""
        return self.place.segment.backwards > place.segment.backwards


class Channel(NamedTuple):
    """A smaller group, or the messages from one rank to another."""

    name: str
    ranks: tuple[int, ...]

    @staticmethod
    def from_anyone_to(rank: int) -> Channel:
        return Channel("messages", (rank,))


class Report(NamedTuple):
    """What a rank posts."""

    position: Position
    issued: dict[Channel, int]  # how many operations on each
    awaited: dict[Channel, int]  # the last of them for which it has waited
    tallies: Tallies  # of its question


Positions = Dict[Position, int]  # each distinct one, with a mask of its ranks


class Answer(NamedTuple):
    askers: int  # a mask of the ranks that came to the question
    all_came: bool
    tallies: Tallies  # merged over those
    others: Positions


def settle(reports: list[Report]) -> Answer | None:
    """The answer to the earliest question, once no further rank can come to it. `reports` are by rank."""
    askers: dict[Question, list[int]] = {}
    for rank, report in enumerate(reports):
        if report.position.question:
            askers.setdefault(report.position.question, []).append(rank)

    def lateness(question: Question) -> tuple[Place, int]:
        return max(reports[rank].position.place for rank in askers[question]), _ORDER_OF_TOPICS[question.topic]

    earliest = min(askers, key=lateness)  # in a tie, that of the lowest rank
    positions = [report.position for report in reports]
    running = {rank for rank, each in enumerate(positions) if not (each.question or each.has_passed(earliest))}
    if _can_go_on(running, reports):
        return None
    came = set(askers[earliest])
    others: Positions = {}
    for rank, position in enumerate(positions):
        if rank not in came:
            position = position._replace(waits_elsewhere=rank in running)
            others[position] = others.get(position, 0) | 1 << rank
    tallies = merge_tallies(reports[rank].tallies for rank in askers[earliest])
    return Answer(mask_of(came), not others, tallies, others)


def _can_go_on(running: set[int], reports: list[Report]) -> bool:
    """Whether one of these ranks does not wait, directly or through others, for a rank that waits for it."""
    free = set(running)
    while True:
        blocked = {
            rank
            for rank in free
            for channel, number in reports[rank].awaited.items()
            if any(peer not in free and _matched(reports[peer], peer, channel) < number for peer in channel.ranks)
        }
        if not blocked:
            return bool(free)
        free -= blocked


def _matched(report: Report, rank: int, channel: Channel) -> int:
    """The most operations on a channel that a rank can have taken part in."""
    from_anyone = report.issued.get(Channel.from_anyone_to(rank), 0) if channel.name == "messages" else 0
    return report.issued.get(channel, 0) + from_anyone
