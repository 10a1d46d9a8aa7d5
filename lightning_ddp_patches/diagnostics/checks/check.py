"""What a check declares."""

from __future__ import annotations

from typing import Any, ClassVar, Dict, Hashable, Iterable

from ...fit.fit import Fit
from ...fit.listener import FitListener
from ...patching.messages import ranks_in_words
from ...ranks.collectives import Held
from ...ranks.masks import members_of
from ..boundary import Boundary
from ..verdict import Finding, Verdict

Holders = Dict[Any, int]  # each fact, with a mask of the ranks that gave it


class Check(FitListener):
    code: ClassVar[str]

    def __init__(self, fit: Fit, verdict: Verdict) -> None:
        self.fit, self.verdict = fit, verdict
        self.boundary = Boundary(self.code, verdict)

    def note_checked(self, what: str) -> None:
        self.verdict.checked[self.code] = what

    def note_not_checked(self, why: str) -> None:
        self.verdict.not_checked[self.code] = why

    def by_opt_in(self, name: str) -> str:
        return f"set LIGHTNING_DDP_PATCHES_ENABLE={name} and LIGHTNING_DDP_PATCHES=on."

    def by_patch(self, name: str, by_hand: str = "") -> str:
        if self.fit.left_stock:
            return f"the {name} patch does not act under this strategy. {by_hand}".strip()
        if self.fit.mode in ("audit", "watch"):
            return f"the {name} patch repairs this, so set LIGHTNING_DDP_PATCHES=on."
        return f"the {name} patch repairs this if it is applied, which `python -m lightning_ddp_patches status` shows."


class Comparison(Check):
    """A check that the guard puts to the ranks."""

    is_cheap: ClassVar[bool] = True
    has_found = False

    @property
    def is_over(self) -> bool:
        return self.has_found or self.code in self.verdict.failures

    def facts(self) -> Iterable[Hashable]:
        """What this rank has to show just now, in a fixed order. They have to pickle."""
        raise NotImplementedError

    def judge(self, holders: Holders, when: str) -> Finding | None:
        """When all ranks' facts are in."""
        raise NotImplementedError


def holders_of(held: Iterable[Held[Any]]) -> Holders:
    holders: Holders = {}
    for each in held:
        for fact in each.value:
            holders[fact] = holders.get(fact, 0) | each.ranks
    return holders


def differing(holders: Holders) -> dict[Any, list[tuple[int, Any]]]:
    """For facts that are (name, value): the names with several values, each with (ranks, value) by lowest rank.

    What only some ranks hold is no difference.
    """
    by_name: dict[Any, list[tuple[int, Any]]] = {}
    for (name, value), ranks in holders.items():
        by_name.setdefault(name, []).append((ranks, value))
    return {name: sorted(each, key=lambda pair: pair[0] & -pair[0]) for name, each in by_name.items() if each[1:]}


def who_differs(differences: Iterable[list[tuple[int, Any]]]) -> str:
    ranks = 0
    for (first, _), *others in differences:
        ranks |= first & -first | sum(mask for mask, _ in others)
    lowest, *rest = members_of(ranks)
    return f"rank {lowest} differs from {ranks_in_words(rest)}"
