"""What both generations of Lightning's logging need to reduce a value."""

from __future__ import annotations

from typing import Any

import torch

from ...fit.fit import Fit
from ...ranks.exchange import Tally, portable

REDUCTIONS = ("mean", "sum", "min", "max")
EXTREMES = ("min", "max")
# The points of an exchange, in order. A rank at a later one keeps answering until all ranks have reached it.
ONE_VALUE = 0
FIRST_LOADER_DONE = 1
BATCHES_DONE = 10_000
HOOKS_DONE = BATCHES_DONE + 1


def as_tensor(tally: Tally, reduction: str, dtype: torch.dtype, device: Any) -> torch.Tensor:
    """Return the reduced value, rounded as stock rounds it, so that two ranks get stock's bits."""
    if reduction != "mean":
        return torch.tensor(tally.reduced(reduction), dtype=torch.float64).to(device, dtype)
    exact = torch.float64 if dtype is torch.float64 else torch.float32
    total, weight = torch.tensor([tally.total, tally.weight], dtype=exact, device="cpu")
    return (total / weight).to(device, dtype if dtype.is_floating_point else exact)


def note_change(fit: Fit, what: str, kind: str) -> None:
    fit.changes.note("logged_values", what, kind)


def note_if_elsewhere(fit: Fit, key: Any, device: torch.device) -> None:
    """Record a value that is not on the group's device, on which stock would have crashed."""
    if device.type != fit.ranks.device.type:
        what = f"{portable(key)} was logged on {device}. Stock would have crashed. It was reduced on {fit.ranks.device}"
        note_change(fit, what, "device")
