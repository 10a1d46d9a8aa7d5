"""Cheap signs that a backward needs a closer look. None of them runs for each parameter."""

from __future__ import annotations

import weakref
from typing import Any, Callable, Collection

import torch
from torch.autograd.function import BackwardCFunction

from ...patching.wrapping import SharedWraps, Wraps
from ...releases.pytorch import never_compiled
from .graph import Marker, name_of_function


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
