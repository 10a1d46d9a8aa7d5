"""Reads the entries of Lightning's collection of results, from 1.4 on. Each has a key's running total, or a metric."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ...ranks.exchange import Tally, portable
from ..logbook import name_of_reduction

METRIC = "metric"


class Label(NamedTuple):
    """All that a rank needs to show a value that it did not log."""

    key: str
    part: str  # of a dict that was logged
    reduction: str  # or METRIC, for one of torchmetrics
    name: str
    epoch_name: str
    loader: int | None
    to_logger: bool
    to_bar: bool
    is_synced: bool
    attribute: str | None  # of the module, that holds the metric


def epoch_entries(results: Any) -> dict[Label, Any]:
    """Return the entries that have a value for this epoch, in the order in which Lightning reads them."""
    entries = {}
    for key, logged in results.items():
        for part, entry in logged.items() if isinstance(logged, dict) else [("", logged)]:
            if hasattr(entry, "meta") and entry.meta.on_epoch and not entry.has_reset:
                entries[_label_of(results, key, str(part), entry)] = entry
    return entries


def is_shown(results: Any, label: Label) -> bool:
    """Return True if a read now gives this entry. From 1.6 it gives those of one loader."""
    return getattr(results, "dataloader_idx", label.loader) == label.loader


def gathers_itself(entry: Any) -> bool:
    """Return True for a metric of torchmetrics whose `compute` is a collective of all ranks."""
    if entry.is_tensor or entry.meta.sync.rank_zero_only:
        return False
    return bool(getattr(entry.value, "_to_sync", True) and entry.value.process_group is None)


def tally_of_total(entry: Any, label: Label) -> Tally:
    total, weight = float(entry.value), float(entry.cumulated_batch_size) if label.reduction == "mean" else 1.0
    return Tally(total, weight, total, total, is_double=entry.value.dtype == torch.float64)


def _label_of(results: Any, key: str, part: str, entry: Any) -> Label:
    meta = entry.meta
    reduction = name_of_reduction(meta.sync.op) if entry.is_tensor else METRIC
    name, epoch_name = map(portable, results._forked_name(entry, False))
    flags = (bool(meta.logger), bool(meta.prog_bar), bool(meta.sync.should))
    return Label(portable(key), part, reduction, name, epoch_name, meta.dataloader_idx, *flags, meta.metric_attribute)
