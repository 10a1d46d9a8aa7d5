"""The record of what the patches have changed in a run. In an audit it holds what they would change."""

from __future__ import annotations

from typing import Callable, Dict, NamedTuple, Tuple

_MOST_KINDS = 5  # for one patch. So the record's size does not depend on the run's length
_OTHERS = "others"


class Change(NamedTuple):
    patch: str
    first: str  # what happened the first time
    times: int = 1

    @property
    def what(self) -> str:
        return self.first if self.times == 1 else f"{self.first} (the first of {self.times} times)"

    def __str__(self) -> str:
        return f"{self.patch}: {self.what}"


Entries = Dict[Tuple[str, str], Change]  # by patch and kind


class Changes:
    def __init__(self) -> None:
        self.entries: Entries = {}
        self.on_first: Callable[[Change, bool], None] | None = None  # of each kind, and whether it is its patch's first

    def note(self, patch: str, what: str, kind: str = "") -> None:
        """Record a change. Changes of one `kind`, such as a logged key, are counted together."""
        key = self._key(patch, kind)
        known = self.entries.get(key)
        self._put(key, known._replace(times=known.times + 1) if known else Change(patch, what))

    def has(self, patch: str, kind: str) -> bool:
        return self._key(patch, kind) in self.entries

    def merge(self, of_another_rank: Entries) -> None:
        for (patch, kind), change in of_another_rank.items():
            key = self._key(patch, kind)
            known = self.entries.get(key, change)
            self._put(key, known._replace(times=max(known.times, change.times)))

    def _key(self, patch: str, kind: str) -> tuple[str, str]:
        is_full = (patch, kind) not in self.entries and sum(noted == patch for noted, _ in self.entries) >= _MOST_KINDS
        return patch, _OTHERS if is_full else kind

    def _put(self, key: tuple[str, str], change: Change) -> None:
        is_new = key not in self.entries
        is_first_of_patch = is_new and all(patch != change.patch for patch, _ in self.entries)
        self.entries[key] = change
        if is_new and self.on_first:
            self.on_first(change, is_first_of_patch)
