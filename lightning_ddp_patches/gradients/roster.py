"""The parameters that a wrapper averages, numbered alike on every rank."""

from __future__ import annotations

import zlib
from functools import partial
from typing import Any, Callable, Collection, Iterator, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction

from .graph import Graph, accumulator_of, can_have_gradient


class Reach(NamedTuple):
    """A graph as one roster sees it."""

    visible: list[int]
    functions: set[type]
    signature: int  # equal on ranks whose graphs have the same structure
    stale: bool  # a parameter was moved or cast, which gave it an accumulator that we do not hook


NO_REACH = Reach([], set(), hash(()), False)


def averaged_parameters(module: torch.nn.Module, ignored: Collection[str]) -> Iterator[tuple[str, torch.Tensor]]:
    seen = set()
    for module_name, submodule in module.named_modules():
        for name, parameter in submodule.named_parameters(recurse=False):
            # torch's own spelling, in which a top-level parameter's name starts with a dot.
            full_name = f"{module_name}.{name}"
            if full_name not in ignored and id(parameter) not in seen and can_have_gradient(parameter):
                seen.add(id(parameter))
                yield full_name.lstrip("."), parameter


class Roster:
    """Only grows. Frozen parameters are on it too, so that unfreezing one needs no agreement."""

    def __init__(self, on_gradient: Callable[..., None]) -> None:
        self.parameters: list[torch.Tensor] = []
        self.index_of: dict[int, int] = {}  # by id
        self._on_gradient = on_gradient
        self._accumulators: dict[Any, int] = {}
        self._handles: list[Any] = []

    def enrol(self, parameters: list[torch.Tensor]) -> None:
        """Add parameters, and hook the current accumulator of every one."""
        for parameter in parameters:
            self.index_of[id(parameter)] = len(self.parameters)
            self.parameters.append(parameter)
        accumulators = {accumulator_of(parameter): index for index, parameter in enumerate(self.parameters)}
        self.unhook()
        self._accumulators = accumulators
        self._handles = [node.register_hook(partial(self._on_gradient, index)) for node, index in accumulators.items()]

    def unhook(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles, self._accumulators = [], {}

    def indices(self, parameters: Any) -> set[int]:
        return {self.index_of[id(parameter)] for parameter in parameters if id(parameter) in self.index_of}

    def reach(self, graph: Graph) -> Reach:
        trail = list(map(self._accumulators.get, graph.landmarks))
        visible = [index for index in trail if index is not None]
        functions: set[type] = set()
        stale = False
        if len(visible) < len(trail):
            for position, node in enumerate(graph.landmarks):
                if isinstance(node, BackwardCFunction):
                    functions.add(type(node))
                    trail[position] = -zlib.crc32(type(node).__name__.encode())
                elif trail[position] is None:
                    stale |= id(getattr(node, "variable", None)) in self.index_of
            trail = [mark for mark in trail if mark is not None]
        if graph.inputs is not None:
            visible = [index for index in visible if id(self.parameters[index]) in graph.inputs]
            trail += visible
        return Reach(visible, functions, hash(tuple(trail)), stale)
