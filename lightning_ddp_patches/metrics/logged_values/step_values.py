"""A value that is reduced at the moment it is logged. A question takes the place of stock's barrier."""

from __future__ import annotations

from typing import Any

import torch

from ...fit.fit import Fit
from ...patching.messages import ranks_in_words, warn
from ...ranks.masks import lowest_of, members_of
from ...ranks.positions import Answer, Topic
from ...ranks.tallies import portable
from ..logbook import tally_of
from .reducing import as_tensor


class StepValues:
    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._have_met: set[str] = set()
        self._reported: set[str] = set()

    def reduce(self, key: Any, value: torch.Tensor, reduction: str) -> torch.Tensor:
        name, is_extreme = portable(key), reduction in ("min", "max")
        answer = self._fit.coordinator.ask(
            Topic.STEP_VALUE, name, {"value": tally_of(value)}, stock_waits=True, with_extremes=is_extreme
        )
        if answer.all_came:
            self._have_met.add(name)
        else:
            ranks = ranks_in_words(members_of(answer.askers))
            self._fit.changes.note("logged_values", f"{name} was reduced over {ranks} alone", name)
            if name not in self._reported:
                self._report(name, answer)
        return as_tensor(answer.tallies["value"], reduction, value.dtype, value.device).reshape(value.shape)

    def _report(self, name: str, answer: Answer) -> None:
        # A rank that has no batch left is no mistake of the user's.
        excused = [Topic.STAND_BY, Topic.NEXT_BATCH]
        if name in self._have_met or "exact_evaluation" in self._fit.patches:
            excused.append(Topic.EPOCH_VALUES)
        others = answer.others.items()
        absent = sum(ranks for each, ranks in others if not (each.question and each.question.topic in excused))
        if absent:
            self._reported.add(name)
            if lowest_of(answer.askers) == self._fit.coordinator.rank:
                warn(
                    f"{name!r} is logged with sync_dist=True, but not at the same point on "
                    f"{ranks_in_words(members_of(absent))}. It is reduced over the ranks that log it, which wait for "
                    "the others each time. Log it on every rank in the same order, or without sync_dist."
                )
