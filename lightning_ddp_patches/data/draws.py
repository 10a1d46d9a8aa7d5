"""One draw of a user's sampler that all ranks share. Each draws it for itself, from rank 0's random states."""

from __future__ import annotations

import copy
import itertools
import pickle
import zlib
from collections import deque
from typing import Any, Callable, Hashable, Iterator, List, NamedTuple, Optional

import torch
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from ..fit.fit import note_change
from ..patching.messages import warn
from ..ranks.collectives import Alike
from ..ranks.coordinator import Coordinator
from ..ranks.masks import members_of
from ..ranks.positions import StepId, Topic
from ..ranks.tallies import tallies_of
from .loaders import is_torchs_random, iterates_as, length_of, twin_of
from .random_streams import States, draw_from_each_global
from .trials import key_of, spare, streams_of

FindCoordinator = Callable[[], Optional[Coordinator]]

_LONGEST_LIST = 1_000_000  # unless the data set is about as long
_ITEMS_COMPARED = 1024
_ITEMS_AT_A_TIME = 256  # of a sampler that has no length


class _DrawVote(NamedTuple):
    items: Alike
    needed_shared_states: int = 0
    is_random: int = 0


class Draw(List[Any]):
    """The epoch's items, after `reset`. It stands where Lightning's wrapper keeps its own list of them."""

    def __init__(
        self,
        sampler: Any,
        dataset: Any,
        find_coordinator: FindCoordinator,
        is_training: bool,
        stock_draws: bool,
        are_batches: bool = False,
    ) -> None:
        super().__init__()
        self.change: str | None = None  # how stock would have dealt it otherwise
        self._are_batches = are_batches
        self._sampler, self._dataset_size = sampler, length_of(dataset)
        self._find_coordinator, self._stock_draws = find_coordinator, stock_draws
        self._is_training = is_training
        self._subject = f"{type(sampler).__name__} {is_training}"
        self._is_fixed = False  # an evaluation's order, which needed no random numbers and was alike on all ranks
        # Of the last draw at which the ranks met:
        self._met_at: StepId | None = None
        self._before: States = {}
        self._after: States = {}  # empty if the ranks' own states were as good

    def __copy__(self) -> Draw:
        """For a trial, which the other ranks have no part in."""
        return Draw(self._sampler, range(self._dataset_size or 0), lambda: None, True, False, self._are_batches)

    def __len__(self) -> int:
        return len(self._sampler)

    @property
    def is_endless(self) -> bool:
        """Or as good as that, like the 1e10 samples with which people ask for an epoch that never ends."""
        count = length_of(self._sampler)
        return count is None or count > max(_LONGEST_LIST, 10 * (self._dataset_size or 0))

    def next_pass(self) -> Iterator[Any]:
        if self.is_endless:
            return self._stream()
        self.reset()
        return iter(self)

    def reset(self) -> None:
        self.clear()
        self._note(self.change)
        if self._is_fixed:
            self.extend(self._sampler)
            return
        streams, coordinator = streams_of(self._sampler), self._find_coordinator()
        own = streams.get()
        agreed = (
            agree_on_states(coordinator, own, (self._dataset_size, len(self)), self._subject) if coordinator else None
        )
        shared = dict((self._states_for_lone_draw(coordinator) if agreed is None else agreed) or own)
        start, second_draw = dict(shared), _second_draw(self._sampler) if shared != own and self._stock_draws else None
        with streams.swapped(shared):
            self.extend(self._sampler)
        used = [name for name in own if shared[name] != start.get(name, own[name])]
        were_alike = all(start.get(name) == own[name] for name in used)
        if were_alike:
            streams.set({name: shared[name] for name in used})
        elif second_draw:
            second_draw()  # so that this rank's streams end where stock leaves them
        if coordinator and agreed:
            is_shared_needed = self._verify(coordinator, were_alike, is_random=bool(used))
            self._met_at, self._before, self._after = coordinator.step, start, shared if is_shared_needed else {}
        elif self._after:
            self._after = shared

    def _stream(self) -> Iterator[Any]:
        """For a sampler that has no length, and may never end."""
        streams, coordinator = streams_of(self._sampler), self._find_coordinator()
        own = streams.get()
        agreed = agree_on_states(coordinator, own, self._dataset_size, self._subject) if coordinator else None
        shared, items = dict(agreed or self._after or own), None
        self._after = shared
        self._note(self.change or "was dealt from one stream")
        draw_from_each_global()  # so that the next epoch starts from other states
        while True:
            with streams.swapped(shared):
                items = items or (each for each in self._sampler)  # `islice` would call `__iter__` each time
                chunk = list(itertools.islice(items, _ITEMS_AT_A_TIME))
            streams.set({name: state for name, state in shared.items() if "." in name})  # the sampler's own
            if not chunk:
                return
            yield from chunk

    def _states_for_lone_draw(self, coordinator: Coordinator | None) -> States:
        # A rank that had a look at its loader has met the others' real draw with that one.
        return self._before if coordinator and coordinator.step == self._met_at else self._after

    def _verify(self, coordinator: Coordinator, were_alike: bool, is_random: bool) -> bool:
        """Returns whether any rank's own states would have given another draw."""
        vote = coordinator.vote(_DrawVote(digest_of(self), not were_alike, is_random))
        if vote.items.is_unanimous:
            self._is_fixed = not (self._is_training or vote.is_random)
        elif not are_disjoint(coordinator, self, self._are_batches):  # it cannot be seeded
            self[:] = coordinator.from_rank(0, self[:])
        elif coordinator.rank == 0 and 2 * len(self) * coordinator.size > (self._dataset_size or 0):
            warn(
                f"{type(self._sampler).__name__} seems to give each rank a shard of its own, which is now sharded once "
                "more. If so, set replace_sampler_ddp=False, or from Lightning 2.0 use_distributed_sampler=False."
            )
        if not self.change and (vote.needed_shared_states or not vote.items.is_unanimous):
            self._note("drew differently on each rank, so all took their shares of rank 0's draw")
        return bool(vote.needed_shared_states)

    def _note(self, change: str | None) -> None:
        if change:
            stage = "training" if self._is_training else "evaluation"
            note_change("samplers", f"in {stage}, {type(self._sampler).__name__} {change}", self._subject)


