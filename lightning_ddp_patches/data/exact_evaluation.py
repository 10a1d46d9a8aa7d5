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
from ..fit.gathers import mismatch_before
from ..fit.listener import override
from ..fit.patch import Patch
from ..patching.messages import PREFIX
from ..patching.settings import ENABLE_VARIABLE
from ..patching.targets import Target
from ..patching.versions import Releases
from ..patching.wrapping import Wraps
from ..ranks.positions import Position, Topic
from ..releases.lightning import Internals, fit_targets, world_size_of
from ..releases.pytorch import name_of_buffer_broadcast
from . import loaders
from .dealing import DealtBatches, Unpadded
from .loader_requests import LoaderRequest, changed, on_each_loader
from .metric_lists import gather_uneven_lists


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
            self.note_change("the samples that even the ranks' shares out were not repeated")
            progress = self.fit.coordinator.progress
            self._during_evaluation.enter_context(changed(progress, "before_users_collective", self._before_gather))

    def _before_gather(self, name: str, args: tuple[Any, ...]) -> None:
        coordinator = self.fit.coordinator
        mismatch = mismatch_before(name, args, coordinator)
        if mismatch and mismatch.other_shapes:
            others = " or ".join(mismatch.other_shapes)
            fault = f"gathers or reduces a tensor of shape {mismatch.shapes} where another rank has {others}"
        elif mismatch and coordinator.progress.is_among_batches and any(map(_has_no_batch_left, mismatch.absent)):
            fault = "has a collective in a step for which another rank has no batch"
        else:
            return
        raise RuntimeError(
            f"{PREFIX}exact_evaluation leaves the ranks with different numbers of samples, and rank {coordinator.rank} "
            f"{fault}. Gather once at the epoch's end with torch.distributed.all_gather_object, or use torchmetrics, "
            f"or take exact_evaluation out of {ENABLE_VARIABLE}."
        )

    def _broadcast_buffers_once(self) -> None:
        wrapper = self.fit.wrapper
        if wrapper is None or not wrapper.broadcast_buffers or next(wrapper.module.buffers(), None) is None:
            return
        if self.fit.can_talk and self.fit.coordinator.ask(Topic.EVALUATION_START).all_came:
            if wrapper.require_forward_param_sync:
                with torch.no_grad():
                    getattr(wrapper, name_of_buffer_broadcast(wrapper))()
            # As a first forward would leave it. Lightning's own wrapper broadcasts at every forward.
            wrapper.require_forward_param_sync = type(wrapper).__name__ == "LightningDistributedDataParallel"
            self._during_evaluation.enter_context(changed(wrapper, "broadcast_buffers", False))

    @override
    def on_evaluation_end(self) -> None:
        self._during_evaluation.close()


def _has_left_out_repeats(trainer: Any) -> bool:
    leaves = loaders.loaders_in(trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders)
    return any(isinstance(each, Unpadded) for loader in leaves for each in loaders.samplers_in(loader))


def _has_no_batch_left(position: Position) -> bool:
    return position.question is not None and position.question.topic is Topic.EPOCH_VALUES


def _without_repeats(request: LoaderRequest, loader: Any) -> Any:
    if request.is_training or loaders.is_stream(loader):
        return request.stock(loader)
    size, rank = world_size_of(request.trainer), request.trainer.global_rank
    is_plain = loaders.is_plain(loader.sampler, loader.dataset) and not loaders.has_own_batches(loader)
    if request.is_predicting and request.lightning_shards and is_plain and 0 < len(loader.dataset) < size:
        # Lightning's sampler for predictions does not pad, but refuses a rank with nothing.
        changes_of(request.trainer).note("exact_evaluation", "some ranks predicted nothing", "prediction")
        sampler = Unpadded(DistributedSampler(loader.dataset, size, rank, shuffle=False))
        batches = loader.batch_sampler and BatchSampler(sampler, loader.batch_size, drop_last=False)
        return request.unsharded(loaders.twin_of(loader, sampler=sampler, batch_sampler=batches))
    result = request.stock(loader)
    return result if loaders.keeps_an_iterator(result) else _unpadded(result)


def _unpadded(holder: Any) -> Any:
    """Itself, if nothing in it pads."""
    if isinstance(holder, Unpadded):
        return holder
    if isinstance(holder, DealtBatches):
        return holder if loaders.length_of(holder) is None else Unpadded(holder)
    if isinstance(holder, DistributedSampler):
        return Unpadded(holder) if loaders.repeats_of(holder) else holder
    inner = {id(each) for each in loaders.inner_samplers(holder)}
    fields = {name: each for name, each in loaders.fields_of(holder).items() if id(each) in inner}
    changes = {name: _unpadded(each) for name, each in fields.items()}
    is_same = all(changes[name] is fields[name] for name in fields)
    return holder if is_same else loaders.twin_of(holder, **changes)
