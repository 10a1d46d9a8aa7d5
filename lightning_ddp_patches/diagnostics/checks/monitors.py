"""A scheduler, an early stop or a checkpoint that follows a value which differs between the ranks."""

from __future__ import annotations

import contextlib
from functools import partial
from typing import Any, Iterator

from torch.optim.lr_scheduler import ReduceLROnPlateau

from ...fit.fit import unwrap_optimizer
from ...fit.listener import override
from ...metrics.decisions import Decision, Decisions
from ...metrics.logbook import as_number
from ...ranks.exchange import portable
from ..verdict import Finding
from .check import Holders, PostedCheck, spread_of


class MonitorDiffers(PostedCheck):
    code = "monitor-differs"

    @override
    def on_fit_start(self) -> None:
        log = self.fit.internals.log
        targets = (log.update_rates.base, log.checkpoint_decision, log.stopping_decision)
        obstacle = next(filter(None, (target.why_unusable(self.fit.package) for target in targets)), None)
        self.note_not_checked(
            f"monitored values, because {obstacle or 'no decision followed one before the audit ended'}"
        )
        if not obstacle:
            self._decisions = Decisions(self.fit, self._deciding)
            self._decisions.watch()
            self.fit.wraps.wrap(ReduceLROnPlateau, "step", self._plateau_step)

    @contextlib.contextmanager
    def _deciding(self, decision: Decision) -> Iterator[None]:
        metrics = self.fit.trainer.callback_metrics
        self._post(decision.who, {repr(portable(key)): metrics.get(key) for key in decision.keys})
        yield

    def _plateau_step(self, wrapped: Any, plateau: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._decisions.is_deciding and plateau and unwrap_optimizer(plateau.optimizer) in self.fit.optimizers():
            self._post("a plateau scheduler", {"a value": args[0] if args else kwargs.get("metrics")})
        return wrapped(*args, **kwargs)

    def _post(self, who: str, values: dict[str, Any]) -> None:
        with self.boundary:
            facts = [
                (who, key, repr(as_number(value))) for key, value in values.items() if as_number(value) is not None
            ]
            self.compare([(who, None, None), *facts], partial(self._judge, who, self.fit.trainer.current_epoch))

    def _judge(self, who: str, epoch: int, holders: Holders) -> None:
        size = self.fit.ranks.size
        numbers: dict[str, list[float]] = {}
        for (_, key, number), ranks in holders.items() if len(holders[who, None, None]) == size else ():
            if key:
                numbers.setdefault(key, []).extend([float(number)] * len(ranks))
        for key, of_ranks in numbers.items():
            self.note_checked("the values that decisions follow")
            if len(of_ranks) < size:
                self._report(
                    key, f"{who} follows {key}, which only {len(of_ranks)} of {size} ranks have in epoch {epoch}."
                )
            elif spread_of(of_ranks):
                self._report(key, f"{who} follows {key}, which {spread_of(of_ranks)} over the ranks in epoch {epoch}.")

    def _report(self, key: str, evidence: str) -> None:
        self.verdict.add(
            Finding(
                self.code,
                evidence,
                "its last `self.log` has no sync_dist=True, so each rank decides on its own share of the data.",
                self.by_patch("monitored_values", by_hand="Log the value with sync_dist=True."),
                patch="monitored_values",
            ),
            subject=key,
        )
