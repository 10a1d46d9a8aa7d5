"""A user's sampler, drawn alike on all ranks. Each draws for itself, and no index is ever sent.

That needs one random state. The ranks compare theirs at a meeting point before the draw. Where they differ, the draw
gets a state of its own, which follows from rank 0's.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
import zlib
from typing import Any, Iterator

import torch

from ..fit.fit import note_change
from ..ranks.checksum import checksum, has_checksum
from ..ranks.collectives import Ranks, digest_of
from .loaders import fields_of, key_of, length_of, numbers_in
from .random_streams import GLOBAL_STREAMS, RandomStreams, States, digests_of, seeded_states

_LONGEST_LIST = 1_000_000  # unless the data set is about as long
_ITEMS_COMPARED = 1024
_ITEMS_AT_A_TIME = 256  # of a sampler that is endless


class _Begun:
    """A pass that was started early, and the sampler's attributes at that time."""

    def __init__(self, items: Iterator[Any], sampler: Any) -> None:
        self.items, self._numbers = items, numbers_in(sampler)
        self._objects = {
            name: (value, _digest_of_contents(value))
            for name, value in fields_of(sampler).items()
            if not (callable(value) or type(value) is int)
        }

    def still_holds(self, sampler: Any) -> bool:
        """Return True unless somebody has since set another epoch, or given the sampler other indices or weights."""
        fields = fields_of(sampler)
        return self._numbers == numbers_in(sampler) and all(
            fields.get(name) is value and _digest_of_contents(value) == digest
            for name, (value, digest) in self._objects.items()
        )


def _digest_of_contents(value: Any) -> int | None:
    """Return a number that changes if a list, or a row of numbers, is changed in place."""
    if isinstance(value, list):
        return hash(tuple(map(id, value)))
    if isinstance(value, torch.Tensor):
        return checksum(value) if has_checksum(value) and value.dim() == 1 else None
    is_array = type(value).__name__ == "ndarray"  # and no memory map, which may be a whole data set
    return zlib.crc32(value.tobytes()) if is_array and value.ndim == 1 else None


class Draw:
    """It has the methods of the object in which Lightning's own wrapper keeps a sampler's items."""

    def __init__(self, sampler: Any, dataset: Any, is_training: bool, are_batches: bool = False) -> None:
        self._sampler, self._dataset_size = sampler, length_of(dataset) or 0
        self.is_training, self.are_batches = is_training, are_batches
        self.is_whole = False  # it shards by itself, so the rank takes all of it
        self.change: str | None = None  # what the user will notice of how it is dealt
        self.count = 0  # of draws
        self.digest: int | None = None  # of the last, for the guard
        self._items: list[Any] = []
        self._states: States = {}  # that take the place of the global ones
        self.differing: list[str] = []  # the global streams in which the ranks differed
        self._begun: _Begun | None = None
        self._agreements = 0

    def __len__(self) -> int:
        return len(self._sampler)

    def __getitem__(self, index: int) -> Any:
        return self._items[index]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_begun": None}

    @property
    def is_endless(self) -> bool:
        """Return True if it has no length, or one like the 1e10 with which people ask for an endless epoch."""
        count = length_of(self._sampler)
        return count is None or count > max(_LONGEST_LIST, 10 * self._dataset_size)

    @property
    def is_lazy(self) -> bool:
        """Return True if it is read as the loader reads it. A batch sampler may prepare each batch as it yields it."""
        return self.are_batches or self.is_endless

    def take_states(self, seed: int, differing: list[str]) -> None:
        self._agreements += 1
        self.differing = differing
        # While a lazy draw goes on, the steps move each rank's own states.
        names = GLOBAL_STREAMS if self.is_lazy else differing
        if self._begun is None:
            states = seeded_states(digest_of(repr((seed, self._agreements)).encode())) if names else {}
            self._states = {name: state for name, state in states.items() if name in names}

    def reset(self) -> None:
        self._items = list(self.next_pass())

    def begin(self, count: int | None) -> list[Any]:
        """Start the next pass early, and return so many of its items. They are kept for that pass."""
        items = self._draw()
        first = list(itertools.islice(items, count))
        self._begun = _Begun(itertools.chain(first, items), self._sampler)
        return first

    def next_pass(self) -> Iterator[Any]:
        begun, self._begun = self._begun, None
        self._note(self.change, "dealing")
        return begun.items if begun and begun.still_holds(self._sampler) else self._draw()

    def _draw(self) -> Iterator[Any]:
        self.count, self.digest = self.count + 1, None
        # A thread that prefetches must not swap the global states while the steps use them.
        is_on_main_thread = threading.current_thread() is threading.main_thread()
        if self.is_endless or (self.are_batches and is_on_main_thread):
            return self._draw_lazily()
        with self._in_shared_states(self._states, with_note=True):
            items = list(self._sampler)
        self._keep_digest(items[:: len(items) // _ITEMS_COMPARED + 1])
        return iter(items)

    def _draw_lazily(self) -> Iterator[Any]:
        items = (item for item in self._sampler)
        states = self._states  # new ones are for the next pass, since the ranks pause at different items of this one
        for number in itertools.count():
            with self._in_shared_states(states, with_note=number == 0):
                chunk = list(itertools.islice(items, 1 if self.are_batches else min(1 + number, _ITEMS_AT_A_TIME)))
            if not chunk:
                return
            if number == 0:
                self._keep_digest(chunk)
            yield from chunk

    @contextlib.contextmanager
    def _in_shared_states(self, states: States, with_note: bool) -> Iterator[None]:
        def digests() -> dict[str, int]:
            return digests_of({name: states[name] for name in self.differing if name in states})

        before = digests() if with_note else None
        with RandomStreams().swapped(states):
            yield
        if before and before != digests():
            self._note(
                "draws from a random state that differs between the ranks. On stock each takes its share of another "
                "draw, which loses samples and repeats others. All drew from one state",
                "states",
            )

    def _keep_digest(self, items: list[Any]) -> None:
        self.digest = digest_of(repr(key_of(items)).encode())

    def _note(self, change: str | None, kind: str) -> None:
        if change:
            subject = f"in {'training' if self.is_training else 'evaluation'}, {type(self._sampler).__name__}"
            note_change("samplers", f"{subject} {change}", f"{subject} {kind}")


def agree_on_states(draws: list[Draw], ranks: Ranks) -> None:
    """Give these draws one random state on all ranks. It is a collective if there are any."""
    if not draws:
        return
    own = RandomStreams().digests()
    digests = [own.get(name, 0) for name in GLOBAL_STREAMS]
    own_seed = 0 if ranks.rank else digest_of(repr(digests).encode())
    seed, *ends = ranks.highest([own_seed, *digests, *(-digest for digest in digests)])
    differing = [name for name, highest, minus_lowest in zip(GLOBAL_STREAMS, ends, ends[3:]) if highest + minus_lowest]
    for number, draw in enumerate(draws):
        draw.take_states(int(seed) + number, differing)
