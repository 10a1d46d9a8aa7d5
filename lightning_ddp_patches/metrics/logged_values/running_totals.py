"""From Lightning 1.4, which keeps a running total for each key and reduces it when it is first read.

Any rank may read early, as rank 0's progress bar does. So a rank at one of the loop's fixed points keeps
answering until every rank has reached that point.
"""

from __future__ import annotations

import zlib
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from ...fit.fit import Fit, is_lightnings
from ...patching.messages import first_few
from ...ranks.positions import Answer
from ...ranks.tallies import Tallies, Tally, portable
from ...releases.pytorch import never_compiled
from ..logbook import name_of_reduction
from .reducing import REDUCTIONS, EpochValues, as_tensor
from .step_values import StepValues

# Points of an epoch's end, in order: an early read, the end of each loader (1 to 199), of all batches, of the hooks.
_READ, _BATCHES_DONE, _HOOKS_DONE = 0, 200, 201
_BEFORE_LIGHTNING_COMPUTES = (_READ, _HOOKS_DONE)


class _Label(NamedTuple):
    """All that a rank needs to show a value that it did not log."""

    key: str
    part: str  # of a dict that was logged
    reduction: str  # or "metric", for one of torchmetrics
    name: str
    epoch_name: str
    loader: int | None
    to_logger: bool
    to_bar: bool
    is_synced: bool
    attribute: str | None


class _PlaceOfMetric(NamedTuple):
    """The key of its place in the order in which a rank would compute its metrics."""

    name: str


