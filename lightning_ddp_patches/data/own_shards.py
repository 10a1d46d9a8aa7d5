"""Finds out whether a sampler gives each rank samples of its own, from the start of the ranks' real first draws."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import math
import weakref
import zlib
from collections import Counter
from typing import Any

from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from ..patching.messages import warn
from ..ranks.collectives import Ranks
from .draws import Draw
from .loaders import fields_of, iterates_as, key_of, length_of, samplers_in

_ITEMS_OF_ENDLESS = 16
_SAMPLES_COMPARED = 256
_MOST = 0.9
_known: weakref.WeakKeyDictionary[Any, dict[Any, bool]] = weakref.WeakKeyDictionary()  # by trainer, for reloads


def shards_itself(
    draw: Draw, dataset: Any, ranks: Ranks, trainer: Any, holds_shard: bool, stock_keeps_it: bool
) -> bool:
    """Return True if it gives each rank samples of its own. It is a collective.

    A short one that holds a DistributedSampler does, and a long one that holds none does not. Of any other, the ranks'
    draws from one random state show it. They are also compared if `stock_keeps_it` whole, since batches may be short.
    """
    sampler = draw._sampler
    if iterates_as(sampler, RandomSampler, WeightedRandomSampler):
        return False
    known, kind = _known.setdefault(trainer, {}), (type(sampler), draw.is_training, length_of(sampler))
    is_long, is_new = ranks.highest([not _is_short(draw, dataset, ranks.size), kind not in known])
    if bool(is_long) != holds_shard and not (is_long and stock_keeps_it):
        return holds_shard
    if is_new:
        samples = _first_samples(draw)
        if draw.is_lazy:
            known[kind] = not ranks.are_equal(samples)
        else:
            known[kind] = _are_shards(samples, _holds_rank(sampler, ranks.rank), ranks)
        if not known[kind] and ranks.rank == 0 and _looks_distributed(sampler, ranks.size):
            warn(
                f"{type(sampler).__name__} looks as if it shards by itself, but the ranks' draws are not disjoint, so "
                "it is sharded again. If each rank is meant to get all that it yields, set "
                "use_distributed_sampler=False, or before Lightning 2.0 replace_sampler_ddp=False."
            )
        if known[kind] and ranks.rank == 0 and not stock_keeps_it and _looks_whole(draw, samples, dataset):
            warn(
                f"{type(sampler).__name__} gives the ranks different batches, so it is taken to shard by itself. But "
                "they seem to cover the whole data set. If it does not shard, give its generator one seed on all ranks."
            )
    return known[kind]


def _is_short(draw: Draw, dataset: Any, size: int) -> bool:
    """Return True if it may be no longer than a shard."""
    batch_size = (getattr(draw._sampler, "batch_size", None) or 1) if draw.are_batches else 1
    count = length_of(draw._sampler) or 0
    return bool((count - 1) * batch_size * size <= (length_of(dataset) or 0))


def _first_samples(draw: Draw) -> list[Any]:
    sampler = draw._sampler
    if iterates_as(sampler, SubsetRandomSampler):
        return list(map(key_of, sampler.indices))
    if not draw.is_lazy and not hasattr(sampler, "__dict__"):  # a list, a range or an array, which needs no draw
        return list(map(key_of, sampler))
    count = 1 if draw.are_batches and not draw.is_endless else _ITEMS_OF_ENDLESS if draw.is_lazy else None
    with contextlib.suppress(Exception):  # it may not be ready before its epoch. If it is broken, it raises again there
        return list(map(key_of, draw.begin(count)))
    return []


def _holds_rank(sampler: Any, rank: int) -> bool:
    fields = (fields_of(one).items() for one in (sampler, *samplers_in(sampler)))
    return any("rank" in name and type(value) is int and value == rank for name, value in itertools.chain(*fields))


def _looks_distributed(sampler: Any, size: int) -> bool:
    """Return True if it has a DistributedSampler's `rank` and `num_replicas`. That is a guess, so it only warns."""
    fields = fields_of(sampler)
    return "rank" in fields and type(fields.get("num_replicas")) is int and fields["num_replicas"] == size


def _looks_whole(draw: Draw, batches: list[Any], dataset: Any) -> bool:
    """Return True if batches like the first would make most of the data set. That is a guess, so it only warns."""
    if not (draw.are_batches and batches and isinstance(batches[0], tuple)) or _holds_rank(draw._sampler, 0):
        return False
    return (length_of(draw._sampler) or 0) * len(batches[0]) >= _MOST * (length_of(dataset) or math.inf)


def _are_shards(samples: list[Any], holds_rank: bool, ranks: Ranks) -> bool:
    """Return True if the ranks' draws hardly overlap. The lowest hashes are a fair pick, and the same on each rank."""
    lowest = heapq.nsmallest(_SAMPLES_COMPARED, {zlib.crc32(repr(sample).encode()) for sample in samples})
    of_ranks, hold_ranks = zip(*ranks.gather((lowest, holds_rank)))
    counts = Counter(itertools.chain(*of_ranks))
    picked = sorted(counts)[:_SAMPLES_COMPARED]
    shared = sum(counts[sample] > 1 for sample in picked)  # shards may be padded to one length
    # Shards that repeat samples on purpose overlap, but so do subsets that each rank has chosen by chance.
    return 4 * shared < len(picked) or (all(hold_ranks) and not ranks.are_equal(samples))
