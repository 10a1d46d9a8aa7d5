"""Before Lightning 1.4, which reduces a value over the ranks as it is logged, and keeps each until the epoch ends.

We let it keep the rank's own values, and overwrite them just before it takes the epoch's mean.
"""

from __future__ import annotations

import zlib
from typing import Any, NamedTuple

import torch

from ...fit.fit import Fit, is_lightnings
from ...fit.listener import FitListener, override
from ...ranks.exchange import Tallies, Tally, exchange, portable
from ..logbook import arguments_of, as_number, batch_size_of, name_of_reduction
from .reducing import BATCHES_DONE, EXTREMES, REDUCTIONS, as_tensor, note_change, note_if_elsewhere
from .step_values import StepValues


class _Label(NamedTuple):
    name: str
    loader: int
    over_steps: str
    over_ranks: str
    is_also_for_step: bool


class _Value(NamedTuple):
    own: torch.Tensor
    kept: torch.Tensor  # by Lightning
    batch_size: int


class KeptValues(FitListener):
    def __init__(self, fit: Fit, step_values: StepValues) -> None:
        self._fit, self._step_values = fit, step_values
        self._ledgers: list[dict[_Label, list[_Value]]] = [{}]  # an evaluation's lies on top of training's
        self._batch: tuple[int, int] | None = None  # its size and its loader
        self._order = 0  # a digest of the keys, as they came

    @override
    def on_fit_start(self) -> None:
        self._fit.wrap_target(self._fit.internals.log.record, self._record)

    @override
    def on_batch(self, batch: Any, loader: int) -> None:
        self._batch = (0 if self._fit.is_standing_by else batch_size_of(batch, self._fit), loader)

    @override
    def on_evaluation_start(self) -> None:
        self._ledgers[1:], self._batch = [{}], None

    @override
    def on_evaluation_end(self) -> None:
        del self._ledgers[1:]

    def _record(self, wrapped: Any, results: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        fit = self._fit
        if results is not fit.module._results or not fit.can_talk:
            return wrapped(*args, **kwargs)
        given = arguments_of(wrapped, args, kwargs)
        value, over_ranks = given["value"], name_of_reduction(given["sync_dist_op"])
        is_plain = given["sync_dist_group"] is None and not given["enable_graph"] and over_ranks in REDUCTIONS
        is_scalar = value.numel() == 1 if torch.is_tensor(value) else as_number(value) is not None
        if not (given["sync_dist"] and is_plain and is_scalar and is_lightnings(given.get("sync_fn"), fit.package)):
            return wrapped(*args, **kwargs)
        own = torch.as_tensor(value, device=getattr(value, "device", fit.device)).detach()
        own = own.clone() if own.is_floating_point() else own.float()
        over_steps = name_of_reduction(given["reduce_fx"])
        # Lightning would keep a copy that we cannot reach.
        is_reachable = own.device.type == "cpu" or not getattr(fit.trainer, "move_metrics_to_cpu", False)
        waits = self._batch and given["on_epoch"] and over_steps in REDUCTIONS and is_reachable and fit.can_meet
        kept = own if waits and not given["on_step"] else self._step_values.reduce(given["name"], own, over_ranks)
        if waits and self._batch:
            label = _Label(portable(given["name"]), self._batch[1], over_steps, over_ranks, bool(given["on_step"]))
            self._ledgers[-1].setdefault(label, []).append(_Value(own, kept, self._batch[0]))
            self._order = zlib.crc32(label.name.encode(), self._order)
            note_if_elsewhere(fit, given["name"], own.device)
        return wrapped(**{**given, "value": kept, "sync_dist": False})

    @override
    def on_batches_done(self) -> None:
        fit, ledger = self._fit, self._ledgers[-1]
        self._ledgers[-1], self._batch = {}, None
        if not fit.can_meet:
            return
        merged = self._exchange(ledger)
        for label in sorted(_Label(*key[1:]) for key in merged if key[0] == "value"):
            sizes, value = merged[("sizes", *label)], _combined(label, merged[("value", *label)])
            is_alike = sizes.ranks == fit.ranks.size and sizes.is_unanimous
            if not (is_alike and merged["order",].is_unanimous):
                what = f"the ranks logged {label.name} in different batches. Stock would have hung or got it wrong"
                note_change(fit, f"{what}. It was reduced by its name, and weighed by the ranks' samples", label.name)
            if label not in ledger:
                self._show_of_others(label, value)
            elif not is_alike:
                _fill(ledger[label], value, label.over_steps)
            elif not label.is_also_for_step:
                self._reduce_step_by_step(ledger[label], label.over_ranks)

    def _exchange(self, ledger: dict[_Label, list[_Value]]) -> Tallies:
        mine: Tallies = {("order",): Tally.of(self._order)}
        self._order = 0
        for label, values in ledger.items():
            mine[("value", *label)] = _tally_of(label, values)
            mine[("sizes", *label)] = Tally.of(zlib.crc32(repr([value.batch_size for value in values]).encode()))
        with_extremes = any(label.over_steps in EXTREMES or label.over_ranks in EXTREMES for label in ledger)
        while True:
            exchanged = exchange(self._fit.ranks, mine, BATCHES_DONE, with_extremes)
            if exchanged.earliest_point == BATCHES_DONE:
                return exchanged.tallies

    def _reduce_step_by_step(self, values: list[_Value], over_ranks: str) -> None:
        """Every rank has the same batches, so stock's result is right, and it keeps its bits."""
        ranks, stacked = self._fit.ranks, torch.stack([value.own.reshape(()) for value in values])
        operation = getattr(torch.distributed.ReduceOp, "SUM" if over_ranks == "mean" else over_ranks.upper())
        stacked = ranks.all_reduce(stacked, operation)
        for value, reduced in zip(values, stacked / ranks.size if over_ranks == "mean" else stacked):
            value.kept.copy_(reduced)

    def _show_of_others(self, label: _Label, value: torch.Tensor) -> None:
        fit = self._fit
        loaders = fit.trainer.test_dataloaders if fit.trainer.testing else fit.trainer.val_dataloaders
        suffix = f"/dataloader_idx_{label.loader}" if self._ledgers[1:] and len(loaders or ()) > 1 else ""
        for name in {label.name, label.name + "_epoch" * label.is_also_for_step}:
            fit.find(fit.internals.log.connector).callback_metrics[name + suffix] = value.to(fit.device)


def _tally_of(label: _Label, values: list[_Value]) -> Tally:
    values = [value for value in values if value.batch_size] or values  # a repeated batch does not count
    own = torch.stack([value.own.reshape(()).double() for value in values]).cpu()
    if label.over_steps != "mean":
        return Tally.of(float(getattr(torch, label.over_steps)(own)))
    sizes = torch.tensor([value.batch_size for value in values], dtype=torch.float64)
    return Tally.of(float(own @ sizes / (sizes.sum() or 1)), float(sizes.sum()) if label.over_ranks == "mean" else 1.0)


def _combined(label: _Label, tally: Tally) -> torch.Tensor:
    reduction = label.over_steps if label.over_steps in EXTREMES else label.over_ranks
    return as_tensor(tally, reduction, torch.float32, "cpu")


def _fill(values: list[_Value], result: torch.Tensor, over_steps: str) -> None:
    """Overwrite what Lightning has kept, so that its reduction over the steps gives `result`."""
    for index, value in enumerate(values):
        value.kept.fill_(0 if over_steps == "sum" and index else float(result))
