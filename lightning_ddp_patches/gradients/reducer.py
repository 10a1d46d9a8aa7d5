"""One of torch's reducers: arm it, ask whether it has finished, and hand it the gradients that it still waits for.

The reducer has a hook on each parameter's accumulator, which packs `grad` as it stands. So running an accumulator with
no gradient, which we call *marking*, changes nothing but makes the reducer go on.
"""

from __future__ import annotations

import contextlib
from typing import Any, Collection, Container, Iterable, Sequence

import torch
import torch.distributed as dist
from torch import nn

from ..releases.pytorch import (
    MARK_WITHOUT_GRADIENT_IS_NO_USE,
    STOCK_POSTPONES_LOCAL_GRADIENTS,
    build_reducer,
    synchronize_stream,
)
from .autograd import leaves_of, run_unheard
from .hooks import hook_tables_of, hooks_muted
from .parameters import accumulator_of, trainable

_SORTING_FAILED = "bucket_count == per_bucket_sizes.size()"
_IN_MID_REDUCTION = ("finished reduction", "unmarked_param_indices")  # the second if it lacks only its last callback
stock_prepare_for_backward = dist.Reducer.prepare_for_backward


class Marker(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    """Leads to its inputs' accumulators, and gives them no gradient."""

    @staticmethod
    def forward(ctx: Any, *parameters: torch.Tensor) -> torch.Tensor:
        return parameters[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


class Reducer:
    def __init__(
        self, ddp: Any, parameters: list[torch.Tensor], sparse: Container[int], spare: torch.Tensor | None = None
    ) -> None:
        """Take the wrapper's reducer, which was built for these parameters. `sparse` has ids."""
        self.stock, self.logger = ddp.reducer, getattr(ddp, "logger", None)
        self.finds_unused: bool = ddp.find_unused_parameters
        self.parameters, self.ids = parameters, set(map(id, parameters))
        self.sparse = [parameter for parameter in parameters if id(parameter) in sparse]
        self.is_armed = False  # for a backward that has yet to run
        self.used_locally: set[int] = set()  # ids of parameters whose gradients it has seen since it last ran
        self.has_sorted_buckets = self.has_lost_buckets = False
        self._spare = spare
        self._roots: list[Any] = []  # that its search has started from, while it is armed
        self._usually_used = parameters[-1]
        self._node_hooks: list[Any] | None = None
        self._kinds = {id(parameter): (parameter.dtype, parameter.device) for parameter in parameters}
        # A marker leads to the accumulator that the reducer listens to, also after its parameter is frozen or moved.
        marked = parameters if spare is None else [*parameters, spare]
        with trainable(parameters), torch.enable_grad():
            self._markers = {id(parameter): Marker.apply(parameter) for parameter in marked}
            self._marker_of_all = Marker.apply(*parameters)

    @classmethod
    def build(cls, ddp: Any, parameters: list[torch.Tensor], sparse: Container[int]) -> Reducer:
        """Have torch build a reducer for just these parameters, which searches for unused ones."""
        # torch passes over unused parameters only from within a hook. The spare gives a rank that has no gradient at
        # all something to mark, and keeps torch from warning that its search has found nothing.
        spare = nn.Parameter(parameters[0].new_zeros(1))
        holder = nn.ModuleList()
        for parameter in [*parameters, spare]:
            holder.append(nn.Embedding(1, 1, sparse=id(parameter) in sparse, _weight=torch.ones(1, 1)))
            holder[-1]._parameters["weight"] = parameter
        with trainable(parameters), torch.enable_grad():
            return cls(build_reducer(ddp, holder), parameters, sparse, spare)

    def arm(self, roots: Sequence[Any], awaited: Iterable[torch.Tensor] = ()) -> None:
        """Prepare for a backward. torch's search counts all as unused but those that `roots` reach, and `awaited`."""
        roots = list(roots)
        for parameter in awaited:
            roots.append(self._markers[id(parameter)])
        stock_prepare_for_backward(self.stock, roots)
        self.is_armed = True
        self._roots = roots if self.finds_unused else []

    def awaited(self) -> list[torch.Tensor]:
        """Return the parameters for whose gradients it was armed."""
        if not self.finds_unused:
            return self.parameters
        found = set(map(id, leaves_of(self._roots)))
        return [parameter for parameter in self.parameters if id(parameter) in found]

    def arm_for_all(self) -> None:
        """Prepare for a backward that reaches every parameter, though its graph does not show that."""
        self.arm([self._marker_of_all])

    def is_finished(self) -> bool:
        """Return False while a reduction is in progress.

        torch has no query for this, so call `_rebuild_buckets()` and catch its error. After the first reduction that
        call also sorts the buckets, which is a collective, so every rank has to ask after each reduction.
        """
        try:
            self.has_sorted_buckets |= self.stock._rebuild_buckets()
        except RuntimeError as error:
            if any(words in str(error) for words in _IN_MID_REDUCTION):
                return False
            if _SORTING_FAILED not in str(error):
                raise
            self.has_lost_buckets = True
        return True

    def is_cast(self, parameter: torch.Tensor) -> bool:
        """Return True if the parameter no longer has the type and the device of its bucket."""
        return self._kinds[id(parameter)] != (parameter.dtype, parameter.device)

    def has_lost(self, parameter: torch.Tensor) -> bool:
        """Return True if a move has given the parameter a new accumulator, which the reducer does not listen to."""
        return accumulator_of(parameter) is not self._accumulator(parameter)

    def to_feed(self, arrivals: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Return what a whole reduction has to mark, in the order in which gradients came, by which torch sorts."""
        in_order = {id(parameter): parameter for parameter in (*arrivals, *reversed(self.parameters))}
        parameters = [parameter for key, parameter in in_order.items() if key in self.ids]
        if not self.finds_unused:
            return parameters
        needed = {*map(id, self.sparse), *map(id, self.discarded())}  # torch cannot pass over these
        with_gradient = [parameter for parameter in parameters if parameter.grad is not None or id(parameter) in needed]
        return with_gradient or [self._usually_used if self._spare is None else self._spare]

    def discarded(self) -> list[torch.Tensor]:
        """Return the parameters whose local gradients torch's search remembers, though they have been set to None."""
        if STOCK_POSTPONES_LOCAL_GRADIENTS or not self.used_locally:
            return []
        return [one for one in self.parameters if id(one) in self.used_locally and one.grad is None]

    def feed(self, parameters: list[torch.Tensor]) -> None:
        """Run a reduction of these gradients as they stand."""
        self.arm([self._markers[id(parameter)] for parameter in parameters])
        has_nothing = self.finds_unused and parameters[0].grad is None and not (self.sparse or self.discarded())
        if has_nothing and MARK_WITHOUT_GRADIENT_IS_NO_USE:
            # A zero would give a gradient to a parameter that perhaps no rank has used.
            synchronize_stream(parameters[0].device)  # or the buckets could be zeroed while the last step uses them
            with self._hooks_muted(parameters):
                run_unheard([self._markers[id(parameters[0])]])
        else:
            self.mark(parameters, in_order=not (self.finds_unused or self.has_sorted_buckets))

    def mark(self, parameters: list[torch.Tensor], in_order: bool = False) -> None:
        """Hand these gradients over. A parameter that has none counts as zero, and is left with the average."""
        self._prepare_gradients(parameters)
        markers = [self._markers[id(parameter)] for parameter in parameters]
        with self._hooks_muted(parameters):
            for roots in [[marker] for marker in markers] if in_order else [markers]:
                run_unheard(roots)

    def mark_until_finished(self) -> None:
        """Finish after a backward whose graph hid what it reached. torch refuses a parameter that it has already."""
        self._prepare_gradients(self.parameters)
        with self._hooks_muted(self.parameters):
            for parameter in self.parameters:
                with contextlib.suppress(RuntimeError):
                    run_unheard([self._markers[id(parameter)]])
                if self.is_finished():
                    return

    def end_reduction(self) -> None:
        self.is_armed, self._roots = False, []
        self.used_locally.clear()
        if self._spare is not None:
            self._spare.grad = None
        elif self.finds_unused and self._usually_used.grad is None:
            used = (parameter for parameter in reversed(self.parameters) if parameter.grad is not None)
            self._usually_used = next(used, self._usually_used)

    def _accumulator(self, parameter: torch.Tensor) -> Any:
        return self._markers[id(parameter)].grad_fn.next_functions[0][0]

    def _hooks_muted(self, parameters: Collection[torch.Tensor]) -> Any:
        if self._node_hooks is None:
            self._node_hooks = hook_tables_of(map(self._accumulator, self.parameters))
        return hooks_muted(parameters, self._node_hooks)

    def _prepare_gradients(self, parameters: list[torch.Tensor]) -> None:
        sparse = set(map(id, self.sparse))
        for parameter in parameters:
            gradient = parameter.grad
            if id(parameter) in sparse and (gradient is None or (gradient.is_sparse and not gradient._nnz())):
                # Zeroing a sparse tensor changes its sparse dimensions, and gloo needs the same on every rank.
                indices, values = parameter.new_empty(1, 0).long(), parameter.new_empty(0, parameter.shape[1])
                parameter.grad = torch.sparse_coo_tensor(indices, values, parameter.shape)
            elif gradient is None:
                parameter.grad = torch.zeros_like(parameter)
        # Accumulators run on the stream that DDP was built on, and autograd makes that one wait only for a gradient
        # that exists. So a mark could read memory that the current stream has yet to fill.
        synchronize_stream(parameters[0].device)
