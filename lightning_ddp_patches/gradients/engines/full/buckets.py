"""Flat buffers in which gradients travel."""

from __future__ import annotations

from functools import partial
from operator import attrgetter
from typing import Any, Container, NamedTuple

import torch

from ....releases.pytorch import copy_each, gradient_dtype
from ....tensors.parameters import empty_sparse_gradient
from ..comm_hooks import CommHook, HookBucket
from ..tracing import phase

# Below this many elements a tensor, fewer calls beat saving a pass over memory. On a GPU they always should.
_SMALL = 4096
_gradient_of, _is_sparse = attrgetter("grad"), attrgetter("is_sparse")


class Transport(NamedTuple):
    group: Any
    hook: CommHook | None
    as_views: bool  # gradient_as_bucket_view


class Bucket:
    def __init__(self, index: int, slots: list[int], parameters: list[torch.Tensor]) -> None:
        self.index, self.slots, self.parameters = index, slots, parameters
        size = sum(parameter.numel() for parameter in parameters)
        self._flat = parameters[0].new_empty(size, dtype=gradient_dtype(parameters[0]))
        # As on stock, complex numbers travel as pairs of reals.
        self._wire = torch.view_as_real(self._flat).view(-1) if self._flat.is_complex() else self._flat
        self._views = []
        offset = 0
        for parameter in parameters:
            # As autograd lays the gradient out.
            strides = (parameter if parameter.is_contiguous() else torch.empty_like(parameter)).stride()
            self._views.append(self._flat.as_strided(parameter.shape, strides, offset))
            offset += parameter.numel()
        self._work: Any = None  # of the all-reduce, or the hook's future
        self.lent: dict[int, torch.Tensor] = {}  # gradients that are views, while they are in flight
        self._guards: list[Any] = []  # handles of hooks

    def start_sync(self, transport: Transport, is_last: bool) -> None:
        """Unless gradients are views, the local ones stay whole, so this can be redone."""
        self.wait()
        with phase("start_sync"), torch.no_grad():
            self._pack(1.0 if transport.hook else 1.0 / transport.group.size())  # a hook divides by itself
            if transport.as_views:
                self._lend()
            self._launch(transport, is_last)

    def start_blank(self, transport: Transport, is_last: bool) -> None:
        """For a bucket that its gradients no longer fit, and that travels only because the other ranks expect it."""
        self.wait()
        self._launch(transport, is_last)

    def guard_views(self) -> None:
        """Keep gradients that may still come out of the memory that is in flight."""
        if self.lent and not self._guards:
            exposed = [(each, self.lent[slot]) for slot, each in zip(self.slots, self.parameters) if slot in self.lent]
            self._guards = [
                each.register_hook(partial(_make_way, each, lent)) for each, lent in exposed if each.requires_grad
            ]

    def finish_sync(self, transport: Transport, touched: Container[int] | None) -> None:
        """Write the averages to the parameters that some rank touched. None stands for all of them."""
        self.wait()
        with phase("copy_back"):
            if transport.as_views:
                self._give_views_back(self.slots if touched is None else touched)
            elif touched is None:
                _write(self.parameters, self._views)
            else:
                chosen = [position for position, slot in enumerate(self.slots) if slot in touched]
                _write([self.parameters[each] for each in chosen], [self._views[each] for each in chosen])

    def blank_copy(self, is_last: bool) -> HookBucket:
        return HookBucket(self.index, torch.zeros_like(self._wire), self.parameters, is_last)

    @property
    def is_outdated(self) -> bool:
        kind = (self._flat.dtype, self._flat.device)
        return any((gradient_dtype(each), each.device) != kind for each in self.parameters)

    def _launch(self, transport: Transport, is_last: bool) -> None:
        if transport.hook:
            self._work = transport.hook.run(HookBucket(self.index, self._wire, self.parameters, is_last))
        else:
            self._work = transport.group.allreduce([self._wire])

    def wait(self) -> None:
        work, self._work = self._work, None
        if work is not None:
            with phase("wait_for_bucket"):
                result = _tensor_from(work)
            if result is not None and result.data_ptr() != self._wire.data_ptr():
                self._wire.copy_(result.view(-1))

    def _pack(self, scale: float) -> None:
        views, gradients = self._views, list(map(_gradient_of, self.parameters))
        if _lacks_one(gradients) or any(map(_is_sparse, gradients)):
            views, gradients = self._dense_gradients()
        if self._flat.device.type == "cpu" and self._flat.numel() >= _SMALL * len(self._views):
            for view, gradient in zip(views, gradients):
                torch.mul(gradient, scale, out=view)
        else:
            copy_each(views, gradients)
            self._wire.mul_(scale)

    def _dense_gradients(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Those that there are, with their views. The other views are zeroed."""
        views, gradients = [], []
        for parameter, view in zip(self.parameters, self._views):
            if parameter.grad is None:
                view.zero_()
                continue
            if parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()
            views.append(view)
            gradients.append(parameter.grad)
        return views, gradients

    def _lend(self) -> None:
        for slot, parameter, view in zip(self.slots, self.parameters, self._views):
            gradient = parameter.grad
            if gradient is not None:
                parameter.grad = gradient if gradient.data_ptr() == view.data_ptr() else view.detach()
                self.lent[slot] = parameter.grad

    def _give_views_back(self, touched: Container[int]) -> None:
        """Any gradient that came after they left is added in."""
        while self._guards:
            self._guards.pop().remove()
        for slot, parameter, view in zip(self.slots, self.parameters, self._views):
            lent, current = self.lent.pop(slot, None), parameter.grad
            if current is lent:
                if lent is None and slot in touched:
                    parameter.grad = view.detach()
                continue
            if current is not None:
                view.add_(current)
            parameter.grad = view.detach() if lent is None else lent


def _make_way(parameter: torch.Tensor, lent: torch.Tensor, _: Any) -> None:
    """With `grad` cleared, a late gradient lands in a new tensor."""
    if parameter.grad is lent:
        parameter.grad = None


def _lacks_one(gradients: list[Any]) -> bool:
    return type(None) in map(type, gradients)  # `None in` would compare tensors


def _write(parameters: list[torch.Tensor], averages: list[torch.Tensor]) -> None:
    gradients = list(map(_gradient_of, parameters))
    if not _lacks_one(gradients):
        try:
            return copy_each(gradients, averages)
        except RuntimeError:
            if not any(map(is_expanded, gradients)):
                raise
    for parameter, gradient, average in zip(parameters, gradients, averages):
        if gradient is None or is_expanded(gradient):
            parameter.grad = average.clone()
        else:
            gradient.copy_(average)


def is_expanded(gradient: torch.Tensor) -> bool:
    """Whether its elements share memory, as they may in what `torch.autograd.grad` returns."""
    return any(stride == 0 and size > 1 for stride, size in zip(gradient.stride(), gradient.shape))


def _tensor_from(work: Any) -> torch.Tensor | None:
    result = work.wait()
    result = result[0] if isinstance(result, (list, tuple)) else result
    return result if isinstance(result, torch.Tensor) else None


def average_sparse(parameter: torch.Tensor, sparse_dim: int, transport: Transport, index: int) -> None:
    gradient = parameter.grad
    if gradient is None or (gradient.is_sparse and not gradient._nnz()):
        gradient = empty_sparse_gradient(parameter, sparse_dim)
    elif not gradient.is_sparse or gradient.sparse_dim() != sparse_dim:
        gradient = (gradient.to_dense() if gradient.is_sparse else gradient).to_sparse(sparse_dim)
    if transport.hook:
        parameter.grad = _tensor_from(
            transport.hook.run(HookBucket(index, gradient.detach().clone(), [parameter], True))
        )
    else:
        gradient = gradient.detach() / transport.group.size()
        transport.group.allreduce([gradient]).wait()
        parameter.grad = gradient
