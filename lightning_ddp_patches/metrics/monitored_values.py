"""A value that is logged without `sync_dist` is each rank's own, and so is a decision that follows it.

While a scheduler, an early stop or a checkpoint decides, we show it the value that one device would have.
Afterwards `callback_metrics` is the rank's own again.
"""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, NamedTuple

import torch

from ..fit.fit import Fit, is_a
from ..fit.listener import override
from ..fit.patch import Patch
from ..patching.targets import Target
from ..patching.versions import Releases
from ..patching.wrapping import Wraps
from ..ranks.positions import Topic
from ..ranks.tallies import Tally, portable
from ..releases.lightning import Internals, fit_targets
from .decisions import Decisions
from .logbook import Entry, LogBook, as_number, tally_of

_ABSENT = object()
_FREE_NAME = "_get_metric_interpolated_filepath_name"


class _Label(NamedTuple):
    """Of one name's labels only the highest counts. A rank that has not logged it lately still has an old value."""

    name: str
    is_rank_zeros: bool
    moment: tuple[int, int]
    reduction: str


class MonitoredValues(Patch):
    name = "monitored_values"
    repairs = "decisions that follow each rank's own value"
    releases = Releases("1.0")

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._book = LogBook(fit)
        self._have_differed: set[str] = set()

    @staticmethod
    @override
    def targets(internals: Internals) -> list[Target]:
        log = internals.log
        own = [log.record, log.read, log.update_rates.base, log.checkpoint_decision, log.stopping_decision]
        return [*fit_targets(internals), *filter(None, own)]

    @override
    def on_fit_start(self) -> None:
        if Decisions(self.fit, self._showing_one_value, self._for_scheduler).watch():
            self._book.open()
        for callback in self.fit.trainer.callbacks:
            # With `file_exists`, Lightning broadcasts rank 0's answer.
            looks_for_itself = hasattr(callback, _FREE_NAME) and not hasattr(callback, "file_exists")
            if looks_for_itself and is_a(callback, "ModelCheckpoint", self.fit.package):
                self.fit.wrap_callback(callback, _FREE_NAME, self._free_name)

    def _free_name(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Rank 0 must not write the file before all have looked, or a slow rank finds the name taken."""
        name = wrapped(*args, **kwargs)
        if self.fit.can_talk and self.fit.in_lockstep:
            self.fit.coordinator.ask(Topic.MONITOR, "a file name")
        return name

    @contextlib.contextmanager
    def _showing_one_value(self, who: str, keys: list[str], copies: list[dict[str, Any]]) -> Iterator[None]:
        fit, wraps = self.fit, Wraps()
        metrics = fit.trainer.callback_metrics
        agreed = self._agree(who, {key: (metrics.get(key), self._book.entry(key)) for key in keys})

        def read(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            values = wrapped(*args, **kwargs)
            values["callback"].update(agreed)
            return values

        with contextlib.ExitStack() as restore:
            restore.callback(wraps.undo)
            for shown in (metrics, *copies):
                restore.enter_context(_updated(shown, agreed))
            if agreed and fit.internals.log.read:  # each look at `callback_metrics` fills it anew
                fit.wrap_target(fit.internals.log.read, read, wraps)
            elif agreed:  # a checkpoint of 1.0 and 1.1 prefers the progress bar's
                on_bar = fit.find(fit.internals.log.connector).progress_bar_metrics
                restore.enter_context(_updated(on_bar, {key: agreed[key] for key in agreed.keys() & on_bar.keys()}))
            yield

    def _for_scheduler(self, optimizer: int, value: Any) -> Any:
        number = as_number(value)
        if number is None:
            return value
        # If it is a logged value, it has that one's weight. Reading the property could start a reduction.
        connector = self.fit.find(self.fit.internals.log.connector)
        logged = connector._callback_metrics if self.fit.internals.log.read else connector.callback_metrics
        key = next((key for key, each in logged.items() if as_number(each) == number), None)
        entry = Entry() if key is None else self._book.entry(key)._replace(moment=Entry().moment)
        name = f"optimizer {optimizer}"
        agreed = self._agree("its plateau scheduler", {name: (value, entry)}).get(name, value)
        return agreed if torch.is_tensor(value) else float(agreed)

    def _agree(self, who: str, mine: dict[str, tuple[Any, Entry]]) -> dict[str, Any]:
        """One question. Returns the values that are to take the place of this rank's."""
        tallies = {}
        for key, (value, entry) in mine.items():
            if as_number(value) is not None and not (entry.is_rank_zeros and self.fit.coordinator.rank):
                weight = float(entry.weight) if entry.reduction == "mean" else 1.0
                label = _Label(portable(key), entry.is_rank_zeros, entry.moment, entry.reduction)
                tallies[label] = tally_of(value, weight or 1.0)
        own_keys = {portable(key): key for key in mine}
        merged = self.fit.coordinator.ask(Topic.MONITOR, tuple(own_keys), tallies).tallies
        agreed = {}
        for label in {label.name: label for label in sorted(merged)}.values():
            key = own_keys[label.name]
            agreed[key] = self._combined(key, merged[label], label.reduction, mine[key][0])
            self._note_if_changed(who, label, merged[label], agreed[key], mine[key][0])
        return {key: value for key, value in agreed.items() if value is not mine[key][0]}

    def _note_if_changed(self, who: str, label: _Label, tally: Tally, agreed: Any, own: Any) -> None:
        if tally.ranks < self.fit.coordinator.size:
            of_ranks = f"was logged on {tally.ranks} of {self.fit.coordinator.size} ranks"
        elif agreed is not own:
            of_ranks = f"ranged from {tally.lowest:.4g} to {tally.highest:.4g} over the ranks"
        else:
            return
        self.note_change(f"{label.name} {of_ranks}; {who} followed {float(agreed):.4g}", f"{who} {label.name}")

    def _combined(self, key: str, tally: Tally, reduction: str, own: Any) -> Any:
        if not tally.is_unanimous:
            self._have_differed.add(key)
        # Sums that have always been equal may have been reduced by the user. Otherwise they are equal by chance.
        is_final = tally.is_unanimous and not (reduction == "sum" and key in self._have_differed)
        if is_final and as_number(own) == tally.lowest:
            return own
        value = tally.lowest if is_final else tally.reduced(reduction)
        device = own.device if torch.is_tensor(own) else self.fit.device
        return torch.tensor(value, dtype=torch.float64 if tally.is_double else torch.float32, device=device)


@contextlib.contextmanager
def _updated(values: dict[str, Any], changes: dict[str, Any]) -> Iterator[None]:
    before = {key: values.get(key, _ABSENT) for key in changes}
    values.update(changes)
    try:
        yield
    finally:
        values.update(before)
        for key in [key for key, value in before.items() if value is _ABSENT]:
            del values[key]
