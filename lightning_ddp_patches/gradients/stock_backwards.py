"""Where no engine of ours runs, a rank still has to say when it waits in torch's reducer."""

from __future__ import annotations

from typing import Any

import torch

from ..fit.fit import Fit
from ..patching.wrapping import Wraps
from ..ranks.traffic import note_collective
from ..releases.pytorch import never_compiled
from .engines.graph import Graph


class StockBackwards:
    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._wraps, self._until_rebuilt = Wraps(), Wraps()
        self._has_synchronised = False

    def count(self, is_on: bool) -> None:
        self._wraps.undo()
        self._until_rebuilt.undo()
        self._wraps, self._until_rebuilt, self._has_synchronised = Wraps(), Wraps(), False
        if is_on:
            self._fit.wrap(self._fit.internals.inner_backward, never_compiled(self._backward), self._wraps)

    def _backward(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        fit, progress = self._fit, self._fit.coordinator.progress
        if not self._synchronises(args, kwargs.get("inputs")):
            return wrapped(*args, **kwargs)
        progress.prepare_for_backward()
        progress.commit_backward()
        progress.owes_buckets = True
        try:
            result = wrapped(*args, **kwargs)
        finally:
            progress.is_in_backward = False
        progress.owes_buckets = False
        if not self._has_synchronised:
            self._has_synchronised = True
            fit.wrap(fit.internals.training_step, self._rebuilding_buckets, self._until_rebuilt)
        return result

    def _synchronises(self, args: tuple[Any, ...], inputs: Any) -> bool:
        wrapper = self._fit.wrapper
        if not getattr(wrapper, "require_backward_grad_sync", False):
            return False
        if self._fit.is_automatic:
            return True
        inputs = [inputs] if torch.is_tensor(inputs) else inputs
        return Graph(list(filter(torch.is_tensor, args))[:1], inputs).may_reach(list(wrapper.parameters()))

    def _rebuilding_buckets(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The `forward` after the first backward may broadcast their new order."""
        self._until_rebuilt.undo()
        note_collective(self._fit.coordinator.group, "backward")
        return wrapped(*args, **kwargs)
