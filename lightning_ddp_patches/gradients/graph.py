"""What can be seen of a backward before it runs."""

from __future__ import annotations

import gc
from typing import Any, Iterable, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction


class Graph(NamedTuple):
    # Leaves and Python `Function`s, in an order that depends only on the graph's structure.
    # A Python `Function` is opaque: it may run a backward or a collective of its own.
    landmarks: list[Any]
    inputs: frozenset[int] | None  # ids of the only tensors that get gradients, under `inputs=`


NO_GRAPH = Graph([], None)


def survey(tensors: Any, inputs: Any) -> Graph:
    # A root is a tensor or a GradientEdge.
    roots = [getattr(root, "grad_fn", None) or getattr(root, "node", None) for root in _each(tensors)]
    # The walk makes an object for every node and frees them all. Collecting in between doubles its time.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        landmarks = _landmarks([root for root in roots if root is not None])
    finally:
        if was_collecting:
            gc.enable()
    return Graph(landmarks, None if inputs is None else frozenset(map(id, _each(inputs))))


def _landmarks(stack: list[Any]) -> list[Any]:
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


def accumulator_of(parameter: torch.Tensor) -> Any:
    """The node that writes `parameter.grad`. It stays the same while someone holds it, frozen or not."""
    trainable = parameter.requires_grad
    parameter.requires_grad_(True)
    with torch.enable_grad():
        node = parameter.expand_as(parameter).grad_fn.next_functions[0][0]
    parameter.requires_grad_(trainable)
    return node


def is_ordinary(parameter: torch.Tensor) -> bool:
    return type(parameter.data) is torch.Tensor and parameter.layout == torch.strided


def can_have_gradient(parameter: torch.Tensor) -> bool:
    """One that we can average, that is. A frozen model may hold weights of any other kind."""
    trainable = parameter.requires_grad
    try:
        parameter.requires_grad_(True).requires_grad_(trainable)
    except RuntimeError:  # integers, and tensors made in inference mode
        return False
    return bool(parameter.is_leaf) and is_ordinary(parameter)
