"""torchmetrics gathers a state that is a list item by item, which aborts or hangs if the ranks' lengths differ."""

from __future__ import annotations

import itertools
import sys
from typing import Any

import torch

from ..fit.fit import Fit
from ..patching.wrapping import Wraps
from .loader_requests import changed

_UNEQUAL = "has lists of unequal length on the ranks, on which torchmetrics hangs. They were gathered whole"


def gather_uneven_lists(fit: Fit, wraps: Wraps) -> None:
    def sync(wrapped: Any, metric: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        lists = {name: getattr(metric, name) for name in metric._reductions if isinstance(getattr(metric, name), list)}
        has_own_group = metric.process_group is not None or kwargs.get("process_group") is not None or args[1:]
        if not lists or has_own_group or not fit.can_talk:
            return wrapped(*args, **kwargs)
        lengths = [_gathers_of(items, metric._reductions[name]) for name, items in lists.items()]
        if fit.ranks.are_equal(lengths):
            return wrapped(*args, **kwargs)
        fit.changes.note("exact_evaluation", f"{type(metric).__name__} {_UNEQUAL}", "lists")
        others = {name: reduction for name, reduction in metric._reductions.items() if name not in lists}
        with changed(metric, "_reductions", others):
            wrapped(*args, **kwargs)
        for name, items in lists.items():
            reduction, everyones = metric._reductions[name], _of_all_ranks(items, fit)
            setattr(metric, name, reduction(everyones) if reduction and everyones else everyones)
        return None

    for module in ("torchmetrics", f"{fit.package}.metrics"):  # Lightning had its own until 1.2
        metric_class = getattr(sys.modules.get(module), "Metric", None)
        if metric_class and "_sync_dist" in vars(metric_class):
            wraps.wrap(metric_class, "_sync_dist", sync)


def _gathers_of(items: list[Any], reduction: Any) -> int:
    is_joined_first = getattr(reduction, "__name__", "") == "dim_zero_cat" and _joins_lists()
    return min(len(items), 1) if is_joined_first else len(items)


def _joins_lists() -> bool:
    return hasattr(getattr(sys.modules.get("torchmetrics"), "Metric", None), "sync_context")  # from 0.4


def _of_all_ranks(items: list[Any], fit: Fit) -> list[Any]:
    """Return them in torchmetrics' order: each rank's first, then each rank's second."""
    of_ranks = fit.ranks.gather([item.detach().cpu().clone() if torch.is_tensor(item) else item for item in items])
    found = [item for one_round in itertools.zip_longest(*of_ranks) for item in one_round if item is not None]
    return [item.to(fit.device) if torch.is_tensor(item) else item for item in found]
