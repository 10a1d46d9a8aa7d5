"""Lightning calls `set_epoch` only on some samplers, so the others give every epoch the same order.

From 2.1 it also makes the first iterator before that call, and a loader with workers then resumes with
the order of epoch 0. We tell the samplers that neither Lightning nor the user's own hooks have told.
"""

from __future__ import annotations

import inspect
import weakref
from functools import partial
from typing import Any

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

_as_we_left: weakref.WeakValueDictionary[tuple[int, int | None], Any] = weakref.WeakValueDictionary()  # by id and epoch


class SetEpoch(Patch):
    name = "set_epoch"
    repairs = "epochs that repeat an order"
    releases = Releases("1.0")

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._told: int | None = None  # the last epoch
        self._untold: list[Any] = []  # by Lightning, the outermost first
        self._have_heard: set[int] = set()  # since we last told them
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
        self._untold = _untold_in(
            loaders.loaders_in(fit.trainer.train_dataloader), told, fit.find(fit.internals.loop.epoch)
        )
        self._until_told.undo()
        self._listening, self._until_told = Wraps(), Wraps()
        # Only for now, since it would slow each hook of each step
        if fit.internals.loop.module_hooks != fit.internals.hooks:
            fit.wrap_target(fit.internals.loop.module_hooks, self._hook, self._until_told)
        for sampler in self._untold:
            self._listening.wrap_in_class(sampler, "set_epoch", partial(self._hear, id(sampler)))

    def _hear(self, sampler: int, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._have_heard.add(sampler)
        return wrapped(*args, **kwargs)

    def _hook(self, wrapped: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = wrapped(*args, **kwargs)
        trainer, name, _ = hook_call(instance, args)
        if name == "on_train_epoch_start" and self.fit.is_mine(trainer):
            self._tell_the_rest()
        return result

    def _tell_the_rest(self) -> None:
        self._told = self.fit.find(self.fit.internals.loop.epoch)
        for sampler in self._untold:
            if self._have_heard.isdisjoint(map(id, (sampler, *loaders.samplers_in(sampler)))):
                _tell(sampler, self._told)
        self._untold = []
        self._until_told.undo()
        self._have_heard.clear()

    def _prepare(self, request: LoaderRequest, loader: Any) -> Any:
        result, epoch = request.stock(loader), self.fit.find(self.fit.internals.loop.epoch)
        if request.is_training and self.fit.is_mine(request.trainer) and self._fetched_for is not None:
            self._fetched_for = epoch
            if epoch and _draws_early(result):
                for sampler in _untold_in([result], set(), epoch):
                    _tell(sampler, epoch)
        return result

    def _feed(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        fit, fetched_for, self._fetched_for = self.fit, self._fetched_for, None
        if self._told != fit.find(fit.internals.loop.epoch):  # an epoch that is resumed has no start
            self.on_epoch_start()
            self._tell_the_rest()
        if fetched_for in (None, self._told) or not args:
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


def _untold_in(holders: list[Any], told: set[int], epoch: int, may_have_heard: bool = False) -> list[Any]:
    """`may_have_heard` through the `set_epoch` of an outer sampler that Lightning has told."""
    found = []
    for sampler in (each for holder in holders for each in loaders.inner_samplers(holder)):
        receiver = _receiver(sampler)
        # A wrapper of one of torch's random samplers draws anew each epoch, and keeps stock's order.
        is_due = receiver is not None and not loaders.is_torchs_random(loaders.wrapped_sampler(receiver))
        if is_due and id(receiver) not in told and (not may_have_heard or _epoch_of(receiver) not in (None, epoch)):
            found.append(receiver)
        is_torchs = getattr(type(receiver), "set_epoch", None) is DistributedSampler.set_epoch
        passes_on = receiver is not None and id(receiver) in told and not is_torchs
        found += _untold_in([sampler], told, epoch, may_have_heard or passes_on)
    return list({id(each): each for each in found}.values())


def _tell(sampler: Any, epoch: Any) -> None:
    family = [each for each in (sampler, *loaders.samplers_in(sampler)) if _epoch_of(each) is not None]
    try:
        inspect.signature(sampler.set_epoch).bind(epoch)
    except (TypeError, ValueError):  # it takes more, so only the user can call it
        return
    if any(_is_managed(each, epoch) for each in family):
        return
    for each in family:
        _as_we_left.pop((id(each), _epoch_of(each)), None)
    sampler.set_epoch(epoch)
    _as_we_left.update({(id(each), _epoch_of(each)): each for each in family if hasattr(each, "__weakref__")})


def _is_managed(sampler: Any, epoch: int) -> bool:
    """Its epoch is the user's doing, or the sampler's own."""
    current = _epoch_of(sampler)
    return current is not None and 0 < current != epoch and _as_we_left.get((id(sampler), current)) is not sampler


def _epoch_of(sampler: Any) -> int | None:
    value = getattr(sampler, "epoch", getattr(sampler, "_epoch", None))
    return value if isinstance(value, int) else None
