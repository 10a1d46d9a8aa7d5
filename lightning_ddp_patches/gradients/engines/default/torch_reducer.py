"""A handle on torch's own reducer: arm it at backward, and tell it of parameters that backward did not reach.

The reducer has a hook on each parameter's accumulator, which packs `grad` as it stands. So running an accumulator
with no gradient, which we call marking, changes nothing but makes the reducer go on.
"""

from __future__ import annotations

import contextlib
import warnings
from typing import Any, Collection, Iterator, Sequence

import torch
import torch.distributed as dist

from ....releases.pytorch import BUCKETS_TAKE_COMPLEX, end_first_static_backward, gradient_dtype, is_static
from ....tensors.parameters import (
    accumulator_of,
    can_have_gradient,
    empty_sparse_gradient,
    sparse_tables,
    trainable,
)
from ..autograd_engine import unwatched_backward
from ..gradient_hooks import hooks_muted
from ..graph import Marker
from ..tracing import phase

_IN_MID_REDUCTION = ("finished reduction", "unmarked_param_indices")  # the second if it lacks only its last callback
_SEARCH_FOUND_NOTHING = "find_unused_parameters=True was specified"
_MOST_USES = 1000  # of one parameter in a static graph's backward


def hears_from(reducer: Any, parameters: Sequence[torch.Tensor]) -> bool:
    """Whether the reducer has hooks on just these. A cast since it was built has given them new accumulators."""
    stats = reducer.get_backward_stats()
    count = len(stats[0] if stats and isinstance(stats[0], list) else stats)  # old releases have a list a replica
    return count == len(parameters) and all(can_have_gradient(each) and _is_held(each) for each in parameters)


def _is_held(parameter: torch.Tensor) -> bool:
    """An accumulator lives only while something holds it, so a note on it lasts only then."""
    accumulator_of(parameter).metadata[__name__] = True
    return bool(accumulator_of(parameter).metadata.pop(__name__, False))


