"""Lightning refuses, drops, ignores or reshuffles a sampler of the user's, or lets each rank slice its own draw.

We deal one shared draw among the ranks. Lightning still builds the rank's loader wherever it can, so that a
subclass's constructor runs as on stock, and a loader that is right on stock keeps its order.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from typing import Any, Callable, Optional

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SequentialSampler

from ..fit.fit import is_a, talking_coordinator
from ..fit.listener import override
from ..fit.patch import Patch
from ..patching.targets import Target
from ..patching.versions import Releases
from ..patching.wrapping import Wraps
from ..releases.lightning import Internals, module_of, world_size_of
from . import loaders
from .dealing import DealtBatches, DealtSampler
from .draws import Draw, gives_disjoint_shards
from .loader_requests import LoaderRequest, on_each_loader, takes_part

_NAMES_OF_RANK = ("rank", "global_rank", "process_index", "shard_id")
_NAMES_OF_SIZE = ("num_replicas", "world_size", "num_processes", "num_shards")

_ShardsItself = Callable[[], Optional[bool]]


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


def _shard(request: LoaderRequest, loader: Any) -> Any:
    if loaders.is_stream(loader) or not request.lightning_shards:
        return request.stock(loader)
    has_own_batches = loaders.has_own_batches(loader)
    order = loaders.order_of(loader)
    # Only when it is needed, and then once, because it may try the sampler out.
    shards_itself = functools.lru_cache(maxsize=None)(lambda: _shards_itself(request, loader))
    # Lightning puts its own sampler into a batch sampler of another class, and that is right if the old one was plain.
    can_inject = request.is_predicting or type(loader.batch_sampler) is not BatchSampler
    is_replaceable = loaders.is_plain(order, loader.dataset) or type(order) is DistributedSampler
    if has_own_batches and can_inject and is_replaceable:
        return _by_lightning(request, loader, shards_itself)
    if shards_itself():
        return request.unsharded(loader)
    if shards_itself() is None and has_own_batches and can_inject:
        with contextlib.suppress(Exception):  # where Lightning can build it, that may be right
            return request.stock(loader)
    return (_by_dealing_batches if has_own_batches else _by_lightning)(request, loader, shards_itself)


def _by_lightning(request: LoaderRequest, loader: Any, shards_itself: _ShardsItself) -> Any:
    source, made = loader.sampler, []
    is_plain = loaders.is_plain(source, loader.dataset)

    def make_sampler(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        made.append(_sharing_one_draw(wrapped(*args, **kwargs), source, loader.dataset, request))
        return made[-1]

    wraps, target = Wraps(), request.internals.data.make_sampler
    wraps.wrap(target.owner(request.package), target.name, make_sampler)
    # Lightning would refuse the user's sampler before it asks for one of its own.
    is_accepted = is_plain or (request.internals.data.wraps_samplers and loaders.length_of(source) is not None)
    try:
        result = request.stock(
            loader if is_accepted else loaders.twin_of(loader, sampler=SequentialSampler(loader.dataset))
        )
    except Exception:  # it cannot build this loader, or its batch sampler, a second time
        if loaders.keeps_an_iterator(loader):
            raise
        return _by_dealing_batches(request, loader, shards_itself)
    finally:
        wraps.undo()
    if not made:
        return result if is_accepted else request.stock(loader)
    is_used = any(each is made[-1] for each in loaders.samplers_in(result))
    # A batch sampler can hold a sampler and never draw from it.
    is_doubtful = not is_used or loaders.has_own_batches(loader)
    is_unsharded = is_doubtful and loaders.length_of(result) == loaders.length_of(loader) != 1
    was_dropped = loaders.has_own_batches(loader) and result.batch_sampler is None
    is_whole = is_unsharded and loaders.iterates_as(loader, DataLoader) and len(made[-1]) > _largest_batch(loader)
    if was_dropped or (is_whole and shards_itself() is False):
        return _by_dealing_batches(request, loader, shards_itself)
    return result


def _largest_batch(loader: Any) -> int:
    return int(getattr(loader.batch_sampler, "batch_size", None) or 1)


def _sharing_one_draw(stock: Any, source: Any, dataset: Any, request: LoaderRequest) -> Any:
    is_wrapper = loaders.wrapped_sampler(stock) is not None
    if loaders.is_plain(source, dataset) and not (is_wrapper and loaders.is_torchs_random(source)):
        return stock
    shuffle = stock.shuffle and loaders.is_torchs_random(source)
    draw = Draw(source, dataset, talking_coordinator, request.is_training, stock_draws=is_wrapper)
    if loaders.wrapped_sampler(stock) is not source:
        return DealtSampler(draw, stock, shuffle, pads=not request.is_predicting)
    stock.dataset, stock.shuffle = draw, shuffle
    return stock


def _by_dealing_batches(request: LoaderRequest, loader: Any, shards_itself: _ShardsItself) -> Any:
    if shards_itself():
        return request.unsharded(loader)
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    draw = Draw(getattr(loader, name), loader.dataset, talking_coordinator, request.is_training, stock_draws=False)
    dealt = DealtBatches(
        draw, request.trainer.global_rank, world_size_of(request.trainer), pads=not request.is_predicting
    )
    recorder = request.internals.data.index_recorder
    if request.is_predicting and recorder and name == "batch_sampler":
        dealt = getattr(recorder.owner(request.package), recorder.name)(dealt)
    return loaders.twin_of(loader, **{name: dealt})


def _shards_itself(request: LoaderRequest, loader: Any) -> bool | None:
    """None if only a trial would tell, and the ranks have yet to meet."""
    size, rank = world_size_of(request.trainer), request.trainer.global_rank
    for sampler in loaders.samplers_in(loader):
        fields = {name.lstrip("_"): value for name, value in getattr(sampler, "__dict__", {}).items()}
        numbers = {name: value for name, value in fields.items() if isinstance(value, int)}
        knows_its_place = size in map(numbers.get, _NAMES_OF_SIZE) and rank in map(numbers.get, _NAMES_OF_RANK)
        if knows_its_place or isinstance(sampler, DistributedSampler):
            return True
    has_own_batches = loaders.has_own_batches(loader)
    source = loader.batch_sampler if has_own_batches else loader.sampler
    count, whole, coordinator = loaders.length_of(source), loaders.length_of(loader.dataset), talking_coordinator()
    if count is None or whole is None or hasattr(source, "replacement"):
        return False
    # Only a sampler that is short enough to be a shard is tried out.
    is_short = (count - 1) * (_largest_batch(loader) if has_own_batches else 1) * size <= whole
    return is_short and (gives_disjoint_shards(source, coordinator) if coordinator else None)


def _shard_combined_loaders(package: str, internals: Internals, wraps: Wraps) -> None:
    def request(wrapped: Any, trainer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = wrapped(*args, **kwargs)
        if not takes_part(trainer, package, internals):
            return result
        # The stage is told by its name, or in 1.2 by its hook.
        stages = ("train", module_of(trainer).train_dataloader)
        is_training = any(each in stages for each in (*args, *kwargs.values()))
        prepare = getattr(trainer, internals.data.prepare.name)
        return _with_combined(result, package, lambda loader: prepare(loader, is_training), is_inside=False)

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
