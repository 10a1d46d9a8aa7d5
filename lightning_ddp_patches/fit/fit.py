"""A distributed fit, as one rank sees it. A call of `validate`, `test` or `predict` is a fit that does not train."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import weakref
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..patching.settings import Settings
from ..patching.targets import Method, Target
from ..patching.wrapping import Wrapper, Wraps
from ..ranks.collectives import Ranks
from ..releases.lightning import Internals, module_of, world_size_of
from ..releases.pytorch import default_group
from .changes import Changes
from .listener import FitListener, Listeners
from .run import Run

if TYPE_CHECKING:
    from ..gradients.averager import Averager
    from .meetings import Meetings

# Strategies and plugins that may hold a real DDP wrapper, but treat gradients in their own way.
_FOREIGN = ("DDP2", "RPC", "Sharded", "DeepSpeed", "FSDP", "Bagua", "Horovod", "HPU", "TPU", "XLA", "Apex")
_SHARDED = ("Sharded", "DeepSpeed", "FSDP", "ModelParallel")
_ALLOWS_EMPTY_LOADERS = "allow_zero_length_dataloader_with_multiple_devices"
_USERS_HOOKS = {
    *("backward", "on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping", "optimizer_step"),
    *("training_epoch_end", "validation_epoch_end", "test_epoch_end", "on_epoch_end"),
    *("on_train_epoch_end", "on_validation_epoch_end", "on_test_epoch_end"),
}

running_fits: dict[int, Fit] = {}  # by `identity`
_changes_before_fit: weakref.WeakKeyDictionary[Any, Changes] = weakref.WeakKeyDictionary()  # by trainer
_changes_of_no_run = Changes()  # as while DDP is being built. The next run takes them
other_runs: list[Run] = []  # under Fabric


def identity(trainer: Any) -> int:
    """Return a key for the trainer. In a rank that Lightning 1.3 spawns it is two objects that share a `__dict__`."""
    return id(vars(trainer))


def hook_call(instance: Any, args: tuple[Any, ...]) -> tuple[Any, Any, tuple[Any, ...]]:
    """Return the trainer, the hook's name and its arguments. Lightning's caller of hooks is a method or a function."""
    call = args if instance is None else (instance, *args)
    return (call[0], call[1], call[2:]) if len(call) > 1 else (None, None, ())


def lineage(value: Any, package: str = "") -> str:
    """Return the names of a value's classes, or of those among them that `package` defines."""
    return " ".join(base.__name__ for base in type(value).__mro__ if str(base.__module__).startswith(package))


def is_a(value: Any, name: str, package: str) -> bool:
    """Return True for an instance of Lightning's class of this name, whose module differs between releases."""
    return name in lineage(value, package).split()


def is_lightnings(function: Any, package: str) -> bool:
    """Return True unless the function is the user's override. One that is absent counts as Lightning's."""
    return function is None or str(getattr(function, "__module__", "")).startswith(package)


class Setup(NamedTuple):
    """What is the same for every run of one Lightning package."""

    package: str
    internals: Internals
    settings: Settings
    patches: list[str]  # that are applied
    patches_when_on: list[str]  # the same, but in an audit those that would be


