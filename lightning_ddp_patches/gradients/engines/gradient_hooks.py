"""Hooks on tensors and on autograd's nodes: ours leave no trace, and the user's run for real gradients only."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterable, Iterator

import torch

from ...patching.wrapping import Wraps


@contextlib.contextmanager
def hooked(parameter: torch.Tensor, hook: Callable[[Any], Any]) -> Iterator[None]:
    had_hooks = parameter._backward_hooks is not None
    with parameter.register_hook(hook):
        yield
    if not had_hooks and not parameter._backward_hooks:
        parameter._backward_hooks = None  # or autograd would enter Python for it in every backward, to find none


@contextlib.contextmanager
def hooks_muted(tensors: Iterable[torch.Tensor], nodes: Iterable[Any] = ()) -> Iterator[None]:
    """Those that were registered from Python."""
    tables = [tensor._backward_hooks for tensor in tensors]
    tables += _hook_tables(nodes)
    muted = [(table, dict(table)) for table in tables if table]
    for table, _ in muted:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in muted:
            table.update(hooks)


class _Found(Exception):
    pass


def _hook_tables(nodes: Iterable[Any]) -> list[Any]:
    """A node shows its hooks only to the function that adds one. We stop that short, because even a hook that has
    been removed makes autograd enter Python for the node in every later backward."""
    tables, wraps = [], Wraps()
    add_hook = torch.autograd.Function._register_hook

    def intercept(table: Any, hook: Any) -> Any:
        if hook is not _Found:  # another thread's
            return add_hook(table, hook)
        tables.append(table)
        raise _Found

    wraps.replace(torch.autograd.Function, "_register_hook", staticmethod(intercept))
    try:
        for node in nodes:
            with contextlib.suppress(_Found):
                node.register_hook(_Found).remove()
    finally:
        wraps.undo()
    return tables


def through_hooks(parameter: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    """What the parameter's hooks make of a gradient."""
    for hook in list((parameter._backward_hooks or {}).values()):
        changed = hook(gradient)
        gradient = gradient if changed is None else changed
    return gradient
