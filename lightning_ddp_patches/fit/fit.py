"""A distributed fit, as one rank sees it."""

from __future__ import annotations

import contextlib
import sys
from collections import defaultdict
from operator import attrgetter
from typing import Any, Callable

from torch.nn.parallel import DistributedDataParallel

from ..patching.wrapping import Wrapper, Wraps
from .seams import Method, Seams

# Strategies and plugins that may hold a real DDP wrapper, but treat gradients in their own way.
_FOREIGN = ("DDP2", "RPC", "Sharded", "DeepSpeed", "FSDP", "Bagua", "Horovod", "HPU", "TPU", "XLA", "Apex")

running_fits: dict[int, Fit] = {}  # by `identity`


def identity(trainer: Any) -> int:
    """In a rank that Lightning 1.3 spawns, the trainer is two objects that share their attributes."""
    return id(vars(trainer))


def lineage(value: Any, package: str = "") -> str:
    """The names of a value's classes, or of those among them that `package` defines."""
    return " ".join(base.__name__ for base in type(value).__mro__ if str(base.__module__).startswith(package))


class Fit:
    """Events are Lightning's callback hooks, heard before any callback, and those that `emit` adds."""

    def __init__(self, trainer: Any, package: str, seams: Seams, mode: str, patches: list[str]) -> None:
        self.trainer, self.package, self.seams, self.mode, self.patches = trainer, package, seams, mode, patches
        self.cleanup = contextlib.ExitStack()
        self.wraps = Wraps()
        self.cleanup.callback(self.wraps.undo)
        self._listeners: dict[str, list[Callable[..., object]]] = defaultdict(list)
        self.cleanup.callback(self._listeners.clear)
        self._ambient_exception = sys.exc_info()[0]  # `fit` may itself run in an `except` block

        # Set by patches.
        self.repairs_automatic = self.repairs_manual = self.tolerates_unused = False

    def on(self, event: str, listener: Callable[..., object]) -> None:
        self._listeners[event].append(listener)

    def emit(self, event: str, *args: Any) -> None:
        for listener in self._listeners.get(event, ()):
            listener(*args)

    def find(self, path: str) -> Any:
        return attrgetter(path)(self.trainer)

    def wrap(self, method: Method, wrapper: Wrapper, wraps: Wraps | None = None) -> None:
        (wraps or self.wraps).wrap_method(self.find(method.holder), method.base.name, wrapper)

    @property
    def wrapper(self) -> Any:
        """The DistributedDataParallel, or None."""
        model = self.trainer.model
        model = vars(model).get("_modules", {}).get("_orig_mod", model)  # under torch.compile
        return model if isinstance(model, DistributedDataParallel) else None

    @property
    def module(self) -> Any:
        trainer = self.trainer
        return trainer.lightning_module if hasattr(type(trainer), "lightning_module") else trainer.get_model()

    @property
    def is_automatic(self) -> bool:
        return bool(self.find(self.seams.automatic).automatic_optimization)

    @property
    def is_interrupted(self) -> bool:
        """Early releases call `on_train_end` on a rank that is leaving by an exception, too."""
        return bool(self.trainer.interrupted) or sys.exc_info()[0] is not self._ambient_exception

    def optimizers(self) -> list[Any]:
        return [unwrap_optimizer(optimizer) for optimizer in self.trainer.optimizers]

    def why_foreign(self) -> str | None:
        """Why this fit's gradients are none of our business, if they are not."""
        strategy = self.find(self.seams.strategy)
        if self.wrapper is None:
            return f"{type(strategy).__name__} does not use torch's DistributedDataParallel"
        for part in (strategy, getattr(strategy, "ddp_plugin", None), self.find(self.seams.precision)):
            if any(mark in lineage(part, self.package) for mark in _FOREIGN):
                return f"{type(part).__name__} handles gradients in its own way"
        return None


def unwrap_optimizer(optimizer: Any) -> Any:
    return optimizer._optimizer if "LightningOptimizer" in lineage(optimizer) else optimizer
