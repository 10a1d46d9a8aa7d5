"""Works out, in one exchange, the values that one device would have logged."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from ..fit.fit import Fit
from ..ranks.exchange import Tallies, Tally, exchange, portable
from .logbook import Entry, as_number, tally_of


class Agreed(NamedTuple):
    value: torch.Tensor
    fault: str  # what was wrong with the ranks' own values


class _Label(NamedTuple):
    """Of one name's labels only the highest counts. A rank that has not logged it lately still has an old value."""

    name: str
    is_rank_zeros: bool
    moment: tuple[int, int]
    reduction: str


class Agreement:
    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._is_added_up: dict[str, bool] = {}  # by the key of a sum

    def agree(self, mine: dict[str, tuple[Any, Entry]]) -> dict[str, Agreed]:
        """Return what is to take the place of this rank's values, for the keys in which the ranks differ."""
        ranks, tallies = self._fit.ranks, {}
        for key, (value, entry) in mine.items():
            if as_number(value) is not None and not (entry.is_rank_zeros and ranks.rank):
                tallies.update(self._tallies_of(portable(key), value, entry))
        merged = exchange(ranks, tallies, with_extremes=True).tallies
        labels = {label.name: label for label in sorted(key for key in merged if isinstance(key, _Label))}
        own_keys, agreed = {portable(key): key for key in mine}, {}
        for name, label in labels.items():
            key = own_keys.get(name, name)
            own, tally = mine.get(key, (None,))[0], merged[label]
            number, fault = self._combined(label, tally, merged.get((name, "stand-ins")), merged.get((name, "rank 0")))
            if fault:
                device = getattr(own, "device", self._fit.device)
                dtype = torch.float64 if tally.is_double else torch.float32
                agreed[key] = Agreed(torch.tensor(number, dtype=dtype, device=device), fault)
        return agreed

    def _tallies_of(self, name: str, value: Any, entry: Entry) -> Tallies:
        weight = float(entry.weight) if entry.reduction == "mean" else 1.0
        tallies: Tallies = {
            _Label(name, entry.is_rank_zeros, entry.moment, entry.reduction): tally_of(value, weight or 1.0)
        }
        summary, is_rank_zero = as_number(entry.summary), self._fit.ranks.rank == 0
        if summary is not None:
            # Where Lightning has reduced it anyway, a NaN or an infinity is what every rank shows on stock.
            is_stand_in = summary == 0 or not (math.isfinite(summary) or self._fit.internals.log.forces_sync)
            tallies[name, "stand-ins"] = Tally.of(float(is_stand_in and not is_rank_zero))
            tallies[name, "rank 0"] = Tally.of(summary) if is_rank_zero else Tally(0.0, 0.0, summary, summary)
        return tallies

    def _combined(
        self, label: _Label, tally: Tally, stand_ins: Tally | None, of_rank_zero: Tally | None
    ) -> tuple[float, str]:
        size = self._fit.ranks.size
        is_equal = tally.is_unanimous and tally.ranks == size
        # Sums that start out equal may have been reduced by the user. A key keeps one scale throughout a fit.
        is_added_up = label.reduction == "sum" and self._is_added_up.setdefault(label.name, not is_equal)
        are_stand_ins = stand_ins and stand_ins.total == stand_ins.ranks - 1
        if are_stand_ins and of_rank_zero and of_rank_zero.weight and not of_rank_zero.is_unanimous:
            return of_rank_zero.total, "was 0, NaN or infinite on all ranks but rank 0"
        if is_equal and not is_added_up:
            return tally.lowest, ""
        reduction = "mean" if label.reduction == "sum" and not is_added_up else label.reduction
        number = tally.lowest if tally.is_unanimous and not is_added_up else tally.reduced(reduction)
        if tally.ranks < size:
            return number, f"was logged on {tally.ranks} of {size} ranks"
        return number, f"ranged from {tally.lowest:.4g} to {tally.highest:.4g} over the ranks"
