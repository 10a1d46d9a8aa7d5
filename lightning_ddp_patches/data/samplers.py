"""Lightning refuses, drops, ignores or reshuffles a sampler of the user's, or lets each rank slice its own draw.

We deal one shared draw among the ranks, with the shapes that a DistributedSampler gives. Lightning still builds the
rank's loader wherever it can, so that a subclass's constructor runs as on stock.
"""

from __future__ import annotations

import contextlib
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, Sampler, SequentialSampler

from ..fit.attendance import ranks_at_loader_setup
from ..fit.fit import changes_of
from ..fit.listener import override
from ..fit.patch import Patch
from ..patching.targets import Target
from ..patching.versions import Releases
from ..patching.wrapping import Wraps
from ..releases.lightning import Internals, world_size_of
from . import loaders
from .combined_loaders import shard_combined_loaders
from .dealing import DealtBatches, DealtSampler, draw_of
from .draws import Draw, agree_on_states
from .loader_requests import LoaderRequest, on_each_loader
from .own_shards import shards_itself

_SHARDS_ITSELF = "gives the ranks different samples. Stock would have sharded it again, or crashed. It was left whole"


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
            shard_combined_loaders(package, internals, wraps)

    @override
    def on_batches_due(self) -> None:
        if self.fit.can_meet:
            agree_on_states(draws_in(self.fit.trainer.train_dataloader), self.fit.ranks)

    @override
    def on_validation_due(self) -> None:
        if self.fit.evaluates_in_lockstep:
            agree_on_states(draws_in(self.fit.trainer.val_dataloaders), self.fit.ranks)


def draws_in(nest: Any) -> list[Draw]:
    samplers = (sampler for loader in loaders.loaders_in(nest) for sampler in loaders.samplers_in(loader))
    return list({id(draw): draw for draw in map(draw_of, samplers) if draw is not None}.values())


def _shard(request: LoaderRequest, loader: Any) -> Any:
    if loaders.is_stream(loader) or not request.lightning_shards:
        return request.stock(loader)
    if loaders.has_own_batches(loader):
        return _shard_batches(request, loader)
    if isinstance(loader.sampler, DistributedSampler):  # Lightning leaves it
        return request.stock(loader)
    return _shard_samples(request, loader)


# A loader that was given `sampler=`, or `shuffle=`.


