"""Lightning calls `set_epoch` only on some samplers, so the others give every epoch the same order.

We call it on a sampler that nobody has told of the new epoch, and whose `epoch` has not moved on by itself. From 2.1
Lightning also makes the first iterator before that call, so a loader with workers resumes with the order of epoch 0.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Hashable

from torch.utils.data import DistributedSampler

from ..fit.fit import Fit
from ..fit.listener import override
from ..fit.patch import Patch
from ..patching.targets import Target
from ..patching.versions import Releases
from ..patching.wrapping import Wraps
from ..releases.lightning import Internals, fit_targets
from . import loaders
from .dealing import DealtSampler
from .loader_requests import LoaderRequest, on_each_loader

_ever_told: weakref.WeakSet[Any] = weakref.WeakSet()  # by us, perhaps in an earlier fit


@dataclass
class _Known:
    """What a fit has learned of one sampler."""

    sampler: Any
    listening: Wraps = field(default_factory=Wraps)
    counters: dict[Any, int] | None = None  # as they stood before the last epoch's draw
    needs_no_telling: bool = False  # somebody tells it, or it moves on by itself


class SetEpoch(Patch):
    name = "set_epoch"
    repairs = "epochs that repeat an order"
    releases = Releases("1.0")

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._known: dict[int, _Known] = {}  # by id, the outermost first
        self._being_told: Any = None
        self._at_setup: dict[int, dict[Any, int]] = {}  # counters, since the first draw may come before its epoch
        self._fetched_for: int | None = 0  # the epoch of the early iterator, until the first epoch has begun

    @staticmethod
    @override
    def targets(internals: Internals) -> list[Target]:
        return [*fit_targets(internals), internals.data.prepare]

    @override
    def on_fit_start(self) -> None:
        fit = self.fit
        fit.cleanup.callback(self._listen_to, [])
        on_each_loader(fit.package, fit.internals, fit.wraps, self._prepare)
        if fit.internals.data.fetches_before_epoch:
            fit.wrap(fit.internals.loop.feed, self._feed)

    @override
    def on_epoch_start(self) -> None:
        leaves = loaders.loaders_in(self.fit.trainer.train_dataloader)
        self._listen_to([receiver for loader in leaves for receiver in _receivers_in(loader)])

    @override
    def on_batches_due(self) -> None:
        self.on_epoch_start()  # an epoch that is resumed has no start, and a hook may have changed the loader
        epoch = self.fit.epoch
        for known in self._known.values():
            if self._is_left_behind(known, epoch):
                self._tell(known.sampler, epoch)
            known.counters = self._at_setup.get(id(known.sampler)) or _counters_of(known.sampler)
        self._at_setup.clear()

    def _listen_to(self, samplers: list[Any]) -> None:
        earlier, self._known = self._known, {}
        for sampler in {id(sampler): sampler for sampler in samplers}.values():
            known = self._known[id(sampler)] = earlier.get(id(sampler)) or _Known(sampler)
            if earlier.pop(id(sampler), None) is None and hasattr(sampler, "__dict__"):
                known.listening.wrap_stateful(sampler, "set_epoch", partial(self._hear, known))
        for known in earlier.values():
            known.listening.undo()

    def _hear(self, known: _Known, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        known.needs_no_telling |= known.sampler is not self._being_told
        return wrapped(*args, **kwargs)

    def _is_left_behind(self, known: _Known, epoch: int) -> bool:
        sampler, counters = known.sampler, _counters_of(known.sampler)
        if known.needs_no_telling or getattr(sampler, "epoch", None) == epoch:
            return False
        if known.counters is None:  # we have not seen it before, so it may have been told when it was made
            is_at_start = isinstance(sampler, DistributedSampler) and epoch > 0 and vars(sampler).get("epoch") == 0
            return is_at_start or (isinstance(sampler, Hashable) and sampler in _ever_told)
        known.needs_no_telling = counters != known.counters
        return not known.needs_no_telling

    def _tell(self, sampler: Any, epoch: int) -> None:
        name = type(sampler).__name__
        self.note_change(
            f"nothing told {name} of epoch {epoch}. Stock would have repeated an order. set_epoch was called"
        )
        self._being_told = sampler
        self._at_setup.pop(id(sampler), None)
        try:
            sampler.set_epoch(epoch)
        finally:
            self._being_told = None
        if hasattr(sampler, "__weakref__") and isinstance(sampler, Hashable):
            _ever_told.add(sampler)

    # A loader's set-up, where its first draw may come. From Lightning 2.1 its iterator is made there.

    def _prepare(self, request: LoaderRequest, loader: Any) -> Any:
        fit = self.fit
        if not (request.is_training and fit.is_mine(request.trainer)):
            return request.stock(loader)
        self._at_setup.update((id(sampler), _counters_of(sampler)) for sampler in _receivers_in(loader))
        result = request.stock(loader)
        if fit.internals.data.fetches_before_epoch and self._fetched_for is not None:
            self._fetched_for = epoch = fit.find(fit.internals.loop.epoch)
            for sampler in _drawn_early(result) if epoch else ():
                if sampler.epoch == 0:
                    self._tell(sampler, epoch)
        return result

    def _feed(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make the iterator again if it came before the checkpoint, as `estimated_stepping_batches` makes it."""
        fit, fetched_for, self._fetched_for = self.fit, self._fetched_for, None
        if fetched_for in (None, fit.epoch) or not args:
            return wrapped(*args, **kwargs)
        fetcher, leaves = args[0], loaders.loaders_in(fit.trainer.train_dataloader)
        early = fetcher.combined_loader._iterator
        result = wrapped(*args, **kwargs)
        is_stale = fetcher.combined_loader._iterator is early and any(map(_drawn_early, leaves))
        if is_stale and not any(hasattr(loader, "load_state_dict") for loader in leaves):  # which it has used up
            self.note_change(f"stock would have resumed epoch {fit.epoch} in the order of epoch 0. It was drawn again")
            iter(fetcher)
            fetcher.fetched += fit.find(str(fit.internals.loop.batches_begun))
        return result


def _receivers_in(loader: Any) -> list[Any]:
    """Return the objects that hear its samplers' `set_epoch`, and whose order may depend on it."""
    methods = [getattr(sampler, "set_epoch", None) for sampler in loaders.samplers_in(loader)]
    receivers = [getattr(method, "__self__", None) for method in methods if callable(method)]
    return [one for one in receivers if one is not None and not (isinstance(one, DealtSampler) or _ignores_epoch(one))]


def _ignores_epoch(sampler: Any) -> bool:
    wrapped = loaders.wrapped_sampler(sampler)
    if wrapped is not None:
        return loaders.is_torchs_random(wrapped)  # which draws anew each epoch
    return loaders.iterates_as(sampler, DistributedSampler) and not sampler.shuffle


def _counters_of(sampler: Any) -> dict[Any, int]:
    numbers = loaders.numbers_in(sampler).items()
    return {key: number for key, number in numbers if "epoch" in key[1].lower()}


def _drawn_early(loader: Any) -> list[Any]:
    """Return its DistributedSamplers, if the order follows the epoch and making an iterator already draws it."""
    is_eager = loader.num_workers > 0 or loader.batch_sampler is None or loaders.has_own_batches(loader)
    samplers = loaders.samplers_in(loader) if is_eager and _receivers_in(loader) else []
    return [sampler for sampler in samplers if isinstance(sampler, DistributedSampler) and hasattr(sampler, "epoch")]
