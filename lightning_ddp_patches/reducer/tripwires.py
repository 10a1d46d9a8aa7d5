"""Cheap signs that a backward needs a closer look. None of them runs for each parameter."""

from __future__ import annotations

import weakref
from typing import Any, Callable, Collection

import torch
import torch.distributed as dist
from torch.autograd.function import BackwardCFunction

from ..patching.wrapping import SharedWraps, Wraps
from ..torch_versions import never_compiled
from .graph import Marker, name_of_function

_COLLECTIVES = (
    *("allreduce", "allreduce_coalesced", "allgather", "_allgather_base", "alltoall", "alltoall_base", "barrier"),
    *("broadcast", "gather", "reduce", "reduce_scatter", "_reduce_scatter_base", "scatter"),
)


class FunctionWatch:
    """Notices that some graph holds a Python `Function` which is not known to be harmless, so that it is walked.

    Every call of one makes a node, also through an alias of `apply`. A node that joins no graph is freed at once.
    """

    def __init__(self) -> None:
        self.harmless = {f"{Marker.__module__}.{Marker.__qualname__}"}
        self.unknown_nodes: weakref.WeakSet[Any] = weakref.WeakSet()
        _function_watches.append(self)
        _node_constructor.hold()

    def trust(self, names: Collection[str]) -> None:
        if not self.harmless.issuperset(names):
            self.harmless.update(names)
            self.unknown_nodes -= {node for node in self.unknown_nodes if name_of_function(node) in names}

    def close(self) -> None:
        _function_watches.remove(self)
        _node_constructor.release()


def _on_new_node(node: Any) -> None:
    name = name_of_function(node)
    for watch in _function_watches:
        if name not in watch.harmless:
            watch.unknown_nodes.add(node)


_function_watches: list[FunctionWatch] = []
_node_constructor = SharedWraps(
    lambda wraps: wraps.replace(BackwardCFunction, "__init__", never_compiled(_on_new_node))
)


class ThawWatch:
    """Notices that a parameter is unfrozen. Looking at thousands of frozen ones would take milliseconds a step."""

    def __init__(self) -> None:
        self.is_tripped = False
        _thaw_watches.append(self)
        _parameter_setters.hold()

    def close(self) -> None:
        _thaw_watches.remove(self)
        _parameter_setters.release()


def _watch_setters(wraps: Wraps) -> None:
    attribute, method = torch.Tensor.requires_grad, torch.nn.Parameter.requires_grad_

    def tripping(setter: Callable[..., Any]) -> Callable[..., Any]:
        @never_compiled
        def set_and_trip(*args: Any, **kwargs: Any) -> Any:
            for watch in _thaw_watches:
                watch.is_tripped = True
            return setter(*args, **kwargs)

        return set_and_trip

    wraps.replace(torch.nn.Parameter, "requires_grad", property(attribute.__get__, tripping(attribute.__set__)))
    wraps.replace(torch.nn.Parameter, "requires_grad_", tripping(method))


_thaw_watches: list[ThawWatch] = []
_parameter_setters = SharedWraps(_watch_setters)


class CollectiveWatch:
    """Notices collectives that Python code starts, on any group and any torch. For single backwards only."""

    def __init__(self) -> None:
        self.has_seen = False
        _collective_watches.append(self)
        _collective_methods.hold()

    def close(self) -> bool:
        """Returns whether there were any."""
        _collective_watches.remove(self)
        _collective_methods.release()
        return self.has_seen


def _watch_collectives(wraps: Wraps) -> None:
    def noting(method: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            for watch in _collective_watches:
                watch.has_seen = True
            return method(*args, **kwargs)

        return noted

    for name in _COLLECTIVES:
        if hasattr(dist.ProcessGroup, name):
            wraps.replace(dist.ProcessGroup, name, noting(getattr(dist.ProcessGroup, name)))


_collective_watches: list[CollectiveWatch] = []
_collective_methods = SharedWraps(_watch_collectives)