def _shard_samples(request: LoaderRequest, loader: Any) -> Any:
    source, made = loader.sampler, []

    def make_sampler(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        made.append(_sampler_of_rank(request, loader, wrapped(*args, **kwargs)))
        return made[-1]

    # Lightning would refuse the user's sampler before it asks for one of its own.
    can_wrap = request.internals.data.wraps_samplers and loaders.length_of(source) is not None
    is_accepted = can_wrap or loaders.is_plain(source, loader.dataset)
    offered = loader if is_accepted else loaders.twin_of(loader, sampler=SequentialSampler(loader.dataset))
    target, built = request.internals.data.make_sampler, None
    with Wraps() as wraps, contextlib.suppress(Exception):  # it may be unable to build this loader a second time
        wraps.wrap(target.owner(request.package), target.name, make_sampler)
        built = request.stock(offered)
    if built is not None and not made:  # it does not shard this one
        return built if is_accepted else request.stock(loader)
    if built is not None and not _has_thrown_away(made[-1], loader, built):
        return built
    if loaders.keeps_an_iterator(loader) or hasattr(loader, "load_state_dict"):
        return request.stock(loader) if built is None else built
    # The user's loader serves, with our sampler in the place of theirs.
    rank, size = request.trainer.global_rank, world_size_of(request.trainer)
    sampler = made[-1] if made else _sampler_of_rank(request, loader, DistributedSampler(range(0), size, rank))
    what = f"Lightning cannot shard {type(loader).__name__}, so stock would have crashed or repeated it on each rank"
    changes_of(request.trainer).note("samplers", f"{what}. Its sampler was sharded", "loader")
    served = loaders.with_replaced(loader, source, sampler)
    return _with_recorder(request, served) if served.batch_sampler is not None else served


def _sampler_of_rank(request: LoaderRequest, loader: Any, stock: Any) -> Any:
    """Return what is to take the place of `stock`, which Lightning has made for this loader."""
    source, is_wrapper = loader.sampler, loaders.wrapped_sampler(stock) is loader.sampler
    is_random, is_plain = loaders.is_torchs_random(source), loaders.is_plain(source, loader.dataset)
    if is_plain and (stock.dataset is loader.dataset or (is_wrapper and not is_random)):
        return stock
    draw = Draw(source, loader.dataset, request.is_training)
    if _is_left_whole(request, loader, draw, may_shard_itself=not is_plain):
        return DealtSampler(draw, 0, 1, 1, pads=False)
    # Any samples of a random draw make a batch that one device could have had, so stock's shuffle does no harm.
    if is_wrapper and not draw.is_endless and (is_random or not request.is_training):
        stock.dataset, ranks = draw, ranks_at_loader_setup(request.trainer)
        if ranks and stock.shuffle and not ranks.are_equal(stock.seed):  # which is that of `seed_everything`
            stock.shuffle = False
            draw.change = "would have been reshuffled by each rank's own seed, which loses samples. It kept its order"
        return stock
    run_length = (loader.batch_size or 1) if request.is_training else 1
    fate = "reshuffled" if is_wrapper else "refused or replaced"
    samples = f"{run_length * stock.num_replicas} samples"
    draw.change = f"would have been {fate} by stock. Each step now covers the next {samples} of its order"
    if not request.is_training:
        draw.change = f"would have been {fate} by stock. Its samples went to the ranks in turn"
    return DealtSampler(draw, stock.rank, stock.num_replicas, run_length, pads=not request.is_predicting)


def _is_left_whole(
    request: LoaderRequest, loader: Any, draw: Draw, may_shard_itself: bool = True, stock_keeps_it: bool = False
) -> bool:
    ranks = ranks_at_loader_setup(request.trainer)
    if ranks:
        agree_on_states([draw], ranks)
    draw.is_whole = loaders.is_sharded(loader, world_size_of(request.trainer))
    if ranks and may_shard_itself:
        draw.is_whole = shards_itself(draw, loader.dataset, ranks, request.trainer, draw.is_whole, stock_keeps_it)
    draw.change = _SHARDS_ITSELF if draw.is_whole else None
    return draw.is_whole


def _has_thrown_away(sampler: Any, loader: Any, built: Any) -> bool:
    """Return True if the constructor has made a sampler of its own again, and so gives every rank all batches."""
    if any(used is sampler for used in loaders.samplers_in(built)):
        return False
    return loaders.length_of(built) == loaders.length_of(loader) and loaders.iterates_as(loader, DataLoader)


# A loader that was given `batch_sampler=`.


def _shard_batches(request: LoaderRequest, loader: Any) -> Any:
    built, fields = None, _fields_for_lightning(request, loader)
    if fields:
        with contextlib.suppress(Exception):  # its constructor may take other arguments than Lightning gives
            built = request.stock(loader)
        if built is not None and built.batch_sampler is not None and not _ignores_sampler(loader, built, fields):
            return built
    if loaders.keeps_an_iterator(loader) or hasattr(loader, "load_state_dict"):
        return request.stock(loader) if built is None else built
    source = _one_epoch_of(loader)
    draw = Draw(source, loader.dataset, request.is_training, are_batches=True)
    stock_keeps_it = built is not None and built.batch_sampler is not None
    if _is_left_whole(request, loader, draw, stock_keeps_it=stock_keeps_it):
        if stock_keeps_it:
            return built
        dealt = DealtBatches(draw, 0, 1, pads=False)
    else:
        draw.change = "would have been dropped, refused or repeated by stock. Its batches went to the ranks in turn"
        size = world_size_of(request.trainer)
        dealt = DealtBatches(draw, request.trainer.global_rank, size, pads=not request.is_predicting)
    return _with_recorder(request, loaders.with_replaced(loader, source, dealt))


def _fields_for_lightning(request: LoaderRequest, loader: Any) -> list[str]:
    """Return the batch sampler's fields in which Lightning can put a sampler of its own without loss."""
    if type(loader.batch_sampler) is BatchSampler and not request.is_predicting:  # this one it drops
        return []
    fields = loaders.fields_of(loader.batch_sampler)
    inner = {name: value for name, value in fields.items() if name == "sampler" or isinstance(value, Sampler)}
    is_plain = all(loaders.is_plain(one, loader.dataset) or type(one) is DistributedSampler for one in inner.values())
    return list(inner) if is_plain else []


def _ignores_sampler(loader: Any, built: Any, fields: list[str]) -> bool:
    """Return True if the new batch sampler is as long as the old, and no method that draws names its sampler."""
    if loaders.length_of(built) != loaders.length_of(loader) or not loaders.iterates_as(loader, DataLoader):
        return False
    kind = type(loader.batch_sampler)
    methods: list[Any] = [getattr(kind, name, None) for name in dir(kind) if name not in ("__init__", "__len__")]
    codes = [method.__code__ for method in methods if hasattr(method, "__code__")]
    for code in codes:
        codes += [constant for constant in code.co_consts if hasattr(constant, "co_names")]
    return not any(name in code.co_names for code in codes for name in fields)


def _one_epoch_of(loader: Any) -> Any:
    """Return its batch sampler, or the one inside if that only repeats it for ever and gives the loader its length."""
    outer = loader.batch_sampler
    inner = loaders.fields_of(outer).get("sampler")
    is_repeated = loaders.length_of(outer) is None and loaders.length_of(inner) is not None
    return inner if is_repeated and loaders.length_of(inner) == loaders.length_of(loader) else outer


def _with_recorder(request: LoaderRequest, loader: Any) -> Any:
    """Wrap a prediction's batch sampler as Lightning does, to tell the callbacks which samples a batch has."""
    recorder = request.internals.data.index_recorder
    if not (request.is_predicting and recorder):
        return loader
    recording = getattr(recorder.owner(request.package), recorder.name)(loader.batch_sampler)
    return loaders.twin_of(loader, batch_sampler=recording)
