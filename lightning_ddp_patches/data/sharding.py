"""Whether a sampler gives each rank samples of its own. Only the ranks' draws can show that."""

from __future__ import annotations

import enum
import zlib
from collections import Counter
from typing import Any, NamedTuple

from ..ranks.collectives import Alike
from ..ranks.coordinator import Coordinator
from ..ranks.positions import Topic
from ..ranks.tallies import Tallies, Tally
from .draws import agree_on_states, are_disjoint, digest_of, samples_in
from .loaders import fields_of, length_of, samplers_in
from .trials import Pass, spare, streams_of, trial_draws

_MOST_ITEMS = 1_000_000
_ITEMS_OF_ENDLESS = 1024
_NO_PASS = Pass([], None)


class Draws(enum.Enum):
    """How the ranks' draws from one random state compare."""

    SAME = enum.auto()  # the same samples, in whatever order
    DISJOINT = enum.auto()
    OVERLAPPING = enum.auto()  # but different, and each rank's is the same when it is drawn again
    UNKNOWN = enum.auto()  # it cannot be tried out, or cannot be seeded


class _TrialVote(NamedTuple):
    samples: Alike
    has_failed: int


class _RepeatVote(NamedTuple):
    is_erratic: int


class _RankVote(NamedTuple):
    draws_by_rank: int


def shards_itself(sampler: Any, are_batches: bool, is_short: bool, coordinator: Coordinator) -> bool:
    """`is_short` if its length is no more than a shard's. A trial costs a draw, so it needs some such reason."""
    is_endless = length_of(sampler) is None
    mine: Tallies = {"is worth a trial": Tally.of(is_short or is_endless)}
    for depth, each in enumerate([sampler, *samplers_in(sampler)]):
        for name, value in fields_of(each).items():
            if type(value) is int and value == coordinator.rank:
                mine[depth, name] = Tally.of(1)
    tallies = coordinator.ask(Topic.DRAW, "a sampler's fields", mine).tallies
    is_worth_a_trial = tallies.pop("is worth a trial").highest
    rank_fields = [field for field, each in tallies.items() if each.ranks == coordinator.size]
    holds_rank = bool(rank_fields)  # perhaps only for its log lines
    if not (is_worth_a_trial or holds_rank):
        return False
    draws = compare_draws(sampler, are_batches, coordinator)
    if draws is Draws.SAME and holds_rank and is_worth_a_trial:
        # Shards are equal if each sample is repeated once for each rank.
        is_by_rank = _draws_by_rank(sampler, are_batches, rank_fields, coordinator.size)
        return bool(coordinator.vote(_RankVote(is_by_rank)).draws_by_rank)
    # Shards overlap if they are drawn with replacement, but so do subsets that each rank has chosen by chance.
    return draws is Draws.DISJOINT or (draws is Draws.OVERLAPPING and (holds_rank or is_endless))


def _draws_by_rank(sampler: Any, are_batches: bool, rank_fields: list[Any], size: int) -> bool:
    """Whether a copy draws other samples if it is given a rank beyond the last."""
    twin, states = spare(sampler), streams_of(sampler).get()
    twins, originals = [twin, *samplers_in(twin)], [sampler, *samplers_in(sampler)]
    for depth, name in rank_fields:
        if twins[depth] is not originals[depth]:
            object.__setattr__(twins[depth], name, getattr(twins[depth], name) + size)
    most = _ITEMS_OF_ENDLESS if length_of(sampler) is None else _MOST_ITEMS
    own, other = (next(trial_draws(each, states, most), _NO_PASS).keys for each in (sampler, twin))
    return bool(other) and Counter(samples_in(own, are_batches)) != Counter(samples_in(other, are_batches))


def compare_draws(sampler: Any, are_batches: bool, coordinator: Coordinator) -> Draws:
    states = agree_on_states(coordinator, streams_of(sampler).get(), None, "a trial")
    if not states:
        return Draws.UNKNOWN
    is_endless = length_of(sampler) is None
    most = _ITEMS_OF_ENDLESS if is_endless else _MOST_ITEMS
    items = next(trial_draws(sampler, states, most), _NO_PASS).keys
    samples = samples_in(items, are_batches)
    # A part of an endless draw has every sample many times, so there the order has to tell.
    digest = digest_of(items) if is_endless else Alike(sum(zlib.crc32(repr(each).encode()) for each in samples))
    vote = coordinator.vote(_TrialVote(digest, not items))
    if vote.samples.is_unanimous:
        return Draws.UNKNOWN if vote.has_failed else Draws.SAME
    again = next(trial_draws(sampler, states, most), _NO_PASS).keys
    if coordinator.vote(_RepeatVote(again != items)).is_erratic:
        return Draws.UNKNOWN
    return Draws.DISJOINT if are_disjoint(coordinator, items, are_batches) else Draws.OVERLAPPING