class TorchReducer:
    def __init__(self, ddp: Any, parameters: Sequence[torch.Tensor]) -> None:
        self.has_rebuilt = False  # and `forward` has yet to hear of it
        self._reducer, self._parameters = ddp.reducer, parameters
        # Past our own wraps of these.
        self._prepare, self._rebuild = (
            getattr(method, "stock", method)
            for method in (dist.Reducer.prepare_for_backward, dist.Reducer._rebuild_buckets)
        )
        self.finds_unused = ddp.find_unused_parameters
        if self.finds_unused:
            # Stock only prints this. When we arm inside a backward it becomes a warning, which a filter might raise.
            warnings.filterwarnings("default", _SEARCH_FOUND_NOTHING, module="lightning_ddp_patches")
        tables = set(map(id, sparse_tables(ddp.module)))
        self.sparse_slots = {slot for slot, each in enumerate(parameters) if id(each) in tables}
        self._kinds = [(each.dtype, each.device) for each in parameters]
        # These lead to the reducer's accumulators for good, also after a parameter is frozen or cast.
        with trainable(parameters), torch.enable_grad():
            self._markers = [Marker.apply(each) for each in parameters]
            self._marker_of_all = Marker.apply(*parameters) if parameters else None
        self._searched_for: set[int] = set()
        self._marker_of_others: list[torch.Tensor] = []

    def has_room_for_all(self) -> bool:
        return all(
            gradient_dtype(each) == each.dtype and (BUCKETS_TAKE_COMPLEX or not each.is_complex())
            for each in self._parameters
        )

    def accumulator(self, slot: int) -> Any:
        return self._markers[slot].grad_fn.next_functions[0][0]

    def arm(self) -> None:
        """For the next backward. The marker reaches every parameter, so torch's search finds none unused."""
        self._prepare(self._reducer, [self._marker_of_all])

    def arm_to_search(self, roots: Sequence[Any], slots: Collection[int]) -> None:
        """With `find_unused_parameters`: let it find out which of these the graph does not reach, and mark them."""
        if self._searched_for != slots:
            self._searched_for = set(slots)
            others = [marker for slot, marker in enumerate(self._markers) if slot not in slots]
            with torch.enable_grad():
                self._marker_of_others = [Marker.apply(*others)] if others else []
        self._prepare(self._reducer, [*roots, *self._marker_of_others])

    def arm_without(self, unused: Collection[int]) -> set[int]:
        """For a backward that is known not to reach these. Returns those that it marks by itself, at its first mark."""
        # That needs no zeros, and spares the user a false warning that the search has found nothing.
        hidden = {slot for slot in unused if self._parameters[slot].grad is None} if self.finds_unused else set()
        hidden = hidden - self.sparse_slots if len(hidden) < len(self._parameters) else set()
        self._prepare(self._reducer, [marker for slot, marker in enumerate(self._markers) if slot not in hidden])
        return hidden

    def count_forward(self) -> None:
        """A static graph's reducer tells its first backward from later ones by the forwards."""
        self._reducer.prepare_for_forward()

    def end_first_static_backward(self, ddp: Any) -> None:
        """That one only counts gradients. Stock ends it from a node of its own, which backward may never pass."""
        assert is_static(ddp)
        self._reducer._delay_all_reduce()
        end_first_static_backward(ddp)

    def rebuild_buckets(self) -> None:
        """A collective, the first time that the reducer knows the gradients' order. Raises in mid-reduction."""
        self.has_rebuilt |= self._rebuild(self._reducer)

    def is_finished(self) -> bool:
        """Or not begun. The one way to ask on every torch is `rebuild_buckets`, which may be a collective once."""
        try:
            self.rebuild_buckets()
        except RuntimeError as error:
            if not any(words in str(error) for words in _IN_MID_REDUCTION):  # the rebuilding itself has failed
                raise
            return False
        return True

    def mark(self, slots: Sequence[int], in_order: bool = False) -> None:
        """A parameter without a gradient counts as zero, and is left with the average."""
        if not slots:
            return
        with phase("mark_parameters"), self._ready_for_marking(slots):
            for group in [[slot] for slot in slots] if in_order else [slots]:
                self._run_markers(group)

    def mark_until_finished(self, first: Sequence[int] = ()) -> None:
        """For when we cannot know which are marked. The reducer refuses those before it changes anything."""
        slots = list(range(len(self._parameters)))
        with phase("mark_parameters"), self._ready_for_marking(slots):
            for slot in first:
                self._try_to_mark(slot)
            if first and self.is_finished():
                return
            for _ in range(_MOST_USES):
                slots = [slot for slot in slots if self._try_to_mark(slot)]
                if not slots or self.is_finished():
                    return

    def misfits(self, slots: Collection[int]) -> list[int]:
        """Those whose gradients their buckets would refuse."""
        return [slot for slot in slots if not self._fits(slot)]

    @contextlib.contextmanager
    def gradients_set_aside(self, slots: Collection[int]) -> Iterator[dict[int, torch.Tensor]]:
        """Meanwhile those parameters have no gradient, and the type that the reducer knows them by."""
        parameters = self._parameters
        gradients = {slot: parameters[slot].grad for slot in slots if parameters[slot].grad is not None}
        cast = {slot: parameters[slot].data for slot in slots if self._is_cast(slot)}
        for slot in slots:
            parameters[slot].grad = None
        for slot, data in cast.items():
            dtype, device = self._kinds[slot]
            parameters[slot].data = data.to(device, dtype)
        try:
            yield gradients
        finally:
            for slot, data in cast.items():
                parameters[slot].grad, parameters[slot].data = None, data

    @contextlib.contextmanager
    def graphs_set_aside(self, slots: Collection[int]) -> Iterator[None]:
        """The reducer cannot pack a gradient that has a graph, as after `create_graph`. That gets the average later."""
        parameters = [self._parameters[slot] for slot in slots]
        kept = [(each, each.grad) for each in parameters if each.grad is not None and each.grad.requires_grad]
        for parameter, gradient in kept:
            parameter.grad = gradient.detach().clone()
        yield
        for parameter, gradient in kept:
            with torch.no_grad():
                parameter.grad = gradient.copy_(parameter.grad)

    def close(self) -> None:
        self._reducer, self._markers, self._marker_of_all, self._marker_of_others = None, [], None, []

    def _is_cast(self, slot: int) -> bool:
        parameter = self._parameters[slot]
        return (parameter.dtype, parameter.device) != self._kinds[slot]

    def _fits(self, slot: int) -> bool:
        gradient = self._parameters[slot].grad
        if self._is_cast(slot):
            return False
        return gradient is None or gradient.is_sparse == (slot in self.sparse_slots)

    def _ready_for_marking(self, slots: Collection[int]) -> Any:
        for slot in slots:
            parameter = self._parameters[slot]
            if slot in self.sparse_slots and (parameter.grad is None or not parameter.grad._nnz()):
                parameter.grad = empty_sparse_gradient(parameter, 1)
            elif parameter.grad is None and self.finds_unused:  # it refuses to mark one that has none
                parameter.grad = torch.zeros_like(parameter)
        # The user's hooks must not run for a gradient that does not exist.
        return hooks_muted([self._parameters[slot] for slot in slots], map(self.accumulator, slots))

    def _run_markers(self, slots: Sequence[int]) -> None:
        markers = [self._markers[slot] for slot in slots]
        unwatched_backward(markers, [marker.detach() for marker in markers], retain_graph=True)

    def _try_to_mark(self, slot: int) -> bool:
        try:
            self._run_markers([slot])
        except RuntimeError:
            return False
        return True
