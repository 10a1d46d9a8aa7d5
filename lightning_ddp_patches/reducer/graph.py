"""What can be seen of a backward without running it."""

from __future__ import annotations

from typing import Any, Callable, Iterable

import torch
from torch.autograd.function import BackwardCFunction

from ..patching.garbage import collection_paused
from .tracing import phase

# What `zeros(n).mean()`, `0 * x.sum()`, loss scaling and accumulation leave in a graph.
_PLAIN_ARITHMETIC = ("AccumulateGrad", "Mul", "Div", "AddBackward", "Sum", "Mean", "Clone", "Copy", "ToCopy")
_PLACEHOLDER_NODES = 8


class Graph:
    def __init__(self, tensors: Any = (), inputs: Any = None) -> None:
        """The arguments are those of `torch.autograd.backward`."""
        self._roots = list(_each(tensors))
        # A root is a tensor or a GradientEdge.
        nodes = (getattr(root, "grad_fn", None) or getattr(root, "node", None) for root in self._roots)
        self.root_nodes = [node for node in nodes if node is not None]
        self.inputs = None if inputs is None else frozenset(map(id, _each(inputs)))
        self._landmarks: list[Any] | None = None

    def landmarks(self) -> list[Any]:
        """Leaves and Python `Function`s, in an order that depends only on the graph's structure.

        A Python `Function` is opaque: it may run a backward or a collective of its own.
        """
        if self._landmarks is None:
            # The walk makes an object for every node and frees them all. Collecting in between doubles its time.
            with phase("walk_graph"), collection_paused():
                self._landmarks = _walk(list(self.root_nodes))
        return self._landmarks

    def may_reach(self, leaves: list[torch.Tensor]) -> bool:
        wanted = set(map(id, leaves)).intersection(map(id, leaves) if self.inputs is None else self.inputs)
        return bool(wanted) and any(
            isinstance(node, BackwardCFunction) or id(getattr(node, "variable", None)) in wanted
            for node in self.landmarks()
        )

    def is_placeholder(self, is_parameter: Callable[[int], bool]) -> bool:
        """Whether the loss is a zero that no model computed, which is how a rank says that it has no loss."""
        if not all(map(torch.is_tensor, self._roots)) or not (
            self.inputs is None or any(map(is_parameter, self.inputs))
        ):
            return False
        nodes = list(self.root_nodes)
        for node in nodes:
            if len(nodes) > _PLACEHOLDER_NODES or not type(node).__name__.startswith(_PLAIN_ARITHMETIC):
                return False
            nodes += [child for child, _ in node.next_functions if child is not None]
        return not any(root.detach().bool().any() for root in self._roots)


def _walk(stack: list[Any]) -> list[Any]:
    seen = {None, *stack}
    landmarks = []
    while stack:
        node = stack.pop()
        edges = node.next_functions
        if not edges or isinstance(node, BackwardCFunction):
            landmarks.append(node)
        for child, _ in edges:
            if child not in seen:
                seen.add(child)
                stack.append(child)
    return landmarks


def _each(tensors: Any) -> Iterable[Any]:
    if isinstance(tensors, dict):
        return tensors.values()
    single = isinstance(tensors, torch.Tensor) or hasattr(tensors, "node")
    return [tensors] if single else tensors
