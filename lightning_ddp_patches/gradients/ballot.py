"""What a rank says when it votes, and what a row of such ballots means."""

from __future__ import annotations

import enum
from typing import NamedTuple


class Topic(enum.IntEnum):
    # Every rank must come to these.
    BACKWARD = 0
    BACKWARD_DONE = 1
    NEW_PARAMETERS = 2
    EPOCH_LENGTH = 3
    END = 4
    # These are dropped if a rank does not come.
    OPTIMIZER_STEP = 5
    SKIPPED_BATCH = 6
    # These are notes: the sender does not wait.
    BACKWARD_FAILED = 7
    STALLED = 8

    @property
    def is_binding(self) -> bool:
        return self <= Topic.END

    @property
    def is_note(self) -> bool:
        return self >= Topic.BACKWARD_FAILED


_ACTIVITY = {
    Topic.BACKWARD: "starting a synchronising backward",
    Topic.BACKWARD_DONE: "ending a synchronising backward",
    Topic.NEW_PARAMETERS: "adding parameters",
    Topic.EPOCH_LENGTH: "starting an epoch",
    Topic.END: "ending training",
    Topic.OPTIMIZER_STEP: "stepping an optimizer",
    Topic.SKIPPED_BATCH: "skipping the batch",
    Topic.BACKWARD_FAILED: "leaving a failed backward",
    Topic.STALLED: "waiting elsewhere, with no backward",
}


class Place(NamedTuple):
    """Where in training a rank is. The first three fields only grow."""

    lap: int = 0  # epochs begun, even if the trainer's own count is set back
    batch: int = -1
    batch_ended: int = 0
    epoch: int = 0
    comparable: int = 0  # whether ranks at different places are out of step


class Ballot(NamedTuple):
    topic: Topic
    subject: int
    collectives: int  # issued on the wrapper's group since the last synchronising backward
    size: int  # of the pickled answer
    digest: int
    place: Place

    def encode(self) -> list[int]:
        return [*self[:5], *self.place]

    @staticmethod
    def decode(values: list[int]) -> Ballot:
        return Ballot(Topic(values[0]), values[1], values[2], values[3], values[4], Place(*values[5:]))


class Outcome(enum.Enum):
    MET = enum.auto()
    WAIT = enum.auto()  # a rank is still on its way: vote again
    DROPPED = enum.auto()
    OUT_OF_STEP = enum.auto()
    PEER_FAILED = enum.auto()


def outcome(row: list[Ballot], mine: Ballot) -> Outcome:
    """Ranks that cast the same ballot get the same outcome, and OUT_OF_STEP is the same for all."""
    if any(ballot.topic is Topic.BACKWARD_FAILED for ballot in row):
        return Outcome.PEER_FAILED
    comparable = all(ballot.place.comparable for ballot in row)
    furthest = max(ballot.place[:3] for ballot in row)
    # A stalled rank with more collectives is inside one that the voters have not reached.
    blocked_at = max((ballot.collectives for ballot in row if ballot.topic is Topic.STALLED), default=0)

    def overtaken(ballot: Ballot) -> bool:
        return (comparable and ballot.place[:3] < furthest) or ballot.collectives < blocked_at

    binding = [ballot for ballot in row if ballot.topic.is_binding]
    if any(map(overtaken, binding)) or len({ballot[:2] for ballot in binding}) > 1:
        return Outcome.OUT_OF_STEP
    present = [ballot for ballot in row if not ballot.topic.is_note and not overtaken(ballot)]
    rivals = any(ballot[:2] != mine[:2] for ballot in present)
    if len(present) == len(row) and not rivals:
        return Outcome.MET
    if not mine.topic.is_binding and (rivals or overtaken(mine)):
        return Outcome.DROPPED
    return Outcome.WAIT


def describe(ballot: Ballot) -> str:
    place = ballot.place
    when = f" {'after' if place.batch_ended else 'in'} step {place.batch} of epoch {place.epoch}"
    return _ACTIVITY[ballot.topic] + (when if place.batch >= 0 else "")


def describe_row(row: list[Ballot]) -> str:
    ranks: dict[str, list[str]] = {}
    for rank, ballot in enumerate(row):
        ranks.setdefault(describe(ballot), []).append(f"rank {rank}")
    return "; ".join(f"{', '.join(names)}: {activity}" for activity, names in ranks.items())
