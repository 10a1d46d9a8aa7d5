"""Compares the ranks before a gather or a reduction of the user's, which would abort or hang if they differed."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ..ranks.coordinator import Coordinator
from ..ranks.positions import Positions, Topic

_KINDS = ("allgather", "_allgather_base", "all_gather_single", "allreduce")


class Mismatch(NamedTuple):
    shapes: str  # this rank's
    other_shapes: dict[str, int]  # masks of the ranks that have come with those
    absent: Positions


def mismatch_before(name: str, args: tuple[Any, ...], coordinator: Coordinator) -> Mismatch | None:
    """For a method of the process group. Its first argument has the results, which are alike in a sound call."""
    if name not in _KINDS or not args:
        return None
    shapes = _shapes_of(args[0])
    answer = coordinator.ask(Topic.GATHER, shapes, stock_waits=True)
    mismatch = Mismatch(shapes, {}, {})
    for position, ranks in answer.others.items():
        if position.question and position.question.topic is Topic.GATHER:
            subject = position.question.subject
            mismatch.other_shapes[subject] = mismatch.other_shapes.get(subject, 0) | ranks
        else:
            mismatch.absent[position] = ranks
    return mismatch if answer.others else None


def _shapes_of(value: Any) -> str:
    if isinstance(value, (list, tuple)):
        return " and ".join(dict.fromkeys(map(_shapes_of, value)))
    return str(list(value.shape)) if torch.is_tensor(value) else ""
