"""RuntimeError: Tensors must be CUDA and dense

`has_len_all_ranks` reduces a loader's length on `model.device`. `trainer.estimated_stepping_batches` gets there from
`configure_optimizers` or `setup`, when the model is still on the CPU, and NCCL refuses the tensor. Reported in
https://github.com/Lightning-AI/pytorch-lightning/issues/12317.

We move the model first. Where the strategy places the model itself, only the length goes to the root device.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch
import wrapt

from ..fit.fit import changes_of, lineage
from ..fit.listener import override
from ..fit.patch import Patch
from ..patching.targets import Target
from ..patching.versions import Releases
from ..patching.wrapping import Wraps
from ..releases.lightning import Internals

_TARGET = Target("utilities.data", "has_len_all_ranks", 3)
_DDP = ("DDPPlugin", "DDPSpawnPlugin", "DDPStrategy", "DDPSpawnStrategy", "DDPFullyShardedNativeStrategy")
_PLACES_THE_MODEL = ("DeepSpeed", "FullySharded", "FSDP")


class _ModelOn(wrapt.ObjectProxy):  # type: ignore[misc, type-arg, unused-ignore]
    """The model, but for the device that it reports."""

    def __init__(self, model: Any, device: torch.device) -> None:
        super().__init__(model)
        self._self_device = device

    @property
    def device(self) -> torch.device:
        return self._self_device


def _placed(strategy: Any, model: Any) -> Any:
    family = lineage(strategy)
    if not isinstance(model, torch.nn.Module) or not any(name in family for name in _DDP) or "TPU" in family:
        return model
    # 1.5 sets a spawn strategy up in the parent, which reduces nothing and must not start CUDA.
    if hasattr(strategy, "mp_queue") and not torch.distributed.is_initialized():
        return model
    root = strategy.root_device
    if model.device != root and getattr(model, "trainer", None) is not None:  # which may be a weak proxy
        changes_of(model.trainer.fit.__self__).note(
            "model_to_device",
            f"a loader's length was about to be reduced on {model.device}. Stock would have crashed. It went to {root}",
        )
    if model.device != root and not any(name in family for name in _PLACES_THE_MODEL):
        strategy.model_to_device()
    return model if model.device == root else _ModelOn(model, root)


def _has_len_all_ranks(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    call = inspect.signature(wrapped).bind(*args, **kwargs)
    if len(call.args) < _TARGET.arity:
        return wrapped(*args, **kwargs)
    loader, strategy, model, *rest = call.args
    return wrapped(loader, strategy, _placed(strategy, model), *rest, **call.kwargs)


class ModelToDevice(Patch):
    name = "model_to_device"
    repairs = '"Tensors must be CUDA and dense"'
    releases = Releases("1.5", "1.8")

    @staticmethod
    @override
    def targets(internals: Internals) -> list[Target]:
        return [_TARGET]

    @staticmethod
    @override
    def install(package: str, internals: Internals, wraps: Wraps) -> None:
        wraps.wrap_everywhere(_TARGET.owner(package), _TARGET.name, _has_len_all_ranks, package)
