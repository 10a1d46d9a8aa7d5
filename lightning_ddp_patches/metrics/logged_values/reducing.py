"""What both generations of Lightning's logging need to reduce a value."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from ...fit.fit import Fit
from ...fit.listener import FitListener, override
from ...ranks.positions import Answer, Topic
from ...ranks.tallies import Tallies, Tally

if TYPE_CHECKING:
    from ...gradients.engines.engine import Averaged

REDUCTIONS = ("mean", "sum", "min", "max")


def as_tensor(tally: Tally, reduction: str, dtype: torch.dtype, device: Any) -> torch.Tensor:
    """Rounded as stock rounds it, so that two ranks get stock's bits."""
    if reduction != "mean":
        return torch.tensor(tally.reduced(reduction), dtype=torch.float64).to(dtype).to(device)
    total, weight = torch.tensor([tally.total, tally.weight], dtype=torch.float64, device="cpu")
    exact = dtype if dtype in (torch.float32, torch.float64) else torch.float32
    return (total.to(exact) / weight.to(exact)).to(dtype if dtype.is_floating_point else exact).to(device)


class EpochValues(FitListener):
    """Stock waits at an epoch's end only for a value that it has to reduce. A rank without one may need the others'."""

    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._some_rank_has_one = False  # in training
        fit.add_listeners(self)

    def note_logged(self) -> None:
        if not self._fit.is_evaluating:
            self._fit.coordinator.bulletin.has_epoch_values = True

    @override
    def on_gradients_averaged(self, averaged: Averaged) -> None:
        self._some_rank_has_one |= bool(averaged.bulletin.has_epoch_values)

    def are_expected(self, of_training: bool) -> bool:
        """After the batches. An evaluation has no backward that could tell, so there the ranks always meet."""
        return self._fit.in_lockstep and (self._some_rank_has_one or not of_training)

    def ask(self, tallies: Tallies, of_training: bool, has_own: bool) -> Answer:
        # A rank that went on must not meet this question with a later one.
        subject = (of_training, self._fit.coordinator.step if self._fit.in_lockstep else None)
        return self._fit.coordinator.ask(Topic.EPOCH_VALUES, subject, tallies, stock_waits=has_own)
