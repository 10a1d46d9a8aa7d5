"""What can be seen of a backward without running it."""

from __future__ import annotations

from typing import Any, Callable, Iterable

import torch
from torch.autograd.function import BackwardCFunction

from ...patching.garbage import collection_paused
from ...tensors.parameters import accumulator_of
from .tracing import phase

# What `zeros(n).mean()`, `0 * x.sum()`, loss scaling and accumulation leave in a graph.
_PLAIN_ARITHMETIC = ("AccumulateGrad", "Mul", "Div", "AddBackward", "Sum", "Mean", "Clone", "Copy", "ToCopy")
_PLACEHOLDER_NODES = 8


class Marker(torch.autograd.Function):  # type: ignore[misc]
    """Leads to its inputs' accumulators, and gives them no gradient."""

    @staticmethod
    def forward(ctx: Any, *parameters: torch.Tensor) -> torch.Tensor:
        return parameters[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


def name_of_function(node: Any) -> str:
    """By name and not by class, since some programs define the class anew in each step."""
    function = getattr(node, "_forward_cls", type(node))
    return f"{function.__module__}.{function.__qualname__}"


class Graph:
    def __init__(self, tensors: Iterable[Any] = (), inputs: Any = None, makes_graph: bool = False) -> None:
        """The arguments are those of autograd's engine."""
        self.makes_graph = makes_graph  # of the gradients: `create_graph`
        self.roots = list(tensors)
        self.root_nodes = list(filter(None, map(_node_of, self.roots)))
        self.inputs = None if inputs is None else frozenset(map(id, inputs))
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

    def has_node(self, is_wanted: Callable[[Any], Any]) -> bool:
        """Searches from the loss on, so it ends at once if it is for any of a model's parameters."""
        nodes, seen = list(self.root_nodes), {None, *self.root_nodes}
        for node in nodes:
            if is_wanted(node):
                return True
            for child, _ in node.next_functions:
                if child not in seen:
                    seen.add(child)
                    nodes.append(child)
        return False

    def leaves(self) -> list[torch.Tensor]:
        """Those that get a gradient, as far as the graph shows."""
        leaves = [node.variable for node in self.landmarks() if _is_accumulator(node)]
        return [leaf for leaf in leaves if leaf.requires_grad and (self.inputs is None or id(leaf) in self.inputs)]

    def may_reach(self, leaves: list[torch.Tensor]) -> bool:
        wanted = set(map(id, leaves)).intersection(map(id, leaves) if self.inputs is None else self.inputs)
        return bool(wanted) and any(
            isinstance(node, BackwardCFunction) or id(getattr(node, "variable", None)) in wanted
            for node in self.landmarks()
        )

    def is_placeholder(self, is_parameter: Callable[[int], bool]) -> bool:
        """Whether the loss is a zero that no model computed, which is how a rank says that it has no loss."""
        if not all(map(torch.is_tensor, self.roots)) or not (
            self.inputs is None or any(map(is_parameter, self.inputs))
        ):
            return False
        nodes = list(self.root_nodes)
        for node in nodes:
            if len(nodes) > _PLACEHOLDER_NODES or not type(node).__name__.startswith(_PLAIN_ARITHMETIC):
                return False
            nodes += [child for child, _ in node.next_functions if child is not None]
        return not any(root.detach().bool().any() for root in self.roots)


def _node_of(root: Any) -> Any:
    if not isinstance(root, torch.Tensor):
        return root.node  # of a GradientEdge
    return root.grad_fn or (accumulator_of(root) if isinstance(root, torch.nn.Parameter) else None)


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


def _is_accumulator(node: Any) -> bool:
    return type(node).__name__ == "AccumulateGrad"
