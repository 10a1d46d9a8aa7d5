"""A value that is logged without `sync_dist` is each rank's own, and so is a decision that follows it.

Before Lightning has a scheduler, an early stop or a checkpoint decide, the ranks agree on the value that one device
would have had. The decision reads that. Afterwards `callback_metrics` is the rank's own again.
"""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

from ..fit.fit import Fit, is_a
from ..fit.listener import override
from ..fit.patch import Patch
from ..patching.targets import Target
from ..patching.versions import Releases
from ..patching.wrapping import Wraps
from ..ranks.exchange import portable
from ..releases.lightning import Internals, fit_targets
from .agreement import Agreement
from .decisions import Decision, Decisions
from .logbook import Entry, LogBook
from .plateaus import PlateausByHand

_ABSENT = object()
_FREE_NAME = "_get_metric_interpolated_filepath_name"


class MonitoredValues(Patch):
    name = "monitored_values"
    repairs = "decisions that follow each rank's own value"
    releases = Releases("1.0")

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._book, self._agreement = LogBook(fit), Agreement(fit)
        self._decisions = Decisions(fit, self._showing_agreed_values)

    @staticmethod
    @override
    def targets(internals: Internals) -> list[Target]:
        log = internals.log
        own = [log.record, log.read, log.update_rates.base, log.checkpoint_decision, log.stopping_decision]
        return [*fit_targets(internals), *filter(None, own)]

    @override
    def on_fit_start(self) -> None:
        fit = self.fit
        if self._decisions.watch():
            self._book.open()
        PlateausByHand(fit, self._book, self._agreement, self._decisions).start()
        for callback in fit.trainer.callbacks if "ModelCheckpoint" in fit.shared_callbacks else ():
            # With `file_exists`, Lightning broadcasts rank 0's answer.
            looks_for_itself = hasattr(callback, _FREE_NAME) and not hasattr(callback, "file_exists")
            if looks_for_itself and is_a(callback, "ModelCheckpoint", fit.package):
                fit.wrap_callback(callback, _FREE_NAME, self._free_name)

    @override
    def on_batches_due(self) -> None:
        if self._decisions.watch_schedulers():
            self._book.open()

    def _free_name(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Rank 0 must not write the file before all have looked, or a slow rank finds the name taken."""
        name = wrapped(*args, **kwargs)
        if self.fit.can_meet:
            self.fit.ranks.barrier()
        return name

    @contextlib.contextmanager
    def _showing_agreed_values(self, decision: Decision) -> Iterator[None]:
        fit, log = self.fit, self.fit.internals.log
        agreed = self._agree(decision)
        if not agreed:
            yield
            return

        def read(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            values = wrapped(*args, **kwargs)
            values["callback"].update({key: agreed[key] for key in agreed.keys() & values["callback"].keys()})
            return values

        with contextlib.ExitStack() as restore:
            for shown in (fit.trainer.callback_metrics, *decision.copies):
                restore.enter_context(_updated(shown, agreed))
            if log.read:  # each look at `callback_metrics` fills it anew
                fit.wrap_target(log.read, read, restore.enter_context(Wraps()))
            else:  # a checkpoint of 1.0 and 1.1 prefers the progress bar's
                on_bar = fit.find(log.connector).progress_bar_metrics
                restore.enter_context(_updated(on_bar, {key: agreed[key] for key in agreed.keys() & on_bar.keys()}))
            yield

    def _agree(self, decision: Decision) -> dict[str, Any]:
        fit = self.fit
        _ = fit.trainer.callback_metrics  # which may start reductions. Stock's decision would read it first too
        fit.tell.on_decision_due()
        metrics, mine = fit.trainer.callback_metrics, {}
        for key in decision.keys:
            entry = self._book.entry(key)
            if entry or not decision.is_users_hook:  # a key that nobody has logged is that hook's own to write
                mine[key] = (metrics.get(key), entry or Entry())
        agreed = self._agreement.agree(mine)
        for key, (value, fault) in agreed.items():
            self.note_change(
                f"{portable(key)} {fault} in epoch {fit.trainer.current_epoch}. On stock each rank decides on its own "
                f"value. {decision.who} followed {float(value):.4g}",
                f"{decision.who} {portable(key)}",
            )
        return {key: value for key, (value, _) in agreed.items()}


@contextlib.contextmanager
def _updated(values: dict[str, Any], changes: dict[str, Any]) -> Iterator[None]:
    """Show these changes meanwhile. What somebody else writes in their place stays."""
    before = {key: values.get(key, _ABSENT) for key in changes}
    values.update(changes)
    try:
        yield
    finally:
        for key, value in before.items():
            if values.get(key) is not changes[key]:
                continue
            if value is _ABSENT:
                del values[key]
            else:
                values[key] = value