class Fit(Run):
    ranks: Ranks  # once they have met

    def __init__(self, trainer: Any, setup: Setup, trains: bool) -> None:
        super().__init__(setup.package, setup.settings, trainer.global_rank, world_size_of(trainer), trains)
        self.trainer, self.internals = trainer, setup.internals
        self.patches, self.patches_when_on = setup.patches, setup.patches_when_on
        self.noun = "this fit" if trains else "this evaluation"
        self.changes = _changes_before_fit.pop(trainer, self.changes)
        self.changes.merge(_changes_of_no_run.entries)
        _changes_of_no_run.entries.clear()
        self.has_met: bool | None = None  # None until the ranks have tried to
        self._home = (os.getpid(), threading.get_ident())
        # Lightning finds these anew each time, which is too slow for every step.
        self.module, self._has_automatic = module_of(trainer), self.find(self.internals.automatic)
        self._find_schedulers = attrgetter(self.internals.log.schedulers)
        self.listeners: list[FitListener] = []  # none until the ranks have met
        self.tell = Listeners()  # `fit.tell.on_batch_end()` calls that method of each
        self.meetings: Meetings | None = None
        self.shared_callbacks: set[str] = set()  # the names of the classes, and their bases, that every rank has
        self.hooks_of_any_rank: set[str] = set()  # that the user has written, in a module or a callback

        self.averager: Averager | None = None
        self.repairs_gradients = False  # also True for a healthy static graph, which needs no averager
        self.watches_steps = False  # of optimizers, which is always done under manual optimization
        self.scalers: dict[int, Any] = {}  # the GradScalers that those steps have used, by id

        # Where the loop is.
        self.epoch = -1  # that has begun its batches. Releases differ in when `current_epoch` moves on
        self.batch_index: int | None = None  # of training
        self.is_in_batch = False  # of training. For a batch that is None, Lightning runs no hook and no step
        self.is_evaluating = False
        self.calling_hook: str | None = None  # for which Lightning is calling the callbacks
        self.has_shared_step = False  # in this batch: a synchronising backward, or a step on bare gradients
        self.is_backward_local = False  # the one that is running, or else the last, is under `no_sync`
        self.has_run_out = False  # of this epoch's training data, while other ranks have more
        # See `lockstep.py`.
        self.in_lockstep = self.evaluates_in_lockstep = True
        self.may_skip_evaluation = False  # the user allows a rank an empty loader, and it then runs none of the hooks
        self.is_joining = False
        self.meets_after_last_epoch = False

        self.until_first_batch = Wraps()
        self.cleanup = contextlib.ExitStack()
        self.wraps = Wraps()
        self._ambient_exception = sys.exc_info()[0]  # `fit` may itself run in an `except` block

    def __enter__(self) -> Fit:
        running_fits[identity(self.trainer)] = self
        return self

    def __exit__(self, *_: Any) -> None:
        del running_fits[identity(self.trainer)]
        self.cleanup.close()
        self.until_first_batch.undo()
        self.wraps.undo()
        # They hold this fit, and a cycle would hold the model.
        self.listeners, self.tell, self.meetings = [], Listeners(), None

    def connect(self) -> None:
        """Compare what the ranks have, which they do once they know that all of them have the package."""
        self.ranks = Ranks(self.group, self.device)
        callbacks = sorted({name for callback in self.trainer.callbacks for name in lineage(callback).split()})
        owners = (self.module, *self.trainer.callbacks)
        hooks = sorted({name for name in _USERS_HOOKS for owner in owners if self.is_own_hook(owner, name)})
        data_owners = (self.module, getattr(self.trainer, "datamodule", None))
        allows_empty = any(getattr(owner, _ALLOWS_EMPTY_LOADERS, False) for owner in data_owners)
        callbacks_of_ranks, hooks_of_ranks, allow_empty = zip(*self.ranks.gather((callbacks, hooks, allows_empty)))
        self.shared_callbacks = set.intersection(*map(set, callbacks_of_ranks))
        self.hooks_of_any_rank = set().union(*hooks_of_ranks)
        self.may_skip_evaluation = any(allow_empty)
        self.name = self.ranks.new_name() if self.ranks.size == dist.get_world_size() else self.name

    def is_own_hook(self, owner: Any, name: str) -> bool:
        """Return True if the user has written this hook of a module or a callback."""
        return not is_lightnings(getattr(owner, name, None), self.package)

    def has_own_hook(self, *names: str) -> bool:
        """Return True if the user has written one of these hooks on any rank."""
        assert _USERS_HOOKS.issuperset(names)
        return not self.hooks_of_any_rank.isdisjoint(names)

    def add_listeners(self, *listeners: FitListener) -> None:
        self.listeners += listeners
        for listener in listeners:
            self.tell.add(listener)

    def stop_telling(self, *methods: Callable[..., None]) -> None:
        """Stop calling these methods of listeners. Each call shows in a step that is bound by the host."""
        for method in methods:
            self.tell.remove(method)

    def find(self, path: str) -> Any:
        return attrgetter(path)(self.trainer) if path else self.trainer

    def wrap(self, method: Method, wrapper: Wrapper, wraps: Wraps | None = None) -> None:
        (wraps or self.wraps).wrap(self.find(method.holder), method.base.name, wrapper)

    def wrap_callback(self, callback: Any, name: str, wrapper: Wrapper) -> None:
        """Wrap a callback's method, on its class if that is Lightning's, since a callback may save its `__dict__`."""
        is_inherited = name not in vars(callback) and is_lightnings(getattr(callback, name), self.package)
        (self.wraps.wrap_in_class if is_inherited else self.wraps.wrap)(callback, name, wrapper)

    def wrap_target(self, target: Target, wrapper: Wrapper, wraps: Wraps | None = None) -> None:
        """Wrap a function of Lightning's, for every trainer of the process."""
        (wraps or self.wraps).wrap_everywhere(target.owner(self.package), target.name, wrapper, self.package)

    def is_mine(self, trainer: Any) -> bool:
        return hasattr(trainer, "__dict__") and identity(trainer) == identity(self.trainer)

    @property
    def can_talk(self) -> bool:
        """Return True if the caller may start a collective of all ranks. A loader worker or a thread may not."""
        if not self.has_met or self.is_joining or self._home != (os.getpid(), threading.get_ident()):
            return False
        # The user may have destroyed the group.
        return bool(self.ranks.size > 1 and dist.is_initialized() and self.ranks.size == dist.get_world_size())

    @property
    def is_standing_by(self) -> bool:
        """Return True in a training batch that this rank only repeats, and that counts as zero."""
        return self.has_run_out and not self.is_evaluating

    @property
    def can_meet(self) -> bool:
        """Return True if a meeting point here is one that every rank passes."""
        all_evaluate = self.evaluates_in_lockstep and not self.may_skip_evaluation
        if self.is_evaluating:
            return all_evaluate and self.can_talk
        # Callbacks decide in this hook, which comes when the evaluation has ended.
        return (self.in_lockstep or (all_evaluate and self.calling_hook == "on_validation_end")) and self.can_talk

    @property
    def is_batch_shared(self) -> bool:
        """Return True if every rank runs this batch. Ranks that accumulate to budgets of their own share only some."""
        return self.has_shared_step or (self.in_lockstep and self.is_automatic)

    def accumulates_at(self, index: int) -> bool:
        """Return True if Lightning keeps this batch's gradients local, so a rank that skips it stays in step."""
        return bool(self.is_automatic and (index + 1) % self.trainer.accumulate_grad_batches)

    @property
    def is_last_batch(self) -> bool:
        is_counted_last = self.batch_index is not None and self.batch_index + 1 >= self.trainer.num_training_batches
        return is_counted_last or bool(getattr(self.trainer, "is_last_batch", False))

    @property
    def is_last_epoch(self) -> bool:
        """Return True if the trainer's limits end the fit with this epoch. Ask after its batches."""
        trainer = self.trainer
        is_out_of_steps = trainer.max_steps not in (None, -1) and trainer.global_step >= trainer.max_steps
        return bool(is_out_of_steps or trainer.max_epochs == self.epoch + 1)

    @property
    def place(self) -> str:
        """Return where this rank is, for a message."""
        rank, epoch = self.trainer.global_rank, self.trainer.current_epoch
        if self.batch_index is None:
            return f"on rank {rank} before the first batch"
        return f"on rank {rank} in batch {self.batch_index} of epoch {epoch}"

    @property
    def group(self) -> Any:
        is_of_wrapper = self.trains and not self.is_sharded
        return self.wrapper.process_group if is_of_wrapper else default_group()

    @property
    def device(self) -> Any:
        if self.is_sharded:  # the module may be offloaded
            return getattr(self.find(self.internals.strategy), "root_device", self.module.device)
        return self.module.device if self.wrapper is None else self.wrapper.device

    @property
    def is_sharded(self) -> bool:
        """Return True if the strategy shards the model or the optimizer, over torch's default group."""
        if not (self.left_stock and dist.is_initialized()):
            return False
        strategy = self.find(self.internals.strategy)
        kinds = lineage(strategy) + lineage(getattr(strategy, "ddp_plugin", None))
        return any(mark in kinds for mark in _SHARDED) and not any(mark in kinds for mark in ("XLA", "TPU"))

    @property
    def wrapper(self) -> Any:
        """Return the DistributedDataParallel, or None."""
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
        """Return True if this rank is leaving by an exception. Early releases call `on_train_end` then too."""
        return self.was_interrupted or self.has_raised

    @property
    def was_interrupted(self) -> bool:
        return bool(self.trainer.interrupted)

    @property
    def has_raised(self) -> bool:
        return sys.exc_info()[0] is not self._ambient_exception

    def optimizers(self) -> list[Any]:
        return list(map(unwrap_optimizer, self.trainer.optimizers))

    def schedulers(self) -> list[dict[str, Any]]:
        """Return Lightning's configuration of each scheduler, as a dict."""
        return [config if isinstance(config, dict) else vars(config) for config in self._find_schedulers(self.trainer)]

    def why_foreign(self) -> str | None:
        """Return why this fit is left wholly to its strategy, or None."""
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
    """Return True if the trainer runs plain DDP on several ranks. It can be asked before a fit has begun."""
    if not dist.is_initialized() or world_size_of(trainer) <= 1:
        return False
    fit = running_fits.get(identity(trainer))
    if fit and fit.has_met is not None:
        return fit.can_talk and not fit.left_stock
    return "DDP" in lineage(attrgetter(internals.strategy)(trainer)) and not _foreign_part(trainer, package, internals)


def changes_of(trainer: Any) -> Changes:
    """Return the trainer's record of changes, also before its fit has begun."""
    fit = running_fits.get(identity(trainer))
    return fit.changes if fit else _changes_before_fit.setdefault(trainer, Changes())


def note_change(patch: str, what: str, kind: str = "") -> None:
    """Note it in the innermost run, for an object that knows no trainer."""
    runs = [*other_runs, *running_fits.values()]
    (runs[-1].changes if runs else _changes_of_no_run).note(patch, what, kind)


def unwrap_optimizer(optimizer: Any) -> Any:
    return (
        optimizer._optimizer
        if "_optimizer" in vars(optimizer) and "LightningOptimizer" in lineage(optimizer)
        else optimizer
    )
