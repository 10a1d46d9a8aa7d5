"""What a check declares."""

from __future__ import annotations

import math
from typing import Any, Callable, ClassVar, Hashable, Iterable

from ...fit.fit import Fit
from ...fit.listener import FitListener
from ...patching.messages import ranks_in_words
from ..boundary import Boundary
from ..posts import Holders as Holders
from ..posts import Posts
from ..verdict import Finding, Verdict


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
        mode = " and LIGHTNING_DDP_PATCHES=on" if self.fit.mode in ("audit", "watch") else ""
        return f"set LIGHTNING_DDP_PATCHES_ENABLE={name}{mode}."

    def by_patch(self, name: str, by_hand: str = "") -> str:
        if self.fit.left_stock:
            return f"the {name} patch does not act under this strategy. {by_hand}".strip()
        if self.fit.mode in ("audit", "watch"):
            return f"the {name} patch repairs this, so set LIGHTNING_DDP_PATCHES=on."
        return f"the {name} patch repairs this if it is applied, which `python -m lightning_ddp_patches status` shows."


class Comparison(Check):
    """A check that the guard puts to the ranks."""

    has_found = False

    @property
    def is_over(self) -> bool:
        return self.has_found or self.code in self.verdict.failures

    def facts(self) -> Iterable[Hashable]:
        """Return what this rank has to show just now, in a fixed order. It has to pickle."""
        raise NotImplementedError

    def judge(self, holders: Holders, when: str) -> Finding | None:
        """Return what all ranks' facts show, if that is a fault. Only rank 0 judges."""
        raise NotImplementedError


class PostedCheck(Check):
    """A check that compares the ranks at moments of its own."""

    def __init__(self, fit: Fit, verdict: Verdict, posts: Posts) -> None:
        super().__init__(fit, verdict)
        self._posts, self._count = posts, 0

    def compare(self, facts: Iterable[Hashable], judge: Callable[[Holders], None]) -> None:
        """Have rank 0 judge these facts, once every rank has given its own for the same time."""

        def judge_safely(holders: dict[str, Holders]) -> None:
            with self.boundary:
                judge(holders[self.code])

        self._count += 1
        name = f"{type(self).__name__}{self._count}-{self.verdict.steps}"
        self._posts.post(name, {self.code: list(facts)}, judge_safely)


def differing(holders: Holders) -> dict[Any, list[tuple[list[int], Any]]]:
    """For facts that are (name, value), return the names with several values, each with its (ranks, value) pairs.

    What only some ranks hold is no difference.
    """
    by_name: dict[Any, list[tuple[list[int], Any]]] = {}
    for (name, value), ranks in holders.items():
        by_name.setdefault(name, []).append((ranks, value))
    return {name: sorted(pairs, key=lambda pair: pair[0]) for name, pairs in by_name.items() if len(pairs) > 1}


def who_differs(differences: Iterable[list[tuple[list[int], Any]]]) -> str:
    ranks: set[int] = set()
    for (first, _), *others in differences:
        ranks.update([first[0]], *(theirs for theirs, _ in others))
    lowest, *rest = sorted(ranks)
    return f"rank {lowest} differs from {ranks_in_words(rest)}"


def spread_of(numbers: list[float]) -> str:
    """Return how far the ranks' numbers lie apart, or nothing if they are equal."""
    if len(set(map(repr, numbers))) == 1:
        return ""
    return (
        "is NaN on some ranks" if any(map(math.isnan, numbers)) else f"ranges from {min(numbers):g} to {max(numbers):g}"
    )
