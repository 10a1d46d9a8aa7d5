"""RuntimeError: Tensors must be CUDA and dense, or: No backend type associated with device type cpu.

NCCL takes no tensor that is on the CPU. `self.all_gather` hands it one while the module is not on its device, and so
does a metric of torchmetrics that has `compute_on_cpu=True` or is no submodule. We send such a tensor through the
rank's device, and give the result back on the CPU.
"""

from __future__ import annotations

import sys
from typing import Any, Callable

import torch
import torch.distributed as dist

from ..data.nests import copy_of
from ..fit.fit import note_change
from ..fit.listener import override
from ..fit.patch import Patch
from ..patching.targets import Target
from ..patching.versions import Releases
from ..patching.wrapping import Wraps
from ..releases.lightning import Internals, fit_targets
from ..releases.pytorch import takes_cpu_tensors

_devices: list[torch.device] = []  # the last run's, which a metric that is computed after it still needs


class CpuTensors(Patch):
    name = "cpu_tensors"
    repairs = "CPU tensors in all_gather and torchmetrics"
    releases = Releases("1.3")
    also_evaluates = True

    @staticmethod
    @override
    def targets(internals: Internals) -> list[Target]:
        return [*fit_targets(internals), *filter(None, [internals.all_gather])]

    @staticmethod
    @override
    def install(package: str, internals: Internals, wraps: Wraps) -> None:
        assert internals.all_gather, "these releases have one"
        wraps.wrap(internals.all_gather.owner(package), internals.all_gather.name, _all_gather)
        metric_class = getattr(sys.modules.get("torchmetrics"), "Metric", None)
        if hasattr(metric_class, "_sync_dist"):
            wraps.wrap(metric_class, "_sync_dist", _sync_dist)

    @override
    def on_fit_start(self) -> None:
        _devices[:] = [self.fit.device]


def _all_gather(wrapped: Any, strategy: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if strategy is None or not args:
        return wrapped(*args, **kwargs)
    group = args[1] if args[1:] else kwargs.get("group")
    return _through(strategy.root_device, "all_gather", wrapped, group)(*args, **kwargs)


def _sync_dist(wrapped: Any, metric: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if _devices and _devices[0].type != "cpu" and args and callable(args[0]):
        group = kwargs.get("process_group") or metric.process_group
        args = (_through(_devices[0], type(metric).__name__, args[0], group), *args[1:])
    return wrapped(*args, **kwargs)


def _through(device: torch.device, who: str, gather: Callable[..., Any], group: Any) -> Callable[..., Any]:
    def gather_through_device(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        is_on_cpu = torch.is_tensor(tensor) and tensor.device.type == "cpu" and device.type != "cpu"
        if not (is_on_cpu and dist.is_initialized()) or takes_cpu_tensors(group):
            return gather(tensor, *args, **kwargs)
        what = f"{who} was about to gather a tensor on the CPU. Stock would have crashed. It went through {device}"
        note_change("cpu_tensors", what, who)
        return copy_of(gather(tensor.to(device), *args, **kwargs), lambda gathered: gathered.cpu())

    return gather_through_device
