"""Lightning refuses, drops, ignores or reshuffles a sampler of the user's, or lets each rank slice its own draw.

We deal one shared draw among the ranks. Lightning still builds the rank's loader wherever it can, so that a
subclass's constructor runs as on stock, and a loader that is right on stock keeps its order.
"""

from __future__ import annotations

import copy
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
)

from ..fit.fit import changes_of, is_a, talking_coordinator
from ..fit.listener import override
from ..fit.meeting import coordinator_for
from ..fit.patch import Patch
from ..patching.targets import Target
from ..patching.versions import Releases
from ..patching.wrapping import Wraps
from ..releases.lightning import Internals, module_of, world_size_of
from . import loaders
from .dealing import Batching, DealtBatches, DealtSampler, EvaluationBatches, TrainingBatches
from .draws import Draw
from .loader_requests import LoaderRequest, on_each_loader, takes_part
from .sharding import Draws, compare_draws, shards_itself

_IN_WHOLE_BATCHES = "was dealt in whole batches, in its own order"


class Samplers(Patch):
    name = "samplers"
    repairs = "samples that are lost, repeated or reordered"
    releases = Releases("1.0")

    @staticmethod
    @override
    def targets(internals: Internals) -> list[Target]:
        return [internals.data.prepare, internals.data.make_sampler, internals.data.request]

    @staticmethod
    @override
    def install(package: str, internals: Internals, wraps: Wraps) -> None:
        on_each_loader(package, internals, wraps, _shard)
        if internals.data.misses_combined:
            _shard_combined_loaders(package, internals, wraps)

    @staticmethod
    @override
    def install_prediction(package: str, internals: Internals, wraps: Wraps) -> None:
        on_each_loader(package, internals, wraps, _predict)


def _shard(request: LoaderRequest, loader: Any) -> Any:
    if loaders.is_stream(loader) or not request.lightning_shards:
        return request.stock(loader)
    order, has_own_batches = loaders.order_of(loader), loaders.has_own_batches(loader)
    if not has_own_batches:
        if isinstance(order, DistributedSampler):  # Lightning leaves it
            return request.stock(loader)
        if not loaders.is_plain(order, loader.dataset) and _shards_itself(request, loader):
            return _left_alone(request, loader)
        rebuilt = _around_our_sampler(request, loader)
        return _by_dealing_batches(request, loader) if rebuilt is None else rebuilt
    if _can_rebuild_batches(request, loader):
        rebuilt = _around_our_sampler(request, loader)
        if rebuilt is not None and rebuilt.batch_sampler is not None and not _is_unsharded(request, loader, rebuilt):
            return rebuilt
    return _left_alone(request, loader) if _shards_itself(request, loader) else _by_dealing_batches(request, loader)


def _left_alone(request: LoaderRequest, loader: Any) -> Any:
    name = type(loader.batch_sampler if loaders.has_own_batches(loader) else loader.sampler).__name__
    changes_of(request.trainer).note("samplers", f"{name} shards by itself, and was not sharded again", name)
    return request.unsharded(loader)


def _predict(request: LoaderRequest, loader: Any) -> Any:
    """Whether the ranks' draws differ shows only later, so `diagnostics/predictions.py` looks at that."""
    order = loaders.order_of(loader)
    if loaders.has_own_batches(loader):
        is_stocks = _can_rebuild_batches(request, loader)
    else:
        keeps_order = loaders.is_torchs_random(order) or request.is_predicting
        is_wrapped_rightly = request.internals.data.wraps_samplers and keeps_order
        is_stocks = (
            isinstance(order, DistributedSampler) or loaders.is_plain(order, loader.dataset) or is_wrapped_rightly
        )
    if not request.lightning_shards or loaders.is_stream(loader):
        return request.stock(loader)
    changes, name = changes_of(request.trainer), type(order).__name__
    if not is_stocks:
        changes.note("samplers", f"{name} would keep its order and its batches", name)
        return request.stock(loader)
    try:
        return request.stock(loader)
    except Exception:
        changes.note("samplers", "Lightning cannot build a loader again, whose batches would be dealt in turn", name)
        raise


