"""A DistributedSampler repeats samples until the ranks' shares are equal, so an evaluation counts some twice.

We leave the repeats out. A rank may then have a batch less, or none, so no step of an evaluation may have a
collective: DDP's buffers are broadcast once beforehand, and `logged_values` reduces at the end.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch.utils.data import BatchSampler, DistributedSampler

from ..fit.fit import Fit, changes_of
from ..fit.listener import override
from ..fit.patch import Patch
from ..patching.messages import PREFIX
from ..patching.settings import ENABLE_VARIABLE
from ..patching.targets import Target
from ..patching.versions import Releases
from ..patching.wrapping import Wraps
from ..ranks.exchange import Tally, exchange
from ..releases.lightning import Internals, fit_targets, world_size_of
from ..releases.pytorch import broadcasts_buffers, name_of_buffer_broadcast, name_of_buffer_switch
from . import loaders
from .dealing import DealtBatches, Unpadded
from .loader_requests import LoaderRequest, changed, on_each_loader
from .metric_lists import gather_uneven_lists
from .nests import shapes_in

_TOO_FEW = "there were fewer samples to predict than ranks. Stock would have crashed. Some ranks predicted nothing"


class ExactEvaluation(Patch):
    name = "exact_evaluation"
    repairs = "evaluations that count samples twice"
    releases = Releases("1.0")
    needs_one_of = ("logged_values",)
    is_opt_in = also_evaluates = True

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._during_evaluation = contextlib.ExitStack()

    @staticmethod
    @override
    def targets(internals: Internals) -> list[Target]:
        return [*fit_targets(internals), internals.data.prepare]

    @staticmethod
    @override
    def install(package: str, internals: Internals, wraps: Wraps) -> None:
        on_each_loader(package, internals, wraps, _without_repeats)

    @override
    def on_fit_start(self) -> None:
        self.fit.cleanup.enter_context(self._during_evaluation)
        gather_uneven_lists(self.fit, self.fit.wraps)

    @override
    def on_evaluation_start(self) -> None:
        self._broadcast_buffers_once()
        if self.fit.can_talk and _has_left_out_repeats(self.fit.trainer):
            self.note_change("stock would have counted some samples of an evaluation twice. They were not repeated")
            if hasattr(self.fit.module, "all_gather") and self.fit.can_meet:
                wraps = self._during_evaluation.enter_context(Wraps())
                wraps.wrap(self.fit.module, "all_gather", self._all_gather)

    def _all_gather(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Raise where the gather would abort or hang."""
        if args[1:] or kwargs.get("group") is not None:
            return wrapped(*args, **kwargs)
        shapes = shapes_in(args[0] if args else kwargs.get("data"))
        exchanged = exchange(self.fit.ranks, {("shapes", shapes): Tally.of(0)})
        if exchanged.were_alike:
            return wrapped(*args, **kwargs)
        others = " or ".join(key[1] for key in exchanged.tallies if key[0] == "shapes" and key[1] != shapes)
        fault = f"gathers {shapes} where another rank has {others or 'no batch'}"
        raise RuntimeError(
            f"{PREFIX}exact_evaluation leaves the ranks with different numbers of samples, and rank "
            f"{self.fit.ranks.rank} {fault}. Gather once at the epoch's end with torch.distributed.all_gather_object, "
            f"or use torchmetrics, or take exact_evaluation out of {ENABLE_VARIABLE}."
        )

    def _broadcast_buffers_once(self) -> None:
        wrapper = self.fit.wrapper
        if wrapper is None or not broadcasts_buffers(wrapper) or next(wrapper.module.buffers(), None) is None:
            return
        if self.fit.can_meet:
            if wrapper.require_forward_param_sync:
                with torch.no_grad():
                    getattr(wrapper, name_of_buffer_broadcast(wrapper))()
            # As a first forward would leave it. Lightning's own wrapper broadcasts at every forward.
            wrapper.require_forward_param_sync = type(wrapper).__name__ == "LightningDistributedDataParallel"
            self._during_evaluation.enter_context(changed(wrapper, name_of_buffer_switch(wrapper), False))

    @override
    def on_evaluation_end(self) -> None:
        self._during_evaluation.close()


def _has_left_out_repeats(trainer: Any) -> bool:
    leaves = loaders.loaders_in(trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders)
    return any(isinstance(sampler, Unpadded) for loader in leaves for sampler in loaders.samplers_in(loader))


def _without_repeats(request: LoaderRequest, loader: Any) -> Any:
    if request.is_training or loaders.is_stream(loader):
        return request.stock(loader)
    size, rank = world_size_of(request.trainer), request.trainer.global_rank
    is_plain = loaders.is_plain(loader.sampler, loader.dataset) and not loaders.has_own_batches(loader)
    if request.is_predicting and request.lightning_shards and is_plain and 0 < len(loader.dataset) < size:
        # Lightning's sampler for predictions does not pad, but refuses a rank with nothing.
        changes_of(request.trainer).note("exact_evaluation", _TOO_FEW, "prediction")
        sampler = Unpadded(DistributedSampler(loader.dataset, size, rank, shuffle=False))
        batches = loader.batch_sampler and BatchSampler(sampler, loader.batch_size, drop_last=False)
        return request.unsharded(loaders.twin_of(loader, sampler=sampler, batch_sampler=batches))
    result = request.stock(loader)
    return result if loaders.keeps_an_iterator(result) else _unpadded(result)


def _unpadded(holder: Any) -> Any:
    """Return a twin of a loader in which no sampler pads, or the loader itself if none does."""
    for sampler in loaders.samplers_in(holder):
        if isinstance(sampler, Unpadded):
            return holder
        if isinstance(sampler, DealtBatches) and sampler.num_replicas > 1 and loaders.length_of(sampler) is not None:
            return loaders.with_replaced(holder, sampler, Unpadded(sampler))
        if isinstance(sampler, DistributedSampler) and loaders.repeats_of(sampler):
            return loaders.with_replaced(holder, sampler, Unpadded(sampler))
    return holder
