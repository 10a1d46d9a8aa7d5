"""How the ranks of a process group agree. There are three ways, for three kinds of place.

Where every rank is sure to come: `vote` and `gather`, which are collectives.
Where some may not: `ask`, which waits until each has come or has said that it will not.
Where nobody should wait: the `bulletin`, which goes along with the next backward.
"""

from __future__ import annotations

import logging
import secrets
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from ..patching.messages import PREFIX, log
from ..releases.pytorch import collectives_issued, counter_of, store_for_threads
from .appointments import Appointments
from .board import Board
from .collectives import Alike, Collectives, Held
from .mailbox import Folder
from .masks import lowest_of
from .positions import TOPICS_BEFORE_BACKWARD, Answer, Question, StepId, Topic
from .progress import Progress
from .tallies import Tallies
from .traffic import note_collective
from .waiting import TimedOut

_Value = TypeVar("_Value")
_Record = TypeVar("_Record", bound=tuple)  # type: ignore[type-arg]


@dataclass
class Bulletin:
    """What a rank tells the others with each synchronising backward. They hear the highest of each number."""

    wants_to_stop: int = 0
    wants_to_end_epoch: int = 0
    has_epoch_values: int = 0  # it has logged one that Lightning reduces over the ranks
    uneven_epoch: int = 0  # the number of the epoch under way, if it knows that some shard ends early
    changed_patches: int = 0  # a mask of those that have changed something on this rank

    @staticmethod
    def heard_in(record: Any) -> Bulletin:
        """From a merged vote or notice, whose last fields are these."""
        return Bulletin(*record[-len(Bulletin.__annotations__) :])


class _Presence(NamedTuple):
    question: Alike  # with the keys of its tallies
    tallies: Alike
    is_among_batches: Alike


class CannotCoordinate(Exception):
    """Raised on every rank."""