def agree_on_states(coordinator: Coordinator, own: States, sizes: Any, subject: str) -> States | None:
    """Rank 0's. Empty if the ranks' sizes differ, so that each has data of its own. None if not all came."""
    mine = tallies_of(sizes=zlib.crc32(repr(sizes).encode()), states=zlib.crc32(b"".join(own.values())))
    answer = coordinator.ask(Topic.DRAW, subject, mine)
    if not answer.all_came:
        return None
    if not answer.tallies["sizes"].is_unanimous:
        return {}
    return own if answer.tallies["states"].is_unanimous else coordinator.from_rank(0, own)


def digest_of(items: list[Any]) -> Alike:
    count = list.__len__(items)
    return Alike.of((count, key_of(items[:: count // _ITEMS_COMPARED + 1])))


def samples_in(items: list[Any], are_batches: bool) -> list[Hashable]:
    keys = map(key_of, items)
    return [each for key in keys for each in (key if are_batches and isinstance(key, tuple) else [key])]


def are_disjoint(coordinator: Coordinator, items: list[Any], are_batches: bool) -> bool:
    """A collective."""
    batch_sizes = [length_of(each) or 1 for each in items] if are_batches else []
    everyone = coordinator.gather((set(samples_in(items, are_batches)), max(batch_sizes, default=1)))
    total = sum(len(each.value[0]) * len(members_of(each.ranks)) for each in everyone)
    repeats = total - len(set().union(*(each.value[0] for each in everyone)))
    largest = max(each.value[1] for each in everyone)
    # Shards may be padded to one length.
    return total > 0 and repeats <= (coordinator.size - 1) * largest and 4 * repeats < total


def _second_draw(sampler: Any) -> Callable[[], object]:
    """Uses up the random numbers that a draw would, as cheaply as we know how. Make it before the real draw."""
    generator = getattr(sampler, "generator", None)
    if iterates_as(sampler, SubsetRandomSampler):
        return lambda: torch.randperm(len(sampler.indices), generator=generator)
    if iterates_as(sampler, RandomSampler) and generator is None:
        sampler = RandomSampler(range(1))  # it takes one seed, whatever its length
    elif iterates_as(sampler, WeightedRandomSampler) and sampler.replacement and sampler.num_samples > 1:
        # On the CPU it takes one number a sample, whatever the weights, and finding that among them is the slow part.
        sampler = sampler if sampler.weights.is_cuda else twin_of(sampler, weights=sampler.weights.new_ones(1))
    try:
        twin = sampler if is_torchs_random(sampler) else spare(sampler)
    except (TypeError, copy.Error, pickle.PicklingError):  # it holds a generator, say
        return lambda: None
    return lambda: deque(twin, maxlen=0)
