"""One backward on torch's reducer, and what it does that the reducer does not expect."""

from __future__ import annotations

import contextlib
from functools import partial
from typing import Any, Callable

import torch

from ....patching.overriding import override
from ..engine import Evidence, Pass, SyncRule
from ..gradient_hooks import hooked, through_hooks
from ..graph import Graph
from ..parameter_index import ParameterIndex, Reach


class TorchPass(Pass):
    """An armed one is torch's own backward. A held one runs unarmed, and the reducer gets its gradients afterwards."""

    is_static = False  # the wrapper has `static_graph=True`
    is_first = False  # of the wrapper's synchronising backwards
    forwards = 0  # that would have armed the reducer, since the last of those
    follows_local = False  # a local backward has run since then
    is_armed = False
    is_walked = False  # before it ran
    has_reentered = False
    is_reordered = False  # among other collectives, since the ranks' graphs differ
    evidence: Evidence | None = None  # on which all ranks have agreed in this backward's vote
    collectives_before = 0
    started_before: int | None = None  # `collectives_started`, if it is held
    _hooks: contextlib.ExitStack | None = None
    _reach: Reach | None = None
    _is_listening = False

    def __init__(self, graph: Graph, sync_rule: SyncRule, has_company: bool, index: ParameterIndex) -> None:
        super().__init__(graph, sync_rule, has_company)
        self.reached: list[int] = []  # slots that got a gradient, besides those that the graph shows
        self.marked: set[int] = set()  # slots that the reducer knows of, besides those that the graph shows
        self.unreached: set[int] = set()  # marked ones that got no gradient from this backward
        self.absent: set[int] = set()  # unreached ones whose `grad` was None
        self.late: dict[int, torch.Tensor] = {}  # gradients that the buckets did not carry
        self._index = index
        self._diverted: set[int] = set()

    @property
    def reach(self) -> Reach:
        if self._reach is None:
            self._reach = self._index.reach(self.graph)
        return self._reach

    def listen_for_gradients(self) -> None:
        """In a held backward. Their order decides the buckets, as on stock."""
        if not self._is_listening:
            self._is_listening = True
            for slot, parameter in self._index.parameters.items():
                self._hook(parameter, partial(self._on_gradient, slot))

    @override
    def note_reentry(self, nested: Graph) -> bool:
        self.has_reentered = True
        if not self.is_armed:
            self.listen_for_gradients()
            return False
        if self.is_static:  # the reducer has counted how often each gradient comes
            return False
        # The reducer takes each gradient once. A second one has to wait for the first, or else it is late.
        slots = set(self._index.reach(nested).visible)
        self._diverted = slots & self.marked.union(self.reach.visible)
        self.reached += slots
        self.marked |= slots - self._diverted
        return bool(self._diverted)

    @override
    def take(self, leaf: torch.Tensor, gradient: torch.Tensor) -> bool:
        slots = self._diverted.intersection(self._index.slots([leaf]))
        for slot in slots:
            self.add_late(slot, through_hooks(leaf, gradient))
            if slot not in self.marked:
                self._hook(leaf, partial(self._with_late_part, slot))
        return bool(slots)

    def add_late(self, slot: int, gradient: torch.Tensor) -> None:
        self.late[slot] = sum_of(self.late.get(slot), gradient)

    def remove_hooks(self) -> None:
        if self._hooks:
            self._hooks.close()

    def _hook(self, parameter: torch.Tensor, hook: Callable[[Any], Any]) -> None:
        if parameter.requires_grad:
            self._hooks = self._hooks or contextlib.ExitStack()
            self._hooks.enter_context(hooked(parameter, hook))

    def _on_gradient(self, slot: int, _: Any) -> None:
        self.reached.append(slot)
        self.on_last_gradient()

    def _with_late_part(self, slot: int, gradient: torch.Tensor | None) -> torch.Tensor | None:
        return sum_of(gradient, self.late.pop(slot)) if slot in self.late and gradient is not None else gradient


def sum_of(first: torch.Tensor | None, second: torch.Tensor) -> torch.Tensor:
    if first is None:
        return second.clone()
    return second + first if first.is_sparse else first + second  # torch adds sparse to dense, and not the reverse