class RunningTotals:
    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._step_values, self._epoch_values = StepValues(fit), EpochValues(fit)
        self._of_others: dict[int, dict[_Label, torch.Tensor]] = {}  # by collection
        self._computed_for_others: list[Any] = []  # metrics, which Lightning resets only where they were logged
        self._outdated: list[Any] = []  # those of an epoch that has ended
        self._of_past_epoch: set[int] = set()  # ids of totals. A rank that logs nothing never has them reset
        self._parts: dict[str, torch.Tensor] = {}  # of a dict that is being logged
        self._is_reading = False
        self._is_awaited = False  # by a rank that was at a later point when they last met

    def start(self) -> None:
        fit, internals = self._fit, self._fit.internals.log
        assert internals.read, "these releases have one"
        fit.wrap_target(internals.record, never_compiled(self._record))
        fit.wrap_target(internals.read, self._read)
        fit.wrap(internals.reductions[0], self._batches_done)
        fit.wrap(internals.reductions[1], self._hooks_done)

    def _record(self, wrapped: Any, metric: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        meta = metric.meta
        self._of_past_epoch.discard(id(metric))
        if meta.on_epoch and (meta.sync.should or self._fit.internals.log.forces_sync or not metric.is_tensor):
            self._epoch_values.note_logged()
        if not (meta.on_step and meta.sync.should and self._is_ours(metric)) or not args or args[0].numel() != 1:
            return wrapped(*args, **kwargs)
        reduced: list[torch.Tensor] = []

        def sync(local: torch.Tensor) -> torch.Tensor:
            reduced.append(self._reduce_step_value(metric, local))
            return reduced[0]

        stock, meta.sync._fn = meta.sync._fn, sync
        try:
            result = wrapped(*args, **kwargs)
        finally:
            meta.sync._fn = stock
        if not reduced:  # 1.4 forgets to, if the value is also for the epoch
            metric._forward_cache = sync(metric._forward_cache)
            self._note(f"{portable(meta.name)} was reduced in each step", "steps")
        return result

    def _reduce_step_value(self, metric: Any, local: torch.Tensor) -> torch.Tensor:
        name, reduction = metric.meta.name, name_of_reduction(metric.meta.sync.op)
        nests = [each for each in self._fit.trainer._results.values() if isinstance(each, dict)]
        nest, key = next(((nest, key) for nest in nests for key in nest if nest[key] is metric), ({}, None))
        if not nest:
            return self._step_values.reduce(name, local, reduction)
        # Lightning visits a dict's parts in each process's hash order, so they are filled in when all have come.
        result = self._parts[portable(key)] = local.detach().clone()
        if len(self._parts) == len(nest):
            parts, self._parts = self._parts, {}
            self._note(f"the parts of {portable(name)} were reduced by their names", "parts")
            for part in sorted(parts):
                parts[part].copy_(self._step_values.reduce(f"{portable(name)}/{part}", parts[part], reduction))
        return result

    def _is_ours(self, metric: Any) -> bool:
        meta, sync, fit = metric.meta, metric.meta.sync, self._fit
        if not metric.is_tensor or meta.enable_graph or sync.rank_zero_only or sync.group is not None:
            return False
        is_of_this_trainer = getattr(sync.fn, "__self__", None) is fit.find(fit.internals.strategy)
        return (
            is_of_this_trainer
            and is_lightnings(sync.fn, fit.package)
            and name_of_reduction(sync.op) in REDUCTIONS
            and fit.can_talk
        )

    def _batches_done(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        while self._outdated:
            self._outdated.pop()._computed = None
        result, results = wrapped(*args, **kwargs), self._fit.trainer._results
        if results is not None:
            loader = getattr(results, "dataloader_idx", None)
            self._reduce(results, _BATCHES_DONE if loader is None else min(1 + loader, _BATCHES_DONE))
        return result

    def _hooks_done(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        results = self._fit.trainer._results
        if results is not None:
            self._reduce(results, _HOOKS_DONE)
            self._of_past_epoch.update(map(id, self._totals(results).values()))
        self._outdated, self._computed_for_others = self._outdated + self._computed_for_others, []
        return wrapped(*args, **kwargs)

    def _read(self, wrapped: Any, results: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        on_step = args[0] if args else kwargs["on_step"]
        if on_step or self._is_reading or results is not self._fit.trainer._results:
            if on_step and self._of_others:
                self._of_others.pop(id(results), None)
            return wrapped(*args, **kwargs)
        if any(each._computed is None for each in self._totals(results).values()):
            self._reduce(results, _READ)
        values = wrapped(*args, **kwargs)
        loader = getattr(results, "dataloader_idx", NotImplemented)
        for label, value in self._of_others.get(id(results), {}).items():
            if loader in (label.loader, NotImplemented):
                values["callback"].update({label.name: value, label.epoch_name: value})
                values["log"].update({label.epoch_name: value} if label.to_logger else {})
                values["pbar"].update({label.epoch_name: value.item()} if label.to_bar else {})
        return values

    def _reduce(self, results: Any, point: int) -> None:
        if point != _READ:
            self._fit.coordinator.leave_batches()
        is_after_batches = point not in _BEFORE_LIGHTNING_COMPUTES
        must_come = self._is_awaited or (is_after_batches and self._epoch_values.are_expected(results.training))
        while self._meet(results, point, must_come):
            must_come = True

    def _meet(self, results: Any, point: int, must_come: bool) -> bool:
        """One question. Returns whether some rank has yet to reach this point."""
        totals = self._totals(results)
        pending = {label for label, each in totals.items() if each._computed is None}
        metrics = {} if point in _BEFORE_LIGHTNING_COMPUTES else self._metrics(results)
        if not (pending or must_come or (metrics and self._fit.in_lockstep)):
            return False
        if point in _BEFORE_LIGHTNING_COMPUTES:
            self._compute_the_rest(results, totals)
        mine: Tallies = {label: _tally_of(each, label) for label, each in totals.items()}
        mine.update(dict.fromkeys(metrics, Tally.of(0)))
        order = dict.fromkeys(label.attribute or label.key for label in metrics)
        mine.update({_PlaceOfMetric(name): Tally.of(place) for place, name in enumerate(order)})
        mine["keys"] = Tally.of(zlib.crc32(repr([*totals, *metrics]).encode()))
        mine["sizes"] = Tally.of(zlib.crc32(repr([mine[label].weight for label in totals]).encode()))
        answer = self._epoch_values.ask({**mine, "point": Tally.of(point)}, results.training, has_own=bool(pending))

        tallies = {key: each for key, each in answer.tallies.items() if isinstance(key, _Label)}
        for label in totals if answer.all_came else pending:
            own = totals[label].value
            reduced = as_tensor(tallies[label], label.reduction, own.dtype, own.device)
            totals[label]._computed = reduced.reshape(own.shape)
        self._note_if_changed(answer, sorted({label.name for label in tallies}))
        points = answer.tallies["point"]
        self._is_awaited = answer.all_came and points.highest > point
        if not answer.all_came:
            return False
        self._show_those_of_others(results, totals, tallies)
        places = [each for key, each in answer.tallies.items() if isinstance(key, _PlaceOfMetric)]
        if points.is_unanimous and not all(each.ranks == points.ranks and each.is_unanimous for each in places):
            self._compute_unlike_metrics(results, metrics, tallies)
        if points.lowest == _READ and point not in _BEFORE_LIGHTNING_COMPUTES:
            self._compute_the_rest(results, totals)
        return points.lowest < point

    def _note_if_changed(self, answer: Answer, names: list[str]) -> None:
        if names and not (answer.all_came and answer.tallies["keys"].is_unanimous):
            self._note(f"the ranks' keys or their order differed, and {first_few(names, 4)} went by name", "keys")
        elif not answer.tallies["sizes"].is_unanimous:
            self._note(f"the ranks' unequal numbers of samples were weighed in {first_few(names, 4)}", "sizes")

    def _note(self, what: str, kind: str) -> None:
        self._fit.changes.note("logged_values", what, kind)

    def _compute_the_rest(self, results: Any, totals: dict[_Label, Any]) -> None:
        """Collectives of torchmetrics, say. A rank that reads starts them, and could not answer us until they end."""
        for each in totals.values():
            each._computed = each.value if each._computed is None else each._computed
        self._is_reading = True
        try:
            results.metrics(False)
        finally:
            self._is_reading = False

    def _show_those_of_others(self, results: Any, totals: dict[_Label, Any], tallies: Tallies) -> None:
        of_others = self._of_others.setdefault(id(results), {})
        for label in [label for label in of_others if label.reduction != "metric"]:
            del of_others[label]
        for label, tally in tallies.items():
            if label not in totals and label.is_synced and not label.part and label.reduction != "metric":
                dtype = torch.float64 if tally.is_double else torch.float32
                of_others[label] = as_tensor(tally, label.reduction, dtype, self._fit.device)

    def _compute_unlike_metrics(self, results: Any, metrics: dict[_Label, Any], tallies: Tallies) -> None:
        """torchmetrics reduces by position too, so if the ranks' keys differ, all compute them now in one order."""
        labels = sorted((label for label in tallies if label.reduction == "metric"), key=repr)
        for name in sorted({label.attribute or label.key for label in labels}):
            those = [label for label in labels if name == (label.attribute or label.key)]
            own = [metrics[label] for label in those if label in metrics]
            metric = own[0].value if own else attrgetter(name)(self._fit.module) if those[0].attribute else None
            value = metric.compute() if metric is not None else None
            for each in own:
                each._computed = value
            if not own and torch.is_tensor(value):
                self._of_others[id(results)].update({label: value for label in those if not label.part})
                self._computed_for_others.append(metric)

    def _totals(self, results: Any) -> dict[_Label, Any]:
        forces_sync = self._fit.internals.log.forces_sync
        return {
            _label_of(results, key, part, each): each
            for key, part, each in _epoch_entries(results)
            if (each.meta.sync.should or forces_sync) and self._is_ours(each) and each.value.numel() == 1
            if each._computed is None or id(each) not in self._of_past_epoch
        }

    def _metrics(self, results: Any) -> dict[_Label, Any]:
        return {
            _label_of(results, key, part, each): each
            for key, part, each in _epoch_entries(results)
            if not each.is_tensor and each._computed is None and _reduces_itself(each)
        }


def _epoch_entries(results: Any) -> list[tuple[str, str, Any]]:
    nests = [(key, each if isinstance(each, dict) else {"": each}) for key, each in results.items()]
    entries = [(key, str(part), each) for key, nest in nests for part, each in nest.items() if hasattr(each, "meta")]
    return [(key, part, each) for key, part, each in entries if each.meta.on_epoch and not each.has_reset]


def _reduces_itself(entry: Any) -> bool:
    return (
        not entry.meta.sync.rank_zero_only
        and getattr(entry.value, "_to_sync", True)
        and entry.value.process_group is None
    )


def _label_of(results: Any, key: str, part: str, entry: Any) -> _Label:
    meta = entry.meta
    reduction = name_of_reduction(meta.sync.op) if entry.is_tensor else "metric"
    name, epoch_name = map(portable, results._forked_name(entry, False))
    flags = (bool(meta.logger), bool(meta.prog_bar), bool(meta.sync.should))
    return _Label(portable(key), part, reduction, name, epoch_name, meta.dataloader_idx, *flags, meta.metric_attribute)


def _tally_of(entry: Any, label: _Label) -> Tally:
    total, weight = float(entry.value), float(entry.cumulated_batch_size) if label.reduction == "mean" else 1.0
    return Tally(total, weight, total, total, is_double=entry.value.dtype == torch.float64)
