"""Puts what the ranks have said of themselves into words that fit a screen."""

from __future__ import annotations

import itertools
from typing import Callable, NamedTuple, Sequence

from ..verdict import Finding
from .stacks import MEETING_POINT, Activity, Site

CODE = "ranks-stuck"
_MOST_GROUPS, _MOST_RANGES = 5, 6
_ON_EVERY_RANK = "on every rank, outside `if trainer.is_global_zero` and `@rank_zero_only`"
# By the function that communicates. The first that fits counts.
_REMEDIES = {
    "log_dir": f"reading `trainer.log_dir` is a broadcast. Read it {_ON_EVERY_RANK}.",
    "save_checkpoint": f"call `trainer.save_checkpoint` {_ON_EVERY_RANK}. Only rank 0 writes the file.",
    "_sync_dist": (
        f"a metric's `compute()` gathers its state. Call it {_ON_EVERY_RANK}, or build the metric with "
        "sync_on_compute=False. If all ranks do call it, a list in its state has other lengths on other ranks: "
        "call `update` equally often on each."
    ),
    "all_gather": f"call `all_gather` {_ON_EVERY_RANK}, with tensors of one shape.",
    "barrier": f"call `barrier` {_ON_EVERY_RANK}.",
    "log": "log a value with sync_dist=True on every rank, or give it rank_zero_only=True and no sync_dist.",
}
_WAY_OUT = "If the ranks are meant to part there, set LIGHTNING_DDP_PATCHES=watch."
_IN_GENERAL = "every rank has to run the same collectives, in the same order."


class Whereabouts(NamedTuple):
    """What a rank says while some rank waits."""

    site: Site
    activity: Activity
    is_waiting: bool  # for other ranks, at least as long as a report needs
    last_collective: Site | None  # of the user's, where a host goes on past one that is stuck
    callbacks: tuple[str, ...]
    step: int
    heartbeat: int = 0

    @property
    def place(self) -> str:
        doing = ", waiting for gradients" if self.activity is Activity.BACKWARD else ""
        earlier = f". Its last collective: {self.last_collective}" if self.last_collective else ""
        return f"{self.site}{doing}{earlier}"


def stuck(of_ranks: Sequence[Whereabouts | None], opening: str) -> Finding:
    """Return the finding for a hang. None stands for a rank that has said nothing."""
    groups = _grouped(of_ranks, lambda theirs: theirs.place if theirs else "has left the run, or has died")
    lines = [f"\n  {_ranges(ranks)}: {place}" for place, ranks in groups[:_MOST_GROUPS]]
    if groups[_MOST_GROUPS:]:
        lines.append(f"\n  and {sum(len(ranks) for _, ranks in groups[_MOST_GROUPS:])} more ranks at other places")
    cause, remedy = _cause_and_remedy([of_ranks[ranks[0]] for _, ranks in groups], of_ranks)
    return Finding(CODE, f"{opening}{''.join(lines)}\n", cause, remedy)


def busy_line(of_ranks: Sequence[Whereabouts | None], minutes: int) -> str:
    groups = _grouped(
        of_ranks, lambda theirs: "" if theirs and theirs.is_waiting else str(theirs.site) if theirs else "no run"
    )
    waiting = next(ranks for place, ranks in groups if not place)
    place, busy = next((place, ranks) for place, ranks in groups if place)
    where = "outside fit, validate, test and predict" if place == "no run" else f"at {place}"
    return f"for {minutes} minutes {_ranges(waiting)} waited for {_ranges(busy)}, {where}. That need not be a fault."


def _grouped(
    of_ranks: Sequence[Whereabouts | None], describe: Callable[[Whereabouts | None], str]
) -> list[tuple[str, list[int]]]:
    """Group the ranks by their description. The smallest group comes first, since the culprit tends to be there."""
    groups: dict[str, list[int]] = {}
    for rank, whereabouts in enumerate(of_ranks):
        groups.setdefault(describe(whereabouts), []).append(rank)
    return sorted(groups.items(), key=lambda group: len(group[1]))


def _cause_and_remedy(
    of_groups: Sequence[Whereabouts | None], of_ranks: Sequence[Whereabouts | None]
) -> tuple[str, str]:
    lists = [set(names) for names in {whereabouts.callbacks for whereabouts in of_ranks if whereabouts}]
    odd = sorted(set.union(*lists) - set.intersection(*lists))
    if odd:
        return f"only some ranks have the callbacks {', '.join(odd)}.", "give every rank the same callbacks."
    sites = [
        site
        for whereabouts in of_groups
        if whereabouts
        for site in (whereabouts.last_collective, whereabouts.site)
        if site
    ]
    # Lightning's own barriers are where the other ranks wait, and are not what the user has to change.
    suspects = [site for site in sites if site.hook or "_sync_dist" in site.calls]
    remedies = [remedy for site in suspects for call, remedy in _REMEDIES.items() if call in site.calls]
    if remedies or not any(site.calls and site.calls[-1].startswith(MEETING_POINT) for site in sites):
        return "a collective that only some ranks run.", remedies[0] if remedies else _IN_GENERAL
    return "a rank has not come to a meeting point of this package.", f"{_IN_GENERAL} {_WAY_OUT}"


def _ranges(ranks: list[int]) -> str:
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    words = [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs[:_MOST_RANGES]]
    more = f" and others, {len(ranks)} in all" if runs[_MOST_RANGES:] else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(words)}{more}"