def _can_rebuild_batches(request: LoaderRequest, loader: Any) -> bool:
    """Lightning builds a batch sampler of another class again. That loses nothing if its sampler was plain."""
    order = loaders.order_of(loader)
    can_inject = request.is_predicting or type(loader.batch_sampler) is not BatchSampler
    return can_inject and (loaders.is_plain(order, loader.dataset) or type(order) is DistributedSampler)


def _around_our_sampler(request: LoaderRequest, loader: Any) -> Any:
    """The loader that Lightning builds. None if it cannot, or if the constructor throws the sampler away."""
    source, made = loader.sampler, []

    def make_sampler(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        made.append(_sharing_one_draw(wrapped(*args, **kwargs), loader, request))
        return made[-1]

    wraps, target = Wraps(), request.internals.data.make_sampler
    wraps.wrap(target.owner(request.package), target.name, make_sampler)
    # Lightning would refuse the user's sampler before it asks for one of its own.
    can_wrap = request.internals.data.wraps_samplers and loaders.length_of(source) is not None
    is_accepted = can_wrap or loaders.is_plain(source, loader.dataset)
    try:
        result = request.stock(
            loader if is_accepted else loaders.twin_of(loader, sampler=SequentialSampler(loader.dataset))
        )
    except Exception:  # it cannot build this loader, or its batch sampler, a second time
        return None
    finally:
        wraps.undo()
    if not made:
        return result if is_accepted else request.stock(loader)
    is_used = loaders.has_own_batches(loader) or any(each is made[-1] for each in loaders.samplers_in(result))
    return result if is_used or not _is_unsharded(request, loader, result) else None


def _sharing_one_draw(stock: Any, loader: Any, request: LoaderRequest) -> Any:
    source, is_wrapper = loader.sampler, loaders.wrapped_sampler(stock) is not None
    is_random = loaders.is_torchs_random(source)
    if loaders.is_plain(source, loader.dataset) and not (is_wrapper and is_random):
        return stock
    draw = Draw(source, loader.dataset, talking_coordinator, request.is_training, stock_draws=is_wrapper)
    keeps_stocks_order = is_wrapper and (is_random or not stock.shuffle)
    draw.change = None if keeps_stocks_order else "was dealt in its own order"
    # Any samples of a random draw make a batch that one device could have had. A prediction has no use for one.
    if not (is_random or request.is_predicting) and (loader.batch_size or 1) > 1:
        draw.change = _IN_WHOLE_BATCHES
        dealer = TrainingBatches if request.is_training else EvaluationBatches
        return dealer(draw, stock, Batching(loader.batch_size, loader.drop_last))
    shuffle = stock.shuffle and is_random
    if loaders.wrapped_sampler(stock) is not source or hasattr(source, "set_epoch"):  # which ours passes on
        return DealtSampler(draw, stock, shuffle, pads=not request.is_predicting)
    stock.dataset, stock.shuffle = draw, shuffle
    return stock


def _by_dealing_batches(request: LoaderRequest, loader: Any) -> Any:
    # We draw a whole epoch ahead, so a loader that saves its position would resume at the epoch's end.
    if loaders.keeps_an_iterator(loader) or hasattr(loader, "load_state_dict"):
        return request.stock(loader)
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    source, are_batches = getattr(loader, name), name == "batch_sampler"
    repeater = source if _repeats_epochs(source, loader) else None
    if repeater is not None:
        source = repeater.sampler
    draw = Draw(source, loader.dataset, talking_coordinator, request.is_training, False, are_batches)
    draw.change = _IN_WHOLE_BATCHES
    dealt = DealtBatches(
        draw, request.trainer.global_rank, world_size_of(request.trainer), pads=not request.is_predicting
    )
    if repeater is not None:
        dealt = loaders.twin_of(repeater, sampler=dealt)
    recorder = request.internals.data.index_recorder
    if request.is_predicting and recorder and are_batches:
        dealt = getattr(recorder.owner(request.package), recorder.name)(dealt)
    return loaders.twin_of(loader, **{name: dealt})


def _repeats_epochs(source: Any, loader: Any) -> bool:
    """It has no length, and the loader's is that of the sampler inside it. So an epoch is one pass of that one."""
    inner_length = loaders.length_of(loaders.fields_of(source).get("sampler"))
    return loaders.length_of(source) is None and inner_length is not None and inner_length == loaders.length_of(loader)


def _is_unsharded(request: LoaderRequest, loader: Any, rebuilt: Any) -> bool:
    """Whether every rank draws the same from the loader that Lightning has built, as if it ignored its sampler."""
    if loaders.length_of(rebuilt) != loaders.length_of(loader) or not loaders.iterates_as(loader, DataLoader):
        return False
    with coordinator_for(request.trainer) as coordinator:
        are_batches = rebuilt.batch_sampler is not None
        source = rebuilt.batch_sampler if are_batches else rebuilt.sampler
        return coordinator is not None and compare_draws(source, are_batches, coordinator) is Draws.SAME


def _shards_itself(request: LoaderRequest, loader: Any) -> bool:
    are_batches = loaders.has_own_batches(loader)
    source = loader.batch_sampler if are_batches else loader.sampler
    if loaders.iterates_as(source, RandomSampler, WeightedRandomSampler):
        return False
    count, whole = loaders.length_of(source) or 0, loaders.length_of(loader.dataset) or 0
    batch_size = (getattr(source, "batch_size", None) or 1) if are_batches else 1
    is_short = (count - 1) * batch_size * world_size_of(request.trainer) <= whole
    with coordinator_for(request.trainer) as coordinator:
        if coordinator is None:  # with no draws to compare, we go by what Lightning itself looks for
            return any(isinstance(each, DistributedSampler) for each in loaders.samplers_in(loader))
        return shards_itself(source, are_batches, is_short, coordinator)


def _shard_combined_loaders(package: str, internals: Internals, wraps: Wraps) -> None:
    def request(wrapped: Any, trainer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = wrapped(*args, **kwargs)
        if not takes_part(trainer, package, internals):
            return result
        # The stage is told by its name, or in 1.2 by its hook.
        stages = ("train", module_of(trainer).train_dataloader)
        is_training = any(each in stages for each in (*args, *kwargs.values()))
        prepare = getattr(trainer, internals.data.prepare.name)

        def shard(loader: Any) -> Any:
            sharded = prepare(loader, is_training)
            if sharded is not loader:
                changes_of(trainer).note("samplers", "the loaders inside a CombinedLoader were sharded", "combined")
            return sharded

        return _with_combined(result, package, shard, is_inside=False)

    wraps.wrap(internals.data.request.owner(package), internals.data.request.name, request)


def _with_combined(value: Any, package: str, prepare: Any, is_inside: bool) -> Any:
    """A copy of a nest of loaders, in which those inside a CombinedLoader are prepared."""
    if not loaders.loaders_in(value):
        return value
    if isinstance(value, DataLoader):
        return prepare(value) if is_inside else value
    if is_a(value, "CycleIterator", package):
        return _with_combined(value.loader, package, prepare, is_inside)
    if is_a(value, "CombinedLoader", package):
        combined = loaders.twin_of(value, loaders=_with_combined(value.loaders, package, prepare, is_inside=True))
        if combined.mode == "max_size_cycle":
            combined._wrap_loaders_max_size_cycle()
        return combined
    if isinstance(value, dict):
        nest = copy.copy(value)
        nest.update({key: _with_combined(each, package, prepare, is_inside) for key, each in value.items()})
        return nest
    if type(value) in (list, tuple):
        return type(value)(_with_combined(each, package, prepare, is_inside) for each in value)
    return value
