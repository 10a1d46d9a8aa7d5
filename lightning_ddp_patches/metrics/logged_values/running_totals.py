"""From Lightning 1.4, which keeps a running total for each key and reduces it when it is first read.

What the batches have logged goes in one exchange after them. What a hook logs later is reduced where stock reduces it,
one key at a time. A rank that lacks such a key answers from the end of the hooks.
"""

from __future__ import annotations

from operator import attrgetter
from typing import Any

import torch

from ...fit.fit import Fit, is_lightnings
from ...fit.listener import FitListener, override
from ...patching.messages import first_few
from ...ranks.exchange import Exchanged, Tallies, Tally, exchange, portable
from ...releases.pytorch import never_compiled
from ..logbook import name_of_reduction
from .entries import METRIC, Label, epoch_entries, gathers_itself, is_shown, tally_of_total
from .reducing import (
    BATCHES_DONE,
    EXTREMES,
    FIRST_LOADER_DONE,
    HOOKS_DONE,
    ONE_VALUE,
    REDUCTIONS,
    as_tensor,
    note_change,
    note_if_elsewhere,
)
from .step_values import StepValues

_HOOKS_OF_TRAINING = ("training_epoch_end", "on_train_epoch_end", "on_epoch_end")
_HOOKS_OF_EVALUATION = (
    *("validation_epoch_end", "test_epoch_end"),
    *("on_validation_epoch_end", "on_test_epoch_end", "on_epoch_end"),
)


