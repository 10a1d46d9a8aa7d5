"""Lightning calls `set_epoch` only on some samplers, so the others give every epoch the same order.

From 2.1 it also makes the first iterator before that call, and a loader with workers then resumes with
the order of epoch 0. We tell a sampler only if nobody else has, and a trial shows that its order would repeat.
"""

from __future__ import annotations

import enum
import weakref
from dataclasses import dataclass
from functools import partial
from typing import Any, Hashable

from torch.utils.data import DistributedSampler

from ..fit.fit import Fit, hook_call
from ..fit.listener import override
from ..fit.patch import Patch
from ..patching.targets import Target
from ..patching.versions import Releases
from ..patching.wrapping import Wraps
from ..releases.lightning import Internals, fit_targets
from . import loaders
from .loader_requests import LoaderRequest, on_each_loader
from .trials import streams_of, trial_draws

_ITEMS_COMPARED = 1024
_MOST_TRIALS = 2  # that find a sampler moving on by itself. The second is for one that was resuming in the first

_told: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # the last epoch, which outlasts a fit


class _Trial(enum.Enum):
    MOVES_ON = enum.auto()  # or somebody has moved it, or it cannot be tried out
    IGNORES_EPOCH = enum.auto()  # this one, at least
    REPEATS = enum.auto()  # an earlier epoch's order, and has another for this epoch


@dataclass
class _Known:
    """What a fit has learned of one sampler."""

    sampler: Any
    seen_in: int  # the last epoch
    is_ours: bool = False  # to tell
    is_the_users: bool = False
    trials: int = 0


