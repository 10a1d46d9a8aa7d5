"""Parameters that this rank's backwards have left out before, under `find_unused_parameters=True`.

torch's reducer searches the graph for these, faster than we could, but does not say what it found. A hook on each
of them does, and costs nothing while they stay unused.
"""

from __future__ import annotations

from functools import partial
from typing import Any


class SeldomUsed:
    def __init__(self) -> None:
        self.slots: set[int] = set()
        self.reached: set[int] = set()  # since the last synchronising backward
        self._handles: list[Any] = []

    def add(self, slot: int, accumulator: Any) -> None:
        if slot not in self.slots:
            self.slots.add(slot)
            self._handles.append(accumulator.register_hook(partial(self._on_gradient, slot)))

    def close(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _on_gradient(self, slot: int, _inputs: Any, _outputs: Any) -> None:
        self.reached.add(slot)
