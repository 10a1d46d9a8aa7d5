"""The end of a backward on a rank that waits for the others' notices, because it was surprised."""

from __future__ import annotations

import torch

from ....patching.messages import first_few, warn
from ....ranks.masks import mask_of
from ..engine import USE_FULL_ENGINE, Evidence, NeedsFullEngine, Parts
from .notices import Holding
from .outlook import Outlook
from .torch_pass import TorchPass, sum_of


def holdings_of(backward: TorchPass, parts: Parts) -> list[Holding] | None:
    """None if every gradient is new."""
    if not backward.unreached:
        return None
    holdings = [Holding.NEW_GRADIENT] * len(parts.index.parameters)
    for slot in backward.unreached:
        if slot in backward.absent:
            holdings[slot] = Holding.NOTHING
        elif slot not in parts.local:
            holdings[slot] = Holding.OLD_GRADIENT
    return holdings


def confer(backward: TorchPass, holdings: list[Holding] | None, outlook: Outlook, parts: Parts) -> int:
    """Post this rank's notice, and act on all. Returns the mask of the slots that no rank's backward reached."""
    parameters = parts.index.parameters
    if parts.admission.is_stirring():
        outlook.note(Evidence.NEW_PARAMETERS)
    newcomers = parts.admission.applicants()
    outlook.post(is_late=bool(backward.late), has_newcomers=bool(newcomers), holdings=holdings)
    merged = outlook.read()
    assert merged, "we have just posted one"

    most = outlook.notices.holdings() if holdings else []
    for slot in backward.absent:
        if most[slot] == Holding.NOTHING:
            parameters[slot].grad = None

    if (merged.late_rank or merged.has_newcomers) and not merged.is_deaf:
        # Every rank is here, so they can average again. The mean of an average plus a late part is right.
        for slot, gradient in backward.late.items():
            parameters[slot].grad = sum_of(parameters[slot].grad, gradient)
        parts.local.add(backward.late)
        raise NeedsFullEngine(outlook.agreed_evidence or Evidence.REENTRY)
    _put_off(parts.admission.once_frozen(newcomers), parts)
    return mask_of([slot for slot in backward.unreached if most[slot] != Holding.NEW_GRADIENT])


def _put_off(unfrozen: dict[str, torch.Tensor], parts: Parts) -> None:
    """Some rank has not unfrozen these, and has gone on without them. So must this one, or the ranks drift."""
    for parameter in unfrozen.values():
        parameter.grad = None
    if unfrozen:
        warn(
            f"rank {parts.coordinator.rank} unfroze {first_few(list(unfrozen))}{parts.coordinator.step}, before the "
            f"other ranks. They train from the next step on, and this step's gradients for them are dropped. "
            f"{USE_FULL_ENGINE}"
        )
