"""What both generations of Lightning's logging need to reduce a value."""

from __future__ import annotations

import math
import zlib
from typing import Any

import torch

from ....control.coordinator import Reply
from ....control.standings import Operation
from ....control.tallies import Tallies, Tally
from ....fit.fit import Fit

REDUCTIONS = ("mean", "sum", "min", "max")


def as_tensor(tally: Tally, reduction: str, dtype: torch.dtype, device: Any) -> torch.Tensor:
    """Rounded as stock rounds it, so that two ranks get stock's bits."""
    if reduction != "mean":
        return torch.tensor(tally.reduced(reduction), dtype=torch.float64).to(dtype).to(device)
    total, weight = torch.tensor([tally.total, tally.weight], dtype=torch.float64, device="cpu")
    exact = dtype if dtype in (torch.float32, torch.float64) else torch.float32
    return (total.to(exact) / weight.to(exact)).to(dtype if dtype.is_floating_point else exact).to(device)


def ask_for_epoch_values(fit: Fit, tallies: Tallies, word: int, of_training: bool, must_wait: bool) -> Reply:
    """Stock waits only for a value that it has to reduce. A rank that went on must not meet a later question."""
    place = (of_training, *(fit.coordinator.step[:2] if fit.in_lockstep else ()))
    patience = math.inf if must_wait else fit.patience
    subject = zlib.crc32(repr(place).encode())
    return fit.coordinator.ask(Operation.EPOCH_VALUES, word, subject=subject, tallies=tallies, patience=patience)
