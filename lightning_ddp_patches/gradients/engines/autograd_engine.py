"""A proxy for autograd's engine. Every backward passes through it, whichever alias or library started it."""

from __future__ import annotations

import threading
from functools import partial
from typing import Any, Callable

import torch
import wrapt

from ...patching.wrapping import Wraps
from ...releases.pytorch import never_compiled
from .gradient_hooks import hooks_muted
from .graph import Graph

_ARGUMENTS = ("tensors", "grad_tensors", "keep_graph", "create_graph", "inputs")
_unwatched: set[int] = set()  # threads


class BackwardCall:
    """One call of the engine that accumulates gradients, unlike `torch.autograd.grad`."""

    def __init__(self, run: Callable[[], Any], given: dict[str, Any]) -> None:
        self.run, self._given = run, given
        self.graph = Graph(given["tensors"], given.get("inputs") or None, bool(given["create_graph"]))

    def run_diverted(self, take: Callable[[torch.Tensor, torch.Tensor], bool]) -> None:
        """Offer each leaf's gradient to `take`, and accumulate only those that it declines."""
        given, leaves = self._given, self.graph.leaves()
        with hooks_muted(leaves):  # they run when a gradient is accumulated or taken
            gradients = torch.autograd.grad(
                given["tensors"],
                leaves,
                given["grad_tensors"],
                retain_graph=given["keep_graph"],
                create_graph=given["create_graph"],
                allow_unused=True,
            )
        for leaf, gradient in zip(leaves, gradients):
            if gradient is not None and not take(leaf, gradient):
                unwatched_backward([leaf], [gradient], create_graph=given["create_graph"])


def watch_backwards(wraps: Wraps, on_backward: Callable[[BackwardCall], Any]) -> None:
    """`on_backward` has to run the call, and return its result."""
    engine = torch.autograd.Variable._execution_engine

    @never_compiled
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        # Before torch 1.8 only `grad` gives inputs.
        accumulates = kwargs.get("accumulate_grad", len(args) < len(_ARGUMENTS))
        if not accumulates or threading.get_ident() in _unwatched:
            return engine.run_backward(*args, **kwargs)
        run = partial(engine.run_backward, *args, **kwargs)
        return on_backward(BackwardCall(run, dict(zip(_ARGUMENTS, args), **kwargs)))

    proxy = type("WatchedEngine", (wrapt.ObjectProxy,), {"run_backward": staticmethod(run_backward)})
    wraps.replace(torch.autograd.Variable, "_execution_engine", proxy(engine))


def unwatched_backward(*args: Any, **kwargs: Any) -> None:
    """`torch.autograd.backward` for our own ends."""
    _unwatched.add(threading.get_ident())
    try:
        torch.autograd.backward(*args, **kwargs)
    finally:
        _unwatched.discard(threading.get_ident())


def when_backward_ends(callback: Callable[[], None]) -> None:
    """From inside one. Callbacks run in the order in which they were queued."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
