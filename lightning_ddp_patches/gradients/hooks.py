"""Hooks on parameters: ours leave no trace, and the user's run only for gradients that exist."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterable, Iterator

import torch

from ..patching.wrapping import Wraps

_TABLES_OF_A_TENSOR = ("_backward_hooks", "_post_accumulate_grad_hooks")


def record_arrivals(parameters: Iterable[torch.Tensor], arrivals: list[torch.Tensor]) -> Callable[[], None]:
    """Append each parameter to `arrivals` whenever it gets a gradient, until the returned function is called."""

    def recorder(parameter: torch.Tensor) -> Callable[[Any], None]:
        return lambda _: arrivals.append(parameter)

    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    unhooked = [parameter for parameter in trainable if parameter._backward_hooks is None]
    handles = [parameter.register_hook(recorder(parameter)) for parameter in trainable]

    def stop() -> None:
        for handle in handles:
            handle.remove()
        for parameter in unhooked:
            if not parameter._backward_hooks:
                parameter._backward_hooks = None  # or autograd would enter Python for it in every backward

    return stop


@contextlib.contextmanager
def hooks_muted(parameters: Iterable[torch.Tensor], node_tables: list[Any]) -> Iterator[None]:
    """Meanwhile, the parameters have none of the hooks that were registered from Python, and the tables are empty."""
    tables = [getattr(parameter, name, None) for parameter in parameters for name in _TABLES_OF_A_TENSOR]
    muted = [(table, dict(table)) for table in (*tables, *node_tables) if table]
    for table, _ in muted:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in muted:
            table.update(hooks)


class _Found(Exception):
    pass


def hook_tables_of(nodes: Iterable[Any]) -> list[Any]:
    """Return the dicts that hold these nodes' Python hooks.

    A node shows them only to the function that adds a hook. We cut that call short, because even a hook that has been
    removed makes autograd enter Python for the node in every later backward.
    """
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
            for register in filter(None, [node.register_hook, getattr(node, "register_prehook", None)]):
                with contextlib.suppress(_Found):
                    register(_Found).remove()
    finally:
        wraps.undo()
    return [table for table in tables if table is not None]
