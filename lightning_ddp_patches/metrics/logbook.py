"""When each key was last logged on this rank, and how its values are to be combined."""

from __future__ import annotations

import inspect
import numbers
import re
import sys
from typing import Any, NamedTuple

import torch

from ..fit.fit import Fit
from ..fit.listener import FitListener, override
from ..ranks.exchange import Tally
from ..releases.pytorch import never_compiled

_DECORATIONS = re.compile(r"(_step|_epoch)?(/dataloader_idx_(\d+))?$")


class Entry(NamedTuple):
    moment: tuple[int, int] = (-1, -1)  # ranks that logged it for the same decision have the same
    weight: Any = 1  # the samples behind the epoch's value
    reduction: str = "mean"
    is_rank_zeros: bool = False  # it was logged with `rank_zero_only`
    summary: Any = None  # the value, if it was logged outside a step and without `sync_dist`


def as_number(value: Any) -> float | None:
    if torch.is_tensor(value):
        return float(value) if value.numel() == 1 and not value.is_complex() else None
    return float(value) if isinstance(value, numbers.Real) else None


def tally_of(value: Any, weight: float = 1.0) -> Tally:
    return Tally.of(float(value), weight, is_double=getattr(value, "dtype", None) is torch.float64)


def name_of_reduction(function: Any) -> str:
    name = str(getattr(function, "__name__", function)).lower()
    return "mean" if name == "avg" else name


def arguments_of(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    call = inspect.signature(function).bind(*args, **kwargs)
    call.apply_defaults()
    return dict(call.arguments)


def batch_size_of(batch: Any, fit: Fit) -> int:
    """Return the size that Lightning finds before 1.4."""
    try:
        return int(fit.internals.log.record.owner(fit.package).unpack_batch_size(batch))
    except (RecursionError, TypeError):
        return 1


class LogBook(FitListener):
    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._entries: dict[tuple[str, int], Entry] = {}  # by name and loader
        self._batch_size, self._loader = 1, 0
        self._is_open = False

    def open(self) -> None:
        fit = self._fit
        if not self._is_open:
            self._is_open = True
            record = self._record_value if fit.internals.log.keeps_every_value else self._record_total
            fit.wrap_target(fit.internals.log.record, never_compiled(record))
            fit.add_listeners(self)

    def entry(self, key: str) -> Entry | None:
        """Return the entry for a key of `callback_metrics`, or None if `self.log` has not put it there."""
        decorations = _DECORATIONS.search(key)
        assert decorations, "every part of the pattern is optional"
        suffix, loader = decorations.group(1) or "", int(decorations.group(3) or 0)
        name = key[: decorations.start()]
        if (name + suffix, loader) in self._entries:
            return self._entries[name + suffix, loader]
        entry = self._entries.get((name, loader))
        return entry._replace(weight=1) if entry and suffix == "_step" else entry

    @override
    def on_evaluation_end(self) -> None:
        self._loader = 0

    @override
    def on_batch(self, batch: Any, loader: int) -> None:
        if self._fit.internals.log.keeps_every_value:
            self._batch_size, self._loader = batch_size_of(batch, self._fit), loader
        else:
            self._fit.stop_telling(self.on_batch)

    def _moment(self, is_of_epoch: bool) -> tuple[int, int]:
        fit = self._fit
        if not fit.in_lockstep:  # then the ranks share only their count of steps. This sorts after all earlier moments
            return sys.maxsize, fit.trainer.global_step
        is_of_batch = fit.batch_index is not None and (fit.is_evaluating or not is_of_epoch)
        return fit.epoch, (fit.batch_index or 0) if is_of_batch else -1

    def _record_total(self, wrapped: Any, total: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result, meta = wrapped(*args, **kwargs), total.meta
        if total.is_tensor and not self._fit.is_standing_by:
            is_synced = meta.sync.should or (meta.on_epoch and self._fit.internals.log.forces_sync)
            loader = meta.dataloader_idx if getattr(meta, "add_dataloader_idx", True) else None  # as its key shows
            self._entries[meta.name, loader or 0] = Entry(
                self._moment(meta.on_epoch),
                weight=getattr(total, "cumulated_batch_size", 1) if meta.on_epoch else 1,
                reduction="mean" if is_synced else name_of_reduction(meta.reduce_fx),
                is_rank_zeros=bool(getattr(meta.sync, "rank_zero_only", False)),
                summary=args[0].detach() if args and "epoch_end" in meta.fx and not meta.sync.should else None,
            )
        return result

    def _record_value(self, wrapped: Any, results: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if results is self._fit.module._results and not self._fit.is_standing_by:
            given = arguments_of(wrapped, args, kwargs)
            is_of_epoch, module = given["on_epoch"], self._fit.module
            is_summary = "epoch_end" in f"{module._current_fx_name}{getattr(module, '_current_hook_fx_name', '')}"
            key, moment = (given["name"], 0 if is_summary else self._loader), self._moment(is_of_epoch)
            earlier = self._entries.get(key, Entry())
            is_weighted = is_of_epoch and not is_summary
            self._entries[key] = Entry(
                moment,
                weight=self._batch_size + earlier.weight * (earlier.moment == moment) if is_weighted else 1,
                reduction="mean" if given["sync_dist"] else name_of_reduction(given["reduce_fx"]),
                summary=as_number(given["value"]) if is_summary and not given["sync_dist"] else None,
            )
        return wrapped(*args, **kwargs)
