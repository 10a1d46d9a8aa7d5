"""Lets a question that comes in every step go over the job's group. The store's cost grows with the number of ranks.

From the questions that all ranks have met, each rank predicts the same next one, and the segment it will come in. That
is an appointment: every rank that reaches the segment issues one all-reduce in it. A rank that leaves the segment
without having asked abstains, and the askers then turn to the board. So an appointment changes no answer.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from .positions import Question, Segment, Topic

_TOPICS_OF_STEPS = (Topic.STEP_VALUE, Topic.OPTIMIZER_STEP, Topic.MONITOR)
_LONGEST_ACCUMULATION = 1024  # in questions


class _Successor(NamedTuple):
    question: Question
    distance: Segment  # its collectives count from the last backward, if one lies between


class Appointments:
    def __init__(self) -> None:
        self.next: Question | None = None
        self._successors: dict[Any, _Successor] = {}
        self._last: Question | None = None
        self._turn = 0  # of the last, among the questions since a backward. Under accumulation that tells what follows

    def learn(self, met: Question, is_among_batches: bool) -> None:
        """Every rank calls this alike."""
        if not is_among_batches:
            self._last = self.next = None
        if not is_among_batches or met.topic not in _TOPICS_OF_STEPS:
            return
        last, self._last = self._last, met
        if last:
            successor = _Successor(met, _distance(last.segment, met.segment))
            self._successors.update(dict.fromkeys(self._contexts(last), successor))
        is_same_round = last is not None and last.segment.backwards == met.segment.backwards
        self._turn = min(self._turn + 1, _LONGEST_ACCUMULATION) if is_same_round else 0
        known = [self._successors[each] for each in self._contexts(met) if each in self._successors]
        self.next = known[0].question._replace(segment=_after(met.segment, known[0].distance)) if known else None

    def _contexts(self, question: Question) -> list[Any]:
        """The more telling first."""
        return [(question.topic, question.subject, self._turn), (question.topic, question.subject)]


def _distance(earlier: Segment, later: Segment) -> Segment:
    if later.backwards == earlier.backwards:
        return Segment(0, later.collectives - earlier.collectives)
    return Segment(later.backwards - earlier.backwards, later.collectives)


def _after(segment: Segment, distance: Segment) -> Segment:
    if not distance.backwards:
        return Segment(segment.backwards, segment.collectives + distance.collectives)
    return Segment(segment.backwards + distance.backwards, distance.collectives)
