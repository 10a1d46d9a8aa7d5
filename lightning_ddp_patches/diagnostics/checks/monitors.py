"""A scheduler, an early stop or a checkpoint that follows a value which differs between the ranks."""

from __future__ import annotations

import contextlib
import math
from typing import Any, Iterator

from ...fit.listener import override
from ...metrics.decisions import Decisions
from ...metrics.logbook import as_number, tally_of
from ...ranks.positions import Topic
from ...ranks.tallies import portable
from ..verdict import Finding
from .check import Check


class MonitorDiffers(Check):
    code = "monitor-differs"

    @override
    def on_fit_start(self) -> None:
        log = self.fit.internals.log
        targets = (log.update_rates.base, log.checkpoint_decision, log.stopping_decision)
        flaw = next(filter(None, (each.flaw(self.fit.package) for each in targets)), None)
        self.note_not_checked(f"monitored values, because {flaw or 'no decision followed one before the audit ended'}")
        if not flaw:
            Decisions(self.fit, self._deciding, self._by_hand).watch()

    @contextlib.contextmanager
    def _deciding(self, who: str, keys: list[str], copies: list[dict[str, Any]]) -> Iterator[None]:
        metrics = self.fit.trainer.callback_metrics
        with self.boundary:
            self._compare(who, {repr(portable(key)): metrics.get(key) for key in keys})
        yield

    def _by_hand(self, optimizer: int, value: Any) -> Any:
        with self.boundary:
            self._compare(f"the plateau scheduler of optimizer {optimizer}", {"a value": value})
        return value

    def _compare(self, who: str, values: dict[str, Any]) -> None:
        coordinator = self.fit.coordinator
        mine = {key: tally_of(value) for key, value in values.items() if as_number(value) is not None}
        answer = coordinator.ask(Topic.MONITOR, tuple(values), mine)
        for key, tally in answer.tallies.items() if answer.all_came else ():
            self.note_checked("the values that decisions follow")
            is_nan_everywhere = math.isnan(tally.lowest) and len(coordinator.group_ranks(repr(mine.get(key)))) == 1
            if tally.ranks < coordinator.size:
                self._report(key, f"{who} follows {key}, which only {tally.ranks} of {coordinator.size} ranks have")
            elif not tally.is_unanimous and not is_nan_everywhere:
                self._report(
                    key, f"{who} follows {key}, which ranges from {tally.lowest:g} to {tally.highest:g} over the ranks"
                )

    def _report(self, key: str, evidence: str) -> None:
        self.verdict.add(
            Finding(
                self.code,
                f"{evidence} in epoch {self.fit.trainer.current_epoch}.",
                "its last `self.log` has no sync_dist=True, so each rank decides on its own share of the data.",
                self.by_patch("monitored_values", by_hand="Log the value with sync_dist=True."),
                patch="monitored_values",
            ),
            subject=key,
        )
