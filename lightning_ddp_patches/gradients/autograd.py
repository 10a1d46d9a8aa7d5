"""A hook around each backward, whichever alias or library started it, and what that backward will reach."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Callable, Container, Iterator, Optional

import torch
import wrapt
from torch.autograd.function import BackwardCFunction

from ..patching.wrapping import SharedWraps, Wraps
from ..releases.pytorch import never_compiled
from .parameters import accumulator_of

_ARGUMENTS = ("tensors", "grad_tensors", "keep_graph", "create_graph", "inputs")  # of the engine's `run_backward`
_ACCUMULATOR = "AccumulateGrad"


class Backward:
    """One outermost call of autograd's engine that accumulates gradients, unlike `torch.autograd.grad`."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments
        self.roots: list[Any] = list(arguments["tensors"])
        self.inputs = set(map(id, arguments["inputs"])) if arguments.get("inputs") else None
        self.creates_graph = bool(arguments["create_graph"])
        self.thread = threading.get_ident()
        self.has_reentered = False  # a nested backward has run inside it, as in a re-entrant checkpoint
        self.error: BaseException | None = None
        self.cleanups: list[Callable[[], None]] = []  # these run when it has ended, also by an exception
        self._landmarks: list[Any] | None = None

    def reaches(self, parameter_ids: Container[int]) -> bool:
        """Return True if the graph shows a gradient for one of these. The search ends at the first, near the loss."""
        nodes = self._root_nodes()
        seen = {None, *nodes}
        for node in nodes:
            edges = node.next_functions
            if not edges and type(node).__name__ == _ACCUMULATOR:
                key = id(node.variable)
                if key in parameter_ids and node.variable.requires_grad and (self.inputs is None or key in self.inputs):
                    return True
            for child, _ in edges:
                if child not in seen:
                    seen.add(child)
                    nodes.append(child)
        return False

    def leaves(self) -> list[torch.Tensor]:
        """Return the tensors whose accumulators will run, as far as the graph shows. A checkpoint hides its own."""
        leaves = [node.variable for node in self._walk() if type(node).__name__ == _ACCUMULATOR]
        return leaves if self.inputs is None else [leaf for leaf in leaves if id(leaf) in self.inputs]

    def function_nodes(self) -> list[Any]:
        """Return the graph's nodes of Python `Function`s."""
        return [node for node in self._walk() if isinstance(node, BackwardCFunction)]

    def multiply_by_zero(self) -> None:
        """Make it the backward of the loss times zero."""
        self.arguments["grad_tensors"] = tuple(
            None if gradient is None else torch.zeros_like(gradient) for gradient in self.arguments["grad_tensors"]
        )

    def _root_nodes(self) -> list[Any]:
        nodes = []
        for root in self.roots:
            if not isinstance(root, torch.Tensor):
                nodes.append(root.node)  # of a GradientEdge
            elif root.grad_fn is not None:
                nodes.append(root.grad_fn)
            elif root.requires_grad:
                nodes.append(accumulator_of(root))
        return nodes

    def _walk(self) -> list[Any]:
        """Return the accumulators and the Python `Function`s, from the loss on. The graph is walked only once."""
        if self._landmarks is None:
            nodes, self._landmarks = self._root_nodes(), []
            seen = {None, *nodes}
            for node in nodes:
                edges = node.next_functions
                if not edges or isinstance(node, BackwardCFunction):
                    self._landmarks.append(node)
                for child, _ in edges:
                    if child not in seen:
                        seen.add(child)
                        nodes.append(child)
        return self._landmarks


def leaves_of(roots: list[Any]) -> list[torch.Tensor]:
    """Return the tensors whose accumulators a backward from these roots would run."""
    return Backward({"tensors": roots, "create_graph": False}).leaves()


# Hears a backward before it runs, and may return a function to call if it ends without an exception.
BackwardListener = Callable[[Backward], Optional[Callable[[], None]]]

_backward_listeners: list[BackwardListener] = []
_node_listeners: list[Callable[[Any], None]] = []
_running: dict[int, Backward | None] = {}  # by thread. None stands for a backward of our own


@contextlib.contextmanager
def listening(on_backward: BackwardListener, on_function_node: Callable[[Any], None] | None = None) -> Iterator[None]:
    """Meanwhile, hear each backward, and each node that a Python `Function` adds to a graph."""
    with _watching_engine:
        _backward_listeners.append(on_backward)
        if on_function_node:
            _node_listeners.append(on_function_node)
        try:
            yield
        finally:
            _backward_listeners.remove(on_backward)
            if on_function_node:
                _node_listeners.remove(on_function_node)


def run_unheard(roots: list[torch.Tensor]) -> None:
    """Run a backward of our own, which no listener hears, and keep its graph."""
    thread = threading.get_ident()
    _running[thread] = None
    try:
        torch.autograd.backward(roots, [root.detach() for root in roots], retain_graph=True)
    finally:
        del _running[thread]


def is_inside_backward() -> bool:
    """Return True if a running backward has called the caller, as when a checkpoint runs its forward again."""
    return bool(_running and _enclosing_backwards())


def _enclosing_backwards() -> list[Backward | None]:
    """Return the running backwards that the caller may be nested in. On CUDA it is on one of the engine's threads."""
    thread = threading.get_ident()
    if thread in _running:
        return [_running[thread]]
    is_engines_thread = isinstance(threading.current_thread(), threading._DummyThread)  # type: ignore[attr-defined, unused-ignore]
    return list(_running.values()) if is_engines_thread else []


def _watch_engine(wraps: Wraps) -> None:
    engine = torch.autograd.Variable._execution_engine

    @never_compiled
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        # Before torch 1.8 only `torch.autograd.grad` passes inputs.
        if not kwargs.get("accumulate_grad", len(args) < len(_ARGUMENTS)):
            return engine.run_backward(*args, **kwargs)
        enclosing = _enclosing_backwards() if _running else []
        if enclosing:
            for outer in filter(None, enclosing):
                outer.has_reentered = True
            return engine.run_backward(*args, **kwargs)

        backward = Backward(dict(zip(_ARGUMENTS, args), **kwargs))
        endings = []
        for listener in _backward_listeners[:]:  # the garbage collector may remove one
            endings.append(listener(backward))
        _running[backward.thread] = backward
        try:
            result = engine.run_backward(**backward.arguments)
        except BaseException as error:
            backward.error = error
            raise
        finally:
            del _running[backward.thread]
            for cleanup in backward.cleanups:
                cleanup()
            backward.cleanups, backward.error = [], None  # either would hold the graph in a cycle
        for ending in endings:
            if ending:
                ending()
        return result

    @never_compiled
    def note_node(node: Any) -> None:
        for listener in _node_listeners:
            listener(node)

    proxy = type("WatchedEngine", (wrapt.ObjectProxy,), {"run_backward": staticmethod(run_backward)})
    wraps.replace(torch.autograd.Variable, "_execution_engine", proxy(engine))
    wraps.replace(BackwardCFunction, "__init__", note_node)


_watching_engine = SharedWraps(_watch_engine)