class Coordinator:
    def __init__(self, group: Any, device: torch.device) -> None:
        """Collectives on `group`, so call it where all its ranks are at the same point."""
        self._collectives = Collectives(group, device)
        self.group, self.device, self.rank, self.size = group, device, self._collectives.rank, self._collectives.size
        self.progress = Progress(group)
        self.bulletin = Bulletin()
        self.epoch_length = 0
        self._level_of_loss = logging.WARNING  # until we have said that the other ranks cannot be reached
        self._appointments = Appointments()

        count_before = collectives_issued(group)
        token = self.from_rank(0, secrets.token_hex(8))
        self.counts_collectives = collectives_issued(group) != count_before
        self.count_collectives = counter_of(group) if self.counts_collectives else int

        self._board: Board | None = None
        failure = None
        try:
            store = store_for_threads(group)
            if store is not None:
                self._board = Board(Folder(store, token), group, device, self.progress)
        except (RuntimeError, OSError) as error:
            failure = f"the job's store cannot be used ({error})"
        failure = self.first_objection(failure)
        if failure:
            raise CannotCoordinate(failure)
        self.progress.start_watching()
        if self._board:
            self._board.start()

    def close(self, is_failing: bool = False) -> None:
        if not is_failing:
            self._abstain()
        if self._board:
            self._board.close(is_failing)
        self._board = None
        self.progress.stop_watching()
        self._collectives.close()

    @property
    def step(self) -> StepId:
        return self.progress.step

    def leave_batches(self) -> None:
        """An epoch, an evaluation or training starts or ends. From here on, ranks can be far apart."""
        self._abstain()
        self.progress.next_stage(is_among_batches=False)

    # Where every rank is sure to come.

    def vote(self, mine: _Record) -> _Record:
        """See `Collectives.vote`."""
        self._note_agreement()
        return self._collectives.vote(mine)

    def gather(self, mine: _Value) -> list[Held[_Value]]:
        """Any value that pickles. For rare needs, since its cost grows with the number of ranks."""
        self._note_agreement()
        return self._collectives.gather(mine)

    def barrier(self) -> None:
        self.gather(None)

    def from_rank(self, source: int, value: _Value) -> _Value:
        held: list[Held[Any]] = self.gather(value if self.rank == source else None)
        return value if self.rank == source else next(each.value for each in held if each.ranks >> source & 1)

    def group_ranks(self, mine: _Value) -> dict[_Value, int]:
        """Each distinct value, with a mask of the ranks that hold it."""
        groups: dict[_Value, int] = {}
        for each in self.gather(mine):
            groups[each.value] = groups.get(each.value, 0) | each.ranks
        return groups

    def first_objection(self, objection: str | None) -> str | None:
        """That of the lowest rank that has one."""
        held = self.group_ranks(objection)
        for each, ranks in held.items():
            if each:
                return each if len(held) == 1 else f"on rank {lowest_of(ranks)}, {each}"
        return None

    # Where some may not.

    def ask(
        self,
        topic: Topic,
        subject: Any = None,
        tallies: Tallies | None = None,
        within_stage: bool = False,
        stock_waits: bool = False,
        with_extremes: bool = True,
    ) -> Answer:
        """Wait until each other rank asks the same, or has passed this point, or waits elsewhere.

        With `within_stage`, a rank that has ended this batch has passed it. `stock_waits` if Lightning would have a
        collective here. Without `with_extremes`, the merged tallies' lowest and highest are not needed.
        """
        tallies, place = tallies or {}, self.progress.place
        question = Question(topic, subject, place.segment, place.stage if within_stage else None)
        alone = Answer(1 << self.rank, self.size == 1, tallies, {})
        if self._board is None or self.size == 1 or (self.progress.owes_buckets and not stock_waits):
            return alone
        if question == self._appointments.next:
            self._appointments.next = None
            presence = self._collectives.vote(self._presence(question, tallies))
            if presence.question.is_unanimous:
                merged = self._add_up(tallies, presence.tallies.is_unanimous, with_extremes)
                self._note_meeting(question, presence)
                return Answer((1 << self.size) - 1, True, merged, {})
        self._abstain()
        try:
            answer = self._board.ask(question, tallies, stock_waits or topic in TOPICS_BEFORE_BACKWARD)
        except TimedOut as error:
            raise TimedOut(f"{error} That is the process group's time-out.") from None
        except RuntimeError as error:  # a rank has died, or has finished and taken the store with it
            log.log(self._level_of_loss, "%srank %d is %s alone: %s", PREFIX, self.rank, topic.value, error)
            self._level_of_loss = logging.DEBUG
            return alone
        if answer.all_came:  # this vote also keeps that rank from finishing before all have read the answer
            self._note_meeting(question, self._collectives.vote(self._presence(question, {})))
        return answer

    def post_last_words(self, words: Any) -> None:
        """When training has ended. It waits for nobody."""
        if self._board:
            self._board.post_last_words(words)

    def last_words(self, seconds: float) -> list[Any] | None:
        """For one rank, which then asks nothing more."""
        return self._board.last_words(seconds) if self._board else None

    def _note_agreement(self) -> None:
        if not self.progress.is_in_backward:
            note_collective(self.group, "agreement")

    def _presence(self, question: Question, tallies: Tallies) -> _Presence:
        keys = [(key, tally.is_double) for key, tally in tallies.items()]
        return _Presence(Alike.of((question, keys)), Alike.of(tallies), Alike(self.progress.is_among_batches))

    def _add_up(self, mine: Tallies, are_alike: bool, with_extremes: bool) -> Tallies:
        if not are_alike:
            return self._collectives.add_up(mine, with_extremes)
        size = self.size
        return {
            key: each._replace(total=each.total * size, weight=each.weight * size, ranks=size)
            for key, each in mine.items()
        }

    def _note_meeting(self, question: Question, presence: _Presence) -> None:
        self.progress.next_segment()
        self._appointments.learn(question, presence.is_among_batches.is_unanimous and self.progress.is_among_batches)
        self.progress.before_leaving = self._abstain if self._appointments.next else None

    def _abstain(self, is_for_channel: bool = False) -> None:
        appointment = self._appointments.next
        if appointment is None or appointment.segment != self.progress.place.segment:
            return
        # Stock has a collective at a step value, so no sound job needs that one's askers for anything else.
        if not (is_for_channel and appointment.topic is Topic.STEP_VALUE):
            self._appointments.next = None
            if dist.is_initialized():  # the user may have destroyed the group
                self._collectives.abstain(len(_Presence._fields))
