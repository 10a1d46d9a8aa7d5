"""Arms torch's reducer, and sees that it finishes on a rank whose backward does not give it every gradient."""

from __future__ import annotations

from typing import Any, Collection

import torch

from ....patching.messages import log
from ....ranks.coordinator import Coordinator
from ....tensors.parameters import accumulator_of
from ..engine import Evidence
from ..parameter_index import ParameterIndex
from .outlook import Outlook
from .seldom_used import SeldomUsed
from .torch_pass import TorchPass
from .torch_reducer import TorchReducer


class Completion:
    def __init__(
        self, reducer: TorchReducer, index: ParameterIndex, outlook: Outlook, coordinator: Coordinator
    ) -> None:
        self._reducer, self._index, self._outlook, self._coordinator = reducer, index, outlook, coordinator
        self._slots = list(index.parameters)
        self.seldom_used = SeldomUsed()
        self._last_reached: set[int] = set()  # by the last backward that surprised us
        # Of a static graph's first backward.
        self.statically_unused: list[int] = []
        self._static_order: list[int] = []  # of its gradients. That of the second decides the buckets

    def arm_routinely(self, backward: TorchPass) -> None:
        """For a graph that we have not walked."""
        backward.is_armed = True
        seldom_used, roots = self.seldom_used.slots, backward.graph.roots
        if seldom_used and all(map(torch.is_tensor, roots)):
            self._note_marking(backward, seldom_used, unreached=seldom_used)
            self._reducer.arm_to_search(roots, seldom_used)
        else:
            self._reducer.arm()

    def arm(self, backward: TorchPass, unused: Collection[int] = ()) -> None:
        """Those of `unused` that the reducer then marks by itself are noted as marked."""
        backward.is_armed, backward.ends_in_callback = True, False
        if backward.is_static and not backward.forwards:
            self._reducer.count_forward()
        # New torch refuses to pass over one that a local backward has reached, even if its gradient was thrown away.
        hidden = self._reducer.arm_without(() if backward.follows_local or backward.is_static else unused)
        self._note_marking(backward, hidden, unreached=hidden)

    def arm_and_mark_unused(self, backward: TorchPass) -> None:
        """At once, so that their buckets need not wait for the end of backward."""
        unused = [] if backward.is_static else self._unreached(backward)
        # Among collectives all are marked at one moment, on ranks that hold old gradients for them or none.
        self.arm(backward, () if self._outlook.keeps_order(backward) else unused)
        unmarked = [slot for slot in unused if slot not in backward.marked]
        self._note_marking(backward, unmarked, unreached=unmarked)
        self._reducer.mark(unmarked)

    def rescue_unheard(self, backward: TorchPass) -> None:
        """The reducer's search takes a parameter with a new accumulator for unused, and leaves its gradient local."""
        for slot in self._index.with_gradient(backward.unreached):
            parameter = self._index.parameters[slot]
            if accumulator_of(parameter) is not self._reducer.accumulator(slot):
                self._outlook.note(Evidence.MISFIT)
                backward.add_late(slot, parameter.grad)
                parameter.grad = None

    def complete(self, backward: TorchPass) -> None:
        """After an armed backward, which may have left the reducer waiting for gradients."""
        if backward.is_static:
            if not self._reducer.is_finished():
                self._mark_rest(backward, self._slots)
        elif backward.marked or self._unreached(backward):
            self._mark_rest(backward, self._unreached(backward))

    def feed(self, backward: TorchPass) -> None:
        """Give the reducer the gradients of a held backward."""
        order = self._agree_on_order(backward) if backward.is_first else self._slots
        if backward.is_static and backward.reached:
            self._outlook.note(Evidence.NOT_STATIC)
        if len(self._index.with_gradient(backward.reach.visible)) < len(backward.reach.visible):
            self._outlook.note(Evidence.NONE_FROM_FUNCTION)
        self.arm(backward, set(self._unreached(backward)).difference(backward.reached))
        self._mark_rest(backward, [slot for slot in order if slot not in backward.marked])

    def end_first_static_backward(self, backward: TorchPass, ddp: Any) -> None:
        self._reducer.end_first_static_backward(ddp)
        self._static_order = backward.reached
        self.statically_unused = [slot for slot in self._slots if self._index.parameters[slot].grad is None]

    def _unreached(self, backward: TorchPass) -> list[int]:
        known = backward.marked.union(backward.reach.visible)
        return [slot for slot in self._slots if slot not in known]

    def _agree_on_order(self, backward: TorchPass) -> list[int]:
        """The reducer rebuilds its buckets in this order. Some releases crash if that gives a rank more or fewer."""
        mine = list(dict.fromkeys(reversed(backward.reached)))[::-1]  # each at its last gradient
        order = max((each.value for each in self._coordinator.gather(mine)), key=len)
        return [*sorted(set(self._slots).difference(order), reverse=True), *order]

    def _mark_rest(self, backward: TorchPass, slots: list[int]) -> None:
        log.debug("backward%s left %d parameters for us to mark", self._coordinator.step, len(slots))
        misfits = self._reducer.misfits(slots)
        if misfits or backward.reach.is_stale or backward.graph.makes_graph:
            self._outlook.note(Evidence.MISFIT)
        # The reducer would send these, but not write their averages.
        misfits += self._index.with_gradient(self.statically_unused)
        with self._reducer.gradients_set_aside(misfits) as gradients, self._reducer.graphs_set_aside(slots):
            self._note_marking(backward, slots, set(slots).difference(backward.reach.visible, backward.reached))
            if backward.is_static:
                self._reducer.mark_until_finished(self._static_order)
            else:
                self._reducer.mark(slots, in_order=backward.is_first)
        for slot, gradient in gradients.items():
            backward.add_late(slot, gradient)
        self._learn_of_unused(backward)

    def _note_marking(self, backward: TorchPass, slots: Collection[int], unreached: Collection[int]) -> None:
        absent = [slot for slot in slots if self._index.parameters[slot].grad is None]
        backward.marked.update(slots)
        backward.unreached.update(unreached, absent)
        backward.absent.update(absent)

    def _learn_of_unused(self, backward: TorchPass) -> None:
        reached = {*backward.reach.visible, *backward.reached}
        if not reached or len(reached) == len(self._slots) or backward.is_static:
            self._last_reached = set()
            return
        if self._reducer.finds_unused and backward.unreached.isdisjoint(self._reducer.sparse_slots):
            for slot in backward.unreached:
                self.seldom_used.add(slot, self._reducer.accumulator(slot))
        else:
            self._outlook.note_unused()
        # Each would send the buckets of the other as well.
        if self._last_reached and self._last_reached.isdisjoint(reached):
            self._outlook.note(Evidence.SEVERAL_NETWORKS)
        self._last_reached = reached
