"""A value that is reduced at the moment it is logged. One vote takes the place of stock's barrier and all-reduce."""

from __future__ import annotations

import zlib

import torch

from ....control.bits import members_of
from ....control.standings import Operation, Row
from ....fit.fit import Fit
from ....fit.logbook import tally_of
from ....patching.messages import ranks_in_words, warn
from .reducing import as_tensor


class StepValues:
    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._have_met: set[str] = set()
        self._reported: set[str] = set()

    def reduce(self, name: str, value: torch.Tensor, reduction: str) -> torch.Tensor:
        key = ("step", name)
        result, row, tallies = self._fit.coordinator.ask(
            Operation.STEP_VALUE, subject=zlib.crc32(name.encode()), tallies={key: tally_of(value)}
        )
        if result:
            self._have_met.add(name)
        elif name not in self._reported:
            self._report(name, row)
        return as_tensor(tallies[key], reduction, value.dtype, value.device).reshape(value.shape)

    def _report(self, name: str, row: Row) -> None:
        # A rank that has no batch left is no mistake of the user's.
        excused = [Operation.STAND_BY, Operation.NEXT_BATCH]
        if name in self._have_met or "exact_evaluation" in self._fit.patches:
            excused.append(Operation.EPOCH_VALUES)
        place = (Operation.STEP_VALUE, zlib.crc32(name.encode()))
        present = sum(ranks for each, ranks in row.items() if each[:2] == place)
        absent = sum(ranks for each, ranks in row.items() if each[:2] != place and each.operation not in excused)
        if absent:
            self._reported.add(name)
            if members_of(present)[0] == self._fit.coordinator.rank:
                warn(
                    f"{name!r} is logged with sync_dist=True, but not at the same point on "
                    f"{ranks_in_words(members_of(absent))}. It is reduced over the ranks that log it, which wait for "
                    "the others each time. Log it on every rank in the same order, or without sync_dist."
                )