class RunningTotals(FitListener):
    def __init__(self, fit: Fit, step_values: StepValues) -> None:
        self._fit, self._step_values = fit, step_values
        self._of_others: dict[int, dict[Label, torch.Tensor]] = {}  # values that this rank lacks, by collection
        self._computed_for_others: list[Any] = []  # metrics, which Lightning resets only where they were logged
        self._outdated: list[Any] = []  # those of an epoch that has ended
        self._of_past_epoch: set[int] = set()  # ids of totals. A rank that logs nothing never has them reset
        self._parts: dict[str, torch.Tensor] = {}  # of a dict that is being logged
        self._may_hooks_log = False  # between the batches and the end of the hooks, if the user has any there
        self._have_keys_differed = False
        self._has_evaluation_met = False  # after its last batch, which Lightning announces twice

    @override
    def on_fit_start(self) -> None:
        fit, log = self._fit, self._fit.internals.log
        assert log.read and log.hooks_done, "these releases have them"
        fit.wrap_target(log.record, never_compiled(self._record))
        fit.wrap_target(log.read, self._read)
        fit.wrap(log.hooks_done, self._hooks_done)

    # While the batches run.

    def _record(self, wrapped: Any, entry: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Wrap the method of an entry that `self.log` calls with each value."""
        meta = entry.meta
        self._of_past_epoch.discard(id(entry))
        is_repeated = self._fit.is_standing_by and entry.is_tensor and meta.on_epoch
        totals_to_restore = {}
        # A total that stays this rank's own would be 0 / 0 without any batch.
        if is_repeated and (self._is_total(entry) or not entry.has_reset):
            totals_to_restore = {name: getattr(entry, name).clone() for name in entry._defaults}
        if meta.on_step and meta.sync.should and self._is_ours(entry) and args and args[0].numel() == 1:
            result = self._record_step_value(entry, lambda: wrapped(*args, **kwargs))
        else:
            result = wrapped(*args, **kwargs)
        vars(entry).update(totals_to_restore)  # a repeated batch has no weight
        return result

    def _record_step_value(self, entry: Any, record: Any) -> Any:
        meta, reduced = entry.meta, []

        def sync(local: torch.Tensor) -> torch.Tensor:
            reduced.append(self._reduce_step_value(entry, local))
            return reduced[0]

        stock, meta.sync._fn = meta.sync._fn, sync
        try:
            result = record()
        finally:
            meta.sync._fn = stock
        if not reduced:  # 1.4 forgets to, if the value is also for the epoch
            entry._forward_cache = sync(entry._forward_cache)
            what = f"this Lightning shows each rank's own {portable(meta.name)} in a step. It was reduced"
            note_change(self._fit, what, "steps")
        return result

    def _reduce_step_value(self, entry: Any, local: torch.Tensor) -> torch.Tensor:
        name, reduction = entry.meta.name, name_of_reduction(entry.meta.sync.op)
        nests = [logged for logged in self._fit.trainer._results.values() if isinstance(logged, dict)]
        nest, key = next(((nest, key) for nest in nests for key in nest if nest[key] is entry), ({}, None))
        if not nest:
            return self._step_values.reduce(name, local, reduction)
        # Lightning visits a dict's parts in each process's hash order, so they are filled in when all have come.
        result = self._parts[portable(key)] = local.detach().clone()
        if len(self._parts) == len(nest):
            parts, self._parts = self._parts, {}
            what = f"stock may mix up the parts of the dict {portable(name)}. They were reduced by their names"
            note_change(self._fit, what, "parts")
            for part in sorted(parts):
                parts[part].copy_(self._step_values.reduce(f"{portable(name)}/{part}", parts[part], reduction))
        return result

    def _is_ours(self, entry: Any) -> bool:
        meta, sync, fit = entry.meta, entry.meta.sync, self._fit
        if not entry.is_tensor or meta.enable_graph or sync.rank_zero_only or sync.group is not None:
            return False
        is_of_this_trainer = getattr(sync.fn, "__self__", None) is fit.find(fit.internals.strategy)
        is_plain = is_lightnings(sync.fn, fit.package) and name_of_reduction(sync.op) in REDUCTIONS
        return is_of_this_trainer and is_plain and fit.can_talk

    # After them.

    @override
    def on_batches_done(self) -> None:
        fit, results = self._fit, self._fit.trainer._results
        while self._outdated:
            self._outdated.pop()._computed = None
        if results is not None and fit.can_meet and not self._has_evaluation_met:
            loader = getattr(results, "dataloader_idx", None)
            self._has_evaluation_met = fit.is_evaluating and loader is None
            self._meet(results, BATCHES_DONE if loader is None else FIRST_LOADER_DONE + loader)
            self._may_hooks_log = fit.has_own_hook(*(_HOOKS_OF_EVALUATION if fit.is_evaluating else _HOOKS_OF_TRAINING))

    @override
    def on_evaluation_end(self) -> None:
        self._has_evaluation_met = False

    def _read(self, wrapped: Any, results: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        on_step = args[0] if args else kwargs["on_step"]
        if on_step:
            self._of_others.pop(id(results), None)
            return wrapped(*args, **kwargs)
        if results is self._fit.trainer._results:
            self._compute_in_order(results)
        values = wrapped(*args, **kwargs)
        for label, value in self._of_others.get(id(results), {}).items():
            if is_shown(results, label):
                values["callback"].update({label.name: value, label.epoch_name: value})
                values["log"].update({label.epoch_name: value} if label.to_logger else {})
                values["pbar"].update({label.epoch_name: value.item()} if label.to_bar else {})
        return values

    def _compute_in_order(self, results: Any) -> None:
        """Start the collectives that stock's read would, so that a rank that reads earlier than another still pairs."""
        for label, entry in epoch_entries(results).items():
            if entry._computed is not None or not is_shown(results, label):
                continue
            if self._is_total(entry):
                mine = {label: tally_of_total(entry, label)}
                with_extremes = label.reduction in EXTREMES
                exchanged = exchange(self._fit.ranks, mine, ONE_VALUE, with_extremes, lambda: self._tallies(results))
                self._take(results, exchanged, {label: entry})
            else:
                results._get_cache(entry, on_step=False)

    @override
    def on_decision_due(self) -> None:
        self._answer_for_hooks()

    def _hooks_done(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        fit, results = self._fit, self._fit.trainer._results
        # At a run's end stock lets the other ranks go, however long rank 0's hooks take.
        ends_run = not fit.trains or (fit.is_last_epoch and not fit.is_evaluating)
        if self._have_keys_differed or not ends_run:
            self._answer_for_hooks()
        self._may_hooks_log = False
        self._outdated, self._computed_for_others = self._outdated + self._computed_for_others, []
        result = wrapped(*args, **kwargs)
        if results is not None:
            self._of_past_epoch.update(map(id, epoch_entries(results).values()))
        return result

    def _answer_for_hooks(self) -> None:
        results = self._fit.trainer._results
        if self._may_hooks_log and results is not None and self._fit.can_meet:
            # Read for its collectives. What this rank has itself, torchmetrics too, comes first on every rank.
            results.metrics(on_step=False)
            self._meet(results, HOOKS_DONE)

    def _meet(self, results: Any, point: int) -> None:
        """Exchange all totals, until every rank has reached this point."""
        entries = epoch_entries(results)
        pending = {label: entry for label, entry in entries.items() if entry._computed is None}
        metrics = {label: entry for label, entry in pending.items() if gathers_itself(entry) and point != HOOKS_DONE}
        mine = {**self._tallies(results), **{label: Tally.of(place) for place, label in enumerate(metrics)}}
        with_extremes = any(label.reduction in EXTREMES for label in mine)
        exchanged = exchange(self._fit.ranks, mine, point, with_extremes)
        while exchanged.earliest_point < point:
            exchanged = exchange(self._fit.ranks, mine, point, with_extremes)
        self._forget_totals_of_others(results)
        self._take(results, exchanged, {label: entries[label] for label in mine if label.reduction != METRIC})
        if exchanged.latest_point == point and not exchanged.were_alike:
            self._compute_unlike_metrics(results, metrics, exchanged.tallies)

    def _take(self, results: Any, exchanged: Exchanged, entries: dict[Label, Any]) -> None:
        """Give these entries their reduced values, and keep those of the keys that only other ranks have."""
        fit = self._fit
        for label, entry in entries.items():
            own, tally = entry.value, exchanged.tallies[label]
            note_if_elsewhere(fit, label.name, own.device)
            # Lightning reduces only an entry whose `_computed` is None.
            entry._computed = as_tensor(tally, label.reduction, own.dtype, own.device).reshape(own.shape)
            if label.reduction == "mean" and tally.weight % fit.ranks.size and exchanged.were_alike:
                what = f"the ranks logged {label.name} for unequal numbers of samples. Stock would have rounded those"
                note_change(fit, f"{what}. It was weighed exactly", "sizes")
        if exchanged.were_alike:
            return
        self._have_keys_differed = True
        self._forget_totals_of_others(results)
        totals = {key: tally for key, tally in exchanged.tallies.items() if isinstance(key, Label)}
        own_labels = self._tallies(results)
        for label, tally in totals.items():
            if label not in own_labels and label.is_synced and not label.part and label.reduction != METRIC:
                dtype = torch.float64 if tally.is_double else torch.float32
                self._of_others[id(results)][label] = as_tensor(tally, label.reduction, dtype, fit.device)
        names = first_few(sorted({label.name for label in totals}), 4)
        what = "the ranks' keys, or their order, differed. Stock would have hung or mixed them up"
        note_change(fit, f"{what}. {names} went by name", "keys")

    def _forget_totals_of_others(self, results: Any) -> None:
        """Call it after an exchange in which every rank has given all of its totals."""
        known = self._of_others.get(id(results), {})
        self._of_others[id(results)] = {label: value for label, value in known.items() if label.reduction == METRIC}

    def _compute_unlike_metrics(self, results: Any, metrics: dict[Label, Any], tallies: Tallies) -> None:
        """torchmetrics reduces by position too, so if the ranks' metrics differ, all compute them now in one order."""
        places = {key: tally for key, tally in tallies.items() if isinstance(key, Label) and key.reduction == METRIC}
        if all(place.is_unanimous and place.ranks == self._fit.ranks.size for place in places.values()):
            return
        for name in sorted({label.attribute or label.key for label in places}):
            labels = sorted((label for label in places if name == (label.attribute or label.key)), key=repr)
            own = [metrics[label] for label in labels if label in metrics]
            metric = own[0].value if own else attrgetter(name)(self._fit.module) if labels[0].attribute else None
            value = metric.compute() if metric is not None else None
            for entry in own:
                entry._computed = value
            if not own and torch.is_tensor(value):
                self._of_others[id(results)].update({label: value for label in labels if not label.part})
                self._computed_for_others.append(metric)

    def _is_total(self, entry: Any) -> bool:
        """Return True for a running total that stock would reduce, and that we can."""
        is_synced = entry.meta.sync.should or self._fit.internals.log.forces_sync
        return bool(is_synced and self._is_ours(entry) and entry.value.numel() == 1)

    def _tallies(self, results: Any) -> Tallies:
        return {
            label: tally_of_total(entry, label)
            for label, entry in epoch_entries(results).items()
            if self._is_total(entry) and (entry._computed is None or id(entry) not in self._of_past_epoch)
        }
