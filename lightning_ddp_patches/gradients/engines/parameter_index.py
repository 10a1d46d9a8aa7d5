"""The parameters that a wrapper averages. Each has a slot, which is the same number on every rank."""

from __future__ import annotations

import itertools
import zlib
from functools import partial
from typing import Any, Callable, Iterable, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction

from ...tensors.parameters import accumulator_of, can_have_gradient
from .graph import Graph, name_of_function


class Reach(NamedTuple):
    """A graph as one index sees it."""

    visible: list[int]
    functions: frozenset[str]  # the names of its Python `Function`s
    signature: int  # equal on ranks whose graphs have the same structure
    is_stale: bool = False  # a parameter was moved or cast, which gave it an accumulator that we do not hook


class ParameterIndex:
    def __init__(self) -> None:
        self.parameters: dict[int, torch.Tensor] = {}
        self.ever_averaged = 0  # a mask of slots
        self._on_gradient: Callable[..., None] | None = None
        self._slot_by_id: dict[int, int] = {}
        self._slot_by_node: dict[Any, int] = {}
        self._hooks: dict[int, tuple[Any, Any]] = {}  # by slot: the accumulator, and the hook's handle

    def watch(self, on_gradient: Callable[..., None]) -> None:
        """From now on `on_gradient` gets each gradient's slot, and the two arguments of a node's hook."""
        accumulators = list(self._slot_by_node)  # which live only while they are held
        self._on_gradient, self._hooks, self._slot_by_node = on_gradient, {}, {}
        self.rehook(self.parameters)
        del accumulators

    def __contains__(self, parameter: torch.Tensor) -> bool:
        return id(parameter) in self._slot_by_id

    def holds_id(self, key: int) -> bool:
        return key in self._slot_by_id

    def slots(self, parameters: Iterable[torch.Tensor]) -> list[int]:
        return [self._slot_by_id[id(each)] for each in parameters if id(each) in self._slot_by_id]

    def with_gradient(self, slots: Iterable[int]) -> list[int]:
        parameters = self.parameters
        return [slot for slot in slots if parameters[slot].grad is not None]

    def with_sparse_gradient(self, slots: Iterable[int]) -> list[int]:
        return [slot for slot in self.with_gradient(slots) if self.parameters[slot].grad.is_sparse]

    def add(self, parameters: Iterable[torch.Tensor]) -> list[int]:
        free = (slot for slot in itertools.count() if slot not in self.parameters)
        added = []
        for parameter, slot in zip(parameters, free):
            self.parameters[slot], self._slot_by_id[id(parameter)] = parameter, slot
            self._hook(slot)
            added.append(slot)
        return added

    def remove(self, slots: Iterable[int]) -> None:
        for slot in list(slots):
            self._unhook(slot)
            del self._slot_by_id[id(self.parameters.pop(slot))]

    def rehook(self, slots: Iterable[int]) -> list[int]:
        """Follow the accumulators that have changed, and return their slots."""
        return [slot for slot in slots if self._hook(slot)]

    def is_reached_by(self, graph: Graph) -> bool:
        """Like `reach(graph).visible`, but it looks no further than the first."""
        if graph.inputs is not None:
            return bool(self.reach(graph).visible)
        return graph.has_node(self._slot_by_node.__contains__)

    def may_be_reached_by(self, graph: Graph) -> bool:
        """Also through a Python `Function`, or a new accumulator."""
        if graph.inputs is not None:
            return any(map(self.holds_id, graph.inputs))
        return graph.has_node(
            lambda node: isinstance(node, BackwardCFunction) or id(getattr(node, "variable", None)) in self._slot_by_id
        )

    def reach(self, graph: Graph) -> Reach:
        landmarks = graph.landmarks()
        trail = list(map(self._slot_by_node.get, landmarks))
        visible = [slot for slot in trail if slot is not None]
        functions, is_stale = set(), False
        if len(visible) < len(trail):
            for position, node in enumerate(landmarks):
                if isinstance(node, BackwardCFunction):
                    name = name_of_function(node)
                    functions.add(name)
                    trail[position] = -zlib.crc32(name.encode())
                elif trail[position] is None:
                    is_stale |= id(getattr(node, "variable", None)) in self._slot_by_id
            trail = [mark for mark in trail if mark is not None]
        if graph.inputs is not None:
            visible = [slot for slot in visible if id(self.parameters[slot]) in graph.inputs]
            trail += visible
        return Reach(visible, frozenset(functions), hash(tuple(trail)), is_stale)

    def _hook(self, slot: int) -> bool:
        parameter = self.parameters[slot]
        node = accumulator_of(parameter) if can_have_gradient(parameter) else None
        if node is self._hooks.get(slot, (None,))[0]:
            return False
        self._unhook(slot)
        if node is not None:
            handle = node.register_hook(partial(self._on_gradient, slot)) if self._on_gradient else None
            self._hooks[slot] = (node, handle)
            self._slot_by_node[node] = slot
        return True

    def _unhook(self, slot: int) -> None:
        if slot in self._hooks:
            node, handle = self._hooks.pop(slot)
            if handle:
                handle.remove()
            del self._slot_by_node[node]
