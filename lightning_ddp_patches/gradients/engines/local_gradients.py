"""Gradients that have not been averaged yet."""

from __future__ import annotations

from typing import Callable, Collection, Iterable

import torch

from ...ranks.masks import mask_of, members_of
from .parameter_index import ParameterIndex


class LocalGradients:
    def __init__(self, index: ParameterIndex) -> None:
        # Set by whoever drives the wrapper: whether a parameter's local gradient waits for a later backward.
        self.postpones: Callable[[torch.Tensor], bool] | None = None
        self._index = index
        self._slots: dict[int, None] = {}  # in the order they came
        self._latest: list[int] = []
        self._postponed = 0  # a mask of those that wait so on some rank. It is agreed between the ranks

    def __len__(self) -> int:
        return len(self._slots)

    def __contains__(self, slot: int) -> bool:
        return slot in self._slots

    def slots(self) -> list[int]:
        """Those that the user has not thrown away."""
        return self._index.with_gradient(self._slots)

    def add(self, slots: Iterable[int]) -> None:
        self._slots.update(dict.fromkeys(slots))

    def add_latest(self, slots: Collection[int]) -> None:
        """Of a local backward that is running."""
        self.add(slots)
        self._latest += slots

    def take_latest(self) -> list[int]:
        latest, self._latest = self._latest, []
        return latest

    def clear(self) -> None:
        self._slots.clear()

    def forget(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self._slots.pop(slot, None)

    def due_and_postponed(self, only: Collection[int] | None) -> tuple[list[int], list[int]]:
        """For a synchronising backward."""
        slots, postpones, parameters = self.slots(), self.postpones, self._index.parameters
        self._slots = dict.fromkeys(slots)
        if only is not None or postpones is None:
            return slots if only is None else [slot for slot in slots if slot in only], []
        waiting = {slot for slot in slots if postpones(parameters[slot])}
        return [slot for slot in slots if slot not in waiting], sorted(waiting)

    def other_than(self, slots: Collection[int]) -> int:
        return mask_of(self._slots.keys() - slots) if self._slots else 0

    # Every rank calls these alike.

    def settle(self, settled: int, postponed: int = 0) -> None:
        self.forget(members_of(settled) if self._slots else ())
        self._postponed = (self._postponed | postponed) & ~settled

    def is_postponed(self, mask: int) -> bool:
        return bool(self._postponed & mask)
