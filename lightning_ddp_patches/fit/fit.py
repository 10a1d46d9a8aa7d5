"""A distributed fit, as one rank sees it. A call of `validate`, `test` or `predict` is a fit that does not train."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import weakref
from collections import Counter
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..patching.messages import PREFIX
from ..patching.settings import FULL_ENGINE, Settings
from ..patching.targets import Method, Target
from ..patching.wrapping import Wrapper, Wraps
from ..ranks.coordinator import Coordinator
from ..ranks.mailbox import Mailbox
from ..releases.lightning import Internals, module_of, world_size_of
from ..releases.pytorch import is_joining, store_of
from .changes import Changes
from .listener import FitListener, all_of

if TYPE_CHECKING:
    from ..gradients.engines.autograd_hook import Driver

# Strategies and plugins that may hold a real DDP wrapper, but treat gradients in their own way.
_FOREIGN = ("DDP2", "RPC", "Sharded", "DeepSpeed", "FSDP", "Bagua", "Horovod", "HPU", "TPU", "XLA", "Apex")
_SHARDED = ("Sharded", "DeepSpeed", "FSDP")

running_fits: dict[int, Fit] = {}  # by `identity`
_changes_before_fit: weakref.WeakKeyDictionary[Any, Changes] = weakref.WeakKeyDictionary()  # by trainer
_mailboxes: weakref.WeakKeyDictionary[Any, Counter[str]] = weakref.WeakKeyDictionary()  # so far, by group and name


def identity(trainer: Any) -> int:
    """In a rank that Lightning 1.3 spawns, the trainer is two objects that share their attributes."""
    return id(vars(trainer))


def hook_call(instance: Any, args: tuple[Any, ...]) -> tuple[Any, Any, tuple[Any, ...]]:
    """The trainer, the hook's name and its arguments. Lightning's caller of hooks is a method or a function."""
    call = args if instance is None else (instance, *args)
    return (call[0], call[1], call[2:]) if len(call) > 1 else (None, None, ())


def lineage(value: Any, package: str = "") -> str:
    """The names of a value's classes, or of those among them that `package` defines."""
    return " ".join(base.__name__ for base in type(value).__mro__ if str(base.__module__).startswith(package))


def is_a(value: Any, name: str, package: str) -> bool:
    """For a class of Lightning's, whose module differs between releases."""
    return name in lineage(value, package).split()


def is_lightnings(function: Any, package: str) -> bool:
    """And not the user's override. One that is absent counts as Lightning's."""
    return function is None or str(getattr(function, "__module__", "")).startswith(package)


class Setup(NamedTuple):
    """What is the same for every run of one Lightning package."""

    package: str
    internals: Internals
    settings: Settings
    patches: list[str]  # that are applied
    patches_when_on: list[str]  # the same, but in an audit those that would be