class SetEpoch(Patch):
    name = "set_epoch"
    repairs = "epochs that repeat an order"
    releases = Releases("1.0")

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._epoch: int | None = None  # the last that has begun
        self._known: dict[int, _Known] = {}  # by id, of the samplers that Lightning does not tell. Outermost first
        self._is_telling = False
        self._listening, self._until_told = Wraps(), Wraps()
        self._fetched_for: int | None = 0  # the epoch of the early iterator, until the first epoch has begun

    @staticmethod
    @override
    def targets(internals: Internals) -> list[Target]:
        loop = internals.loop
        return [*fit_targets(internals), loop.feed.base, loop.module_hooks, internals.data.prepare]

    @override
    def on_fit_start(self) -> None:
        fit = self.fit
        # Where one function calls all hooks, an epoch's start is heard inside that very call
        if fit.internals.loop.module_hooks == fit.internals.hooks:
            fit.wrap_target(fit.internals.hooks, self._hook)
        fit.cleanup.callback(lambda: self._listening.undo())
        fit.cleanup.callback(lambda: self._until_told.undo())
        if fit.internals.data.fetches_before_epoch:
            on_each_loader(fit.package, fit.internals, fit.wraps, self._prepare)
            fit.wrap(fit.internals.loop.feed, self._feed)

    @override
    def on_epoch_start(self) -> None:
        fit = self.fit
        self._listening.undo()
        told = {id(_receiver(each)) for each in fit.internals.data.told_of_epoch(fit.trainer)}
        self._get_to_know(loaders.loaders_in(fit.trainer.train_dataloader), told)
        self._until_told.undo()
        self._listening, self._until_told = Wraps(), Wraps()
        # Only for now, since it would slow each hook of each step
        if fit.internals.loop.module_hooks != fit.internals.hooks:
            fit.wrap_target(fit.internals.loop.module_hooks, self._hook, self._until_told)
        for known in self._known.values():
            if hasattr(known.sampler, "__dict__"):
                self._listening.wrap_stateful(known.sampler, "set_epoch", partial(self._hear, known))

    def _get_to_know(self, leaves: list[Any], told: set[int]) -> None:
        epoch = self.fit.find(self.fit.internals.loop.epoch)
        receivers = [_receiver(sampler) for loader in leaves for sampler in loaders.samplers_in(loader)]
        self._known = {
            id(each): self._known.get(id(each)) or _Known(each, epoch)
            for each in receivers
            # A wrapper of one of torch's random samplers draws anew each epoch, and keeps stock's order.
            if each is not None and id(each) not in told and not loaders.is_torchs_random(loaders.wrapped_sampler(each))
        }

    def _hear(self, known: _Known, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        known.is_the_users |= not self._is_telling
        return wrapped(*args, **kwargs)

    def _hook(self, wrapped: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = wrapped(*args, **kwargs)
        trainer, name, _ = hook_call(instance, args)
        if name == "on_train_epoch_start" and self.fit.is_mine(trainer):
            self._tell_the_rest()
        return result

    def _tell_the_rest(self) -> None:
        self._until_told.undo()
        self._epoch = self.fit.find(self.fit.internals.loop.epoch)
        for known in self._known.values():
            self._tell(known, self._epoch)

    def _tell(self, known: _Known, epoch: int) -> None:
        sampler, seen_in, known.seen_in = known.sampler, known.seen_in, epoch
        can_remember = hasattr(sampler, "__weakref__") and isinstance(sampler, Hashable)
        earlier = {0, seen_in, _told.get(sampler, 0) if can_remember else 0} - {epoch}
        if known.is_the_users or not earlier:
            return
        if not known.is_ours and known.trials < _MOST_TRIALS:
            trial = _try_out(sampler, earlier, epoch)
            known.trials += trial is _Trial.MOVES_ON
            known.is_ours = trial is _Trial.REPEATS
        if known.is_ours:
            self.note_change(f"{type(sampler).__name__} was told of epoch {epoch}, or it would have repeated an order")
            self._is_telling = True
            try:
                sampler.set_epoch(epoch)
            finally:
                self._is_telling = False
            if can_remember:
                _told[sampler] = epoch

    def _prepare(self, request: LoaderRequest, loader: Any) -> Any:
        result, epoch = request.stock(loader), self.fit.find(self.fit.internals.loop.epoch)
        if request.is_training and self.fit.is_mine(request.trainer) and self._fetched_for is not None:
            self._fetched_for = epoch
            if epoch and _draws_early(result):
                self._get_to_know([result], set())
                for known in self._known.values():
                    self._tell(known, epoch)
        return result

    def _feed(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        fit, fetched_for, self._fetched_for = self.fit, self._fetched_for, None
        if self._epoch != fit.find(fit.internals.loop.epoch):  # an epoch that is resumed has no start
            self.on_epoch_start()
            self._tell_the_rest()
        if fetched_for in (None, self._epoch) or not args:
            return wrapped(*args, **kwargs)
        fetcher, leaves = args[0], loaders.loaders_in(fit.trainer.train_dataloader)
        early = fetcher.combined_loader._iterator
        result = wrapped(*args, **kwargs)
        is_stale = fetcher.combined_loader._iterator is early and any(map(_draws_early, leaves))
        if is_stale and not any(hasattr(each, "load_state_dict") for each in leaves):  # which it has used up
            iter(fetcher)
            fetcher.fetched += fit.find(str(fit.internals.loop.batches_begun))
        return result


def _draws_early(loader: Any) -> bool:
    is_eager = loader.num_workers > 0 or loader.batch_sampler is None or loaders.has_own_batches(loader)
    return is_eager and any(_receiver(each) is not None for each in loaders.samplers_in(loader))


def _receiver(sampler: Any) -> Any:
    """The object that hears `sampler.set_epoch`, or None."""
    method = getattr(sampler, "set_epoch", None)
    return getattr(method, "__self__", sampler) if callable(method) else None


def _try_out(sampler: Any, earlier: set[int], epoch: int) -> _Trial:
    is_torchs = getattr(type(sampler), "set_epoch", None) is DistributedSampler.set_epoch
    if is_torchs and loaders.iterates_as(sampler, DistributedSampler):
        return _Trial.REPEATS if sampler.shuffle and sampler.epoch in earlier else _Trial.MOVES_ON
    states = streams_of(sampler).get()
    as_it_stands = trial_draws(sampler, states, _ITEMS_COMPARED)
    order, when_told = next(as_it_stands, None), next(trial_draws(sampler, states, _ITEMS_COMPARED, epoch), None)
    if order is None or when_told is None or next(as_it_stands, None) != order:
        return _Trial.MOVES_ON
    if when_told == order:
        return _Trial.IGNORES_EPOCH
    repeats = any(next(trial_draws(sampler, states, _ITEMS_COMPARED, each), None) == order for each in earlier)
    return _Trial.REPEATS if repeats else _Trial.MOVES_ON
