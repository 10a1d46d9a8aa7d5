"""Flat buffers in which gradients travel, and which parameter has its home in which."""

from __future__ import annotations

from typing import Any, Container, NamedTuple

import torch
import torch.distributed as dist

from .comm_hooks import CommHook, HookBucket
from .torch_versions import copy_each, split_by_size

# Below this many elements a tensor, one call for all of them beats saving a pass over memory.
_SMALL = 4096


class Transport(NamedTuple):
    group: Any
    hook: CommHook | None
    as_views: bool  # gradient_as_bucket_view


class Bucket:
    def __init__(self, index: int, members: list[int], parameters: list[torch.Tensor]) -> None:
        self.index, self.members, self.parameters = index, members, parameters
        self._flat = parameters[0].new_empty(sum(parameter.numel() for parameter in parameters))
        self._views = []
        offset = 0
        for parameter in parameters:
            # As autograd lays the gradient out.
            strides = (parameter if parameter.is_contiguous() else torch.empty_like(parameter)).stride()
            self._views.append(self._flat.as_strided(parameter.shape, strides, offset))
            offset += parameter.numel()
        self._flight: Any = None
        self.lent: dict[int, torch.Tensor] = {}  # gradients that are views, while they are in flight

    def send(self, transport: Transport, is_last: bool) -> None:
        """Start averaging. Unless gradients are views, the local ones stay whole, so this can be redone."""
        self.wait()
        with torch.no_grad():
            self._pack(1.0 if transport.hook else 1.0 / transport.group.size())  # a hook divides by itself
            if transport.as_views:
                self._lend()
            if transport.hook:
                bucket = HookBucket(self.index, self._flat, self._views, self.parameters, is_last)
                self._flight = transport.hook.run(bucket)
            else:
                self._flight = dist.all_reduce(self._flat, group=transport.group, async_op=True)

    def wait(self) -> None:
        flight, self._flight = self._flight, None
        result = flight.wait() if flight else None
        if isinstance(result, torch.Tensor) and result.data_ptr() != self._flat.data_ptr():
            self._flat.copy_(result)

    def deliver(self, touched: Container[int]) -> None:
        """Write the averages to the parameters that some rank touched."""
        self.wait()
        targets, sources = [], []
        for member, parameter, view in zip(self.members, self.parameters, self._views):
            if member not in touched:
                continue
            gradient = parameter.grad
            if gradient is None:
                parameter.grad = view.clone()
            else:
                targets.append(gradient)
                sources.append(view)
        copy_each(targets, sources)

    def deliver_views(self, touched: Container[int]) -> None:
        """Hand the views back, with any gradient that came after they left added in."""
        self.wait()
        for member, parameter, view in zip(self.members, self.parameters, self._views):
            lent, late = self.lent.pop(member, None), parameter.grad
            if late is not None:
                view.add_(late)
            if lent is not None:
                parameter.grad = lent
            elif member in touched or late is not None:
                parameter.grad = view.detach()

    def _pack(self, scale: float) -> None:
        targets, sources = [], []
        for parameter, view in zip(self.parameters, self._views):
            gradient = parameter.grad
            if gradient is None:
                view.zero_()
                continue
            if gradient.is_sparse:
                gradient = parameter.grad = gradient.to_dense()
            targets.append(view)
            sources.append(gradient)
        if self._flat.numel() >= _SMALL * len(self._views):
            for view, gradient in zip(targets, sources):
                torch.mul(gradient, scale, out=view)
        else:
            copy_each(targets, sources)
            self._flat.mul_(scale)

    def _lend(self) -> None:
        # With `grad` cleared, a late gradient lands in a new tensor and not in memory that is in flight.
        for member, parameter, view in zip(self.members, self.parameters, self._views):
            gradient = parameter.grad
            if gradient is not None:
                self.lent[member] = gradient if gradient.data_ptr() == view.data_ptr() else view.detach()
                parameter.grad = None


class Layout:
    """A parameter gets its home when a rank first has a gradient for it, in the order gradients came."""

    def __init__(self, parameters: list[torch.Tensor], limits: list[int]) -> None:
        self.buckets: list[Bucket] = []
        self.home: dict[int, Bucket] = {}
        self._parameters, self._limits = parameters, limits
        self._tidy_count = 0

    def house(self, indices: list[int], owner_of: dict[int, int]) -> None:
        """No bucket mixes optimizers, so a backward for one of them sends nothing of the others."""
        by_owner: dict[int | None, list[int]] = {}
        for index in indices:
            by_owner.setdefault(owner_of.get(index), []).append(index)
        groups = [
            [owned[position] for position in positions]
            for owned in by_owner.values()
            for positions in split_by_size([self._parameters[index] for index in owned], self._limits)
        ]
        arrival = {index: position for position, index in enumerate(indices)}
        for members in sorted(groups, key=lambda members: max(map(arrival.__getitem__, members))):
            self.add(members)
        self._tidy_count = self._tidy_count or len(self.buckets)

    def add(self, members: list[int]) -> None:
        bucket = Bucket(len(self.buckets), members, [self._parameters[index] for index in members])
        self.buckets.append(bucket)
        self.home.update(dict.fromkeys(members, bucket))

    @property
    def is_fragmented(self) -> bool:
        """Parameters that trickle in, such as rarely chosen experts, leave many small buckets."""
        return len(self.buckets) > 2 * self._tidy_count + 8

    def rebuild(self, owner_of: dict[int, int]) -> None:
        housed = list(self.home)
        self.buckets, self.home, self._tidy_count = [], {}, 0
        self.house(housed, owner_of)


def average_sparse(parameter: torch.Tensor, sparse_dim: int, transport: Transport) -> None:
    gradient = parameter.grad
    # Zeroing a sparse tensor changes its sparse dimensions, and gloo needs the same on every rank.
    if gradient is None or (gradient.is_sparse and not gradient._nnz()):
        gradient = torch.sparse_coo_tensor(
            parameter.new_empty((sparse_dim, 0), dtype=torch.int64),
            parameter.new_empty((0, *parameter.shape[sparse_dim:])),
            parameter.shape,
        )
    elif not gradient.is_sparse or gradient.sparse_dim() != sparse_dim:
        gradient = (gradient.to_dense() if gradient.is_sparse else gradient).to_sparse(sparse_dim)
    gradient = gradient.detach() / transport.group.size()
    dist.all_reduce(gradient, group=transport.group)
    parameter.grad = gradient