class Fit:
    coordinator: Coordinator  # once the ranks have met

    def __init__(self, trainer: Any, setup: Setup, trains: bool) -> None:
        self.package, self.internals, settings, self.patches, self.patches_when_on = setup
        self.trainer, self.trains, self.mode = trainer, trains, settings.mode
        self.may_raise = settings.mode in ("strict", "audit")  # where `on` warns
        self.changes = _changes_before_fit.pop(trainer, Changes())
        self.left_stock: str | None = None  # why no patch acts in it
        self.used_full_engine = False
        self.has_no_loss = False  # in this batch, for a reason that a patch has noted
        self.wants_full_engine = FULL_ENGINE in settings.enabled
        self.has_met: bool | None = None  # None until the ranks have tried to
        self._home = (os.getpid(), threading.get_ident())
        # Lightning finds these anew each time, which is too slow for every step.
        self.module, self._has_automatic = module_of(trainer), self.find(self.internals.automatic)
        self._find_schedulers = attrgetter(self.internals.log.schedulers)
        self.listeners: list[FitListener] = []  # none until the ranks have met
        self.tell = FitListener()
        self._done: set[Callable[..., None]] = set()
        self.driver: Driver | None = None  # while an engine is installed
        self.is_evaluating = False
        # Ranks may be at different batches on purpose, as when each accumulates to a budget of its own. Their
        # epochs then end apart, and a question that is put there would only cost time.
        self.in_lockstep = True
        self.cleanup = contextlib.ExitStack()
        self.wraps = Wraps()
        self._ambient_exception = sys.exc_info()[0]  # `fit` may itself run in an `except` block

    def __enter__(self) -> Fit:
        running_fits[identity(self.trainer)] = self
        return self

    def __exit__(self, *_: Any) -> None:
        del running_fits[identity(self.trainer)]
        self.cleanup.close()
        self.wraps.undo()
        # They hold this fit, and a cycle would hold the model.
        self.listeners, self.tell, self._done = [], FitListener(), set()

    def add_listeners(self, *listeners: FitListener) -> None:
        self.listeners += listeners
        self.tell = all_of(self.listeners, self._done)

    def stop_telling(self, *methods: Callable[..., None]) -> None:
        """For a listener's methods that have no more to do. Each call shows in a step that is bound by the host."""
        self._done.update(methods)
        self.add_listeners()

    def log(self, line: str) -> None:
        """On rank 0, as Lightning does."""
        sys.modules[f"{self.package}.utilities"].rank_zero_info(PREFIX + line)

    def mailbox(self, name: str) -> Mailbox | None:
        """One for this run. Every rank has to ask for it."""
        group = dist.distributed_c10d._get_default_group()
        store, runs = store_of(group), _mailboxes.setdefault(group, Counter())
        runs[name] += 1
        return None if store is None else Mailbox(store, f"{name}{runs[name]}")

    def find(self, path: str) -> Any:
        return attrgetter(path)(self.trainer)

    def wrap(self, method: Method, wrapper: Wrapper, wraps: Wraps | None = None) -> None:
        (wraps or self.wraps).wrap(self.find(method.holder), method.base.name, wrapper)

    def wrap_callback(self, callback: Any, name: str, wrapper: Wrapper) -> None:
        """A callback may save its `__dict__` as its state, so we stay out of that unless the method is the user's."""
        is_inherited = name not in vars(callback) and is_lightnings(getattr(callback, name), self.package)
        (self.wraps.wrap_in_class if is_inherited else self.wraps.wrap)(callback, name, wrapper)

    def wrap_target(self, target: Target, wrapper: Wrapper, wraps: Wraps | None = None) -> None:
        """For every trainer of the process."""
        (wraps or self.wraps).wrap_everywhere(target.owner(self.package), target.name, wrapper, self.package)

    def is_mine(self, trainer: Any) -> bool:
        return hasattr(trainer, "__dict__") and identity(trainer) == identity(self.trainer)

    @property
    def can_talk(self) -> bool:
        """Whether the caller may put a question to all of the job's ranks. A loader worker or a thread may not."""
        is_home = self._home == (os.getpid(), threading.get_ident())
        is_up = self.has_met and dist.is_initialized()  # the user may have destroyed the group
        return bool(is_up and is_home and 1 < self.coordinator.size == dist.get_world_size() and not self.joins)

    @property
    def joins(self) -> bool:
        """Under torch's Join a rank mimics backwards with collectives of its own, so places no longer compare."""
        return self.driver is None and is_joining(self.wrapper)

    @property
    def group(self) -> Any:
        is_of_wrapper = self.trains and not self.is_sharded
        return self.wrapper.process_group if is_of_wrapper else dist.distributed_c10d._get_default_group()

    @property
    def device(self) -> Any:
        if self.is_sharded:  # the module may be offloaded
            return getattr(self.find(self.internals.strategy), "root_device", self.module.device)
        return self.module.device if self.wrapper is None else self.wrapper.device

    @property
    def is_sharded(self) -> bool:
        """Its strategy shards the model or the optimizer, over torch's default group."""
        if not (self.left_stock and dist.is_initialized()):
            return False
        strategy = self.find(self.internals.strategy)
        kinds = lineage(strategy) + lineage(getattr(strategy, "ddp_plugin", None))
        return any(mark in kinds for mark in _SHARDED) and not any(mark in kinds for mark in ("XLA", "TPU"))

    @property
    def wrapper(self) -> Any:
        """The DistributedDataParallel, or None."""
        model = self.trainer.model
        if isinstance(model, DistributedDataParallel):
            return model
        model = getattr(model, "__dict__", {}).get("_modules", {}).get("_orig_mod", model)  # under torch.compile
        return model if isinstance(model, DistributedDataParallel) else None

    @property
    def is_automatic(self) -> bool:
        return bool(self._has_automatic.automatic_optimization)

    @property
    def is_interrupted(self) -> bool:
        """Early releases call `on_train_end` on a rank that is leaving by an exception, too."""
        return bool(self.trainer.interrupted) or self.has_raised

    @property
    def has_raised(self) -> bool:
        return sys.exc_info()[0] is not self._ambient_exception

    def optimizers(self) -> list[Any]:
        return [unwrap_optimizer(optimizer) for optimizer in self.trainer.optimizers]

    def schedulers(self) -> list[dict[str, Any]]:
        """Lightning's record of each."""
        return [each if isinstance(each, dict) else vars(each) for each in self._find_schedulers(self.trainer)]

    def why_foreign(self) -> str | None:
        """Why this fit is none of our business, if it is not."""
        strategy = self.find(self.internals.strategy)
        if self.wrapper is None and (self.trains or "DDP" not in lineage(strategy)):
            return f"{type(strategy).__name__} does not use torch's DistributedDataParallel"
        return _foreign_part(self.trainer, self.package, self.internals)


def _foreign_part(trainer: Any, package: str, internals: Internals) -> str | None:
    strategy = attrgetter(internals.strategy)(trainer)
    for part in (strategy, getattr(strategy, "ddp_plugin", None), attrgetter(internals.precision)(trainer)):
        if any(mark in lineage(part, package) for mark in _FOREIGN):
            return f"{type(part).__name__} handles gradients in its own way"
    return None


def is_ordinary_ddp(trainer: Any, package: str, internals: Internals) -> bool:
    """For what happens before a fit has begun, as when `configure_optimizers` asks for the number of batches."""
    if not dist.is_initialized() or world_size_of(trainer) <= 1:
        return False
    fit = running_fits.get(identity(trainer))
    if fit and fit.has_met is not None:
        return fit.can_talk and not fit.left_stock
    return "DDP" in lineage(attrgetter(internals.strategy)(trainer)) and not _foreign_part(trainer, package, internals)


def changes_of(trainer: Any) -> Changes:
    """Also before its fit has begun."""
    fit = running_fits.get(identity(trainer))
    return fit.changes if fit else _changes_before_fit.setdefault(trainer, Changes())


def note_change(patch: str, what: str, kind: str = "") -> None:
    """In the innermost run, for an object that knows no trainer."""
    for fit in list(running_fits.values())[-1:]:
        fit.changes.note(patch, what, kind)


def talking_coordinator() -> Coordinator | None:
    return next(
        (fit.coordinator for fit in reversed(list(running_fits.values())) if fit.can_talk and fit.in_lockstep), None
    )


def unwrap_optimizer(optimizer: Any) -> Any:
    return (
        optimizer._optimizer
        if "_optimizer" in vars(optimizer) and "LightningOptimizer" in lineage(optimizer)
        else optimizer
    )
