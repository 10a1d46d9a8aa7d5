"""Learning rates and other settings of the optimizers that differ between the ranks."""

from __future__ import annotations

from typing import Any, Hashable, Iterable

from ...fit.listener import override
from ...metrics.logbook import as_number
from ...patching.messages import first_few, ranks_in_words
from ..verdict import Finding
from .check import Comparison, Holders, differing


class RatesDiffer(Comparison):
    code = "rates-differ"

    @override
    def facts(self) -> Iterable[Hashable]:
        return [
            (f"{key} of group {g} of optimizer {o}", _shown(value))
            for o, optimizer in enumerate(self.fit.optimizers())
            for g, group in enumerate(optimizer.param_groups)
            for key, value in group.items()
            if key != "params" and _shown(value)
        ]

    @override
    def judge(self, holders: Holders, when: str) -> Finding | None:
        self.note_checked("the optimizers' settings")
        found = [
            f"{name} is " + " and ".join(f"{value} on {ranks_in_words(ranks)}" for ranks, value in values[:3])
            for name, values in differing(holders).items()
        ]
        if not found:
            return None
        is_repaired = "monitored_values" in self.fit.patches and not self.fit.left_stock
        follows_own_value = self.verdict.has("monitor-differs") or (
            not is_repaired and any(config.get("monitor") for config in self.fit.schedulers())
        )
        if follows_own_value:
            cause = "a plateau scheduler follows each rank's own value."
            remedy = self.by_patch("monitored_values", by_hand="Log the value with sync_dist=True.")
        else:
            cause = (
                "a scheduler or your own code sets it from something that differs between the ranks, or on one rank."
            )
            remedy = "set it on every rank from a shared value, such as `self.all_gather(value).mean()`."
        return Finding(
            self.code,
            f"the ranks' learning rates or other settings differ {when}: {first_few(found, 3)}.",
            cause,
            remedy,
        )


def _shown(value: Any) -> str:
    """Return a number or a few numbers as text, and an empty string for anything else."""
    if isinstance(value, (tuple, list)) and 0 < len(value) <= 4 and all(map(_shown, value)):
        return f"({', '.join(map(_shown, value))})"
    number = as_number(value)
    return "" if number is None else repr(number)
