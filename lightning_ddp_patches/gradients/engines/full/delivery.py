"""After the vote that ends a backward: send what the plan missed, and write the averages."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence

from ....ranks.coordinator import Coordinator
from ....ranks.masks import mask_of, members_of
from ....releases.pytorch import bucket_limits, first_bucket_limits
from ....tensors.parameters import parameters_of, sparse_tables
from ..comm_hooks import SealedHook
from ..parameter_index import ParameterIndex
from .backward_pass import BackwardPass
from .buckets import Bucket, Transport, average_sparse
from .layout import Layout
from .votes import EndVote


class _Wish(NamedTuple):
    """How a rank would lay buckets out. The lowest rank has the say: optimizers may hold only their own shard."""

    order: list[int]  # in which its gradients came
    owner_of: dict[int, int]  # each slot's optimizer
    sealed_groups: list[list[int]]  # the buckets of a hook that only torch's reducer can call


class Delivery:
    def __init__(
        self, ddp: Any, coordinator: Coordinator, index: ParameterIndex, optimizers: Callable[[], Sequence[Any]]
    ) -> None:
        self.layout = Layout(index.parameters, bucket_limits(ddp))
        self._coordinator, self._index, self._optimizers = coordinator, index, optimizers
        self._finds_unused, self._first_limits = ddp.find_unused_parameters, first_bucket_limits(ddp)
        sparse = set(index.slots(sparse_tables(ddp.module)))
        self._stock_slots = [slot for slot in index.parameters if slot not in sparse]
        self._has_met_hook = False

    def first_wave(self, backward: BackwardPass, vote: EndVote, transport: Transport) -> int:
        """Write what the planned buckets brought. Returns the mask of slots that need nothing more."""
        late, done = set(members_of(vote.late_buckets)), 0
        for bucket in backward.sent:
            is_good = bucket.index not in late and not vote.parameters_moved
            # A late bucket is packed again from the local gradients. Views have lost those, but
            # the first average plus the late part has the same mean.
            if is_good or (transport.as_views and not backward.is_retry and not bucket.is_outdated):
                self._finish(bucket, vote, transport)
            done |= self.layout.masks[bucket.index] if is_good else 0
        return done

    def second_wave(self, backward: BackwardPass, vote: EndVote, done: int, transport: Transport) -> None:
        layout, missed = self.layout, vote.dense & ~done
        meets_hook = bool(vote.has_hook and vote.dense and not self._has_met_hook)
        wish = self._agree_on_wish(backward, transport) if missed & ~layout.assigned or meets_hook else None
        # What a hook computes may depend on what a bucket holds, so where stock works it gets stock's buckets.
        as_stock = meets_hook and (self._finds_unused or not mask_of(self._stock_slots) & ~vote.dense)
        self._has_met_hook |= meets_hook
        if wish:
            if (as_stock or wish.sealed_groups) and not layout.buckets:
                self._lay_out_as_stock(wish.sealed_groups or self._first_stock_groups())
            unassigned = set(members_of(missed & ~layout.assigned))
            order = dict.fromkeys([*wish.order, *sorted(unassigned)])
            layout.assign(layout.split([slot for slot in order if slot in unassigned], wish.owner_of))

        buckets = layout.needed_for(vote.dense, done)
        for bucket in buckets:
            bucket.start_sync(transport, is_last=bucket is buckets[-1])
        for bucket in buckets:
            self._finish(bucket, vote, transport)
        if vote.sparse & ~vote.dense:
            self._average_sparse(members_of(vote.sparse & ~vote.dense), transport)

        if wish and as_stock and not wish.sealed_groups:
            self._lay_out_as_stock(self._final_stock_groups(wish.order))
        elif wish and layout.is_fragmented and not vote.has_hook:  # a hook may keep state by bucket
            slots = list(layout.bucket_of)
            layout.clear()
            layout.assign(layout.split(slots, wish.owner_of))

    def _finish(self, bucket: Bucket, vote: EndVote, transport: Transport) -> None:
        # A view is averaged with its bucket, due or not, so every rank must keep its share.
        touched = vote.dense | (vote.passed_over if transport.as_views else 0)
        mask = self.layout.masks[bucket.index]
        bucket.finish_sync(transport, set(members_of(mask & touched)) if mask & ~touched else None)

    def _agree_on_wish(self, backward: BackwardPass, transport: Transport) -> _Wish:
        slots_of = self._index.slots
        owner_of = {slot: n for n, each in enumerate(self._optimizers()) for slot in slots_of(parameters_of(each))}
        hook = transport.hook.function if transport.hook and not self._has_met_hook else None
        natives = hook.buckets if isinstance(hook, SealedHook) else []
        dense = set(self._stock_slots)
        sealed = [[slot for slot in slots_of(native.parameters()) if slot in dense] for native in natives]
        mine = _Wish(backward.arrivals + backward.due, owner_of, list(filter(None, sealed)))
        wishes = [each.value for each in self._coordinator.gather(mine)]
        order = list(dict.fromkeys(slot for wish in wishes for slot in wish.order))
        return _Wish(order, wishes[0].owner_of, max((wish.sealed_groups for wish in wishes), key=bool))

    def _first_stock_groups(self) -> list[list[int]]:
        return sorted(self.layout.split(self._stock_slots, {}, self._first_limits), reverse=True)

    def _final_stock_groups(self, order: list[int]) -> list[list[int]]:
        if self._finds_unused:
            return self._first_stock_groups()
        stock = set(self._stock_slots)
        return self.layout.split([slot for slot in order if slot in stock], {})

    def _lay_out_as_stock(self, groups: list[list[int]]) -> None:
        if groups != [bucket.slots for bucket in self.layout.buckets[: len(groups)]]:
            self.layout.clear()
            self.layout.assign(groups)
        self.layout.always_sent = mask_of(self._stock_slots) if self._finds_unused else 0

    def _average_sparse(self, slots: list[int], transport: Transport) -> None:
        parameters = self._index.parameters
        gradients = {slot: parameters[slot].grad for slot in self._index.with_gradient(slots)}
        mine = {slot: each.sparse_dim() for slot, each in gradients.items() if each.is_sparse and each._nnz()}
        of_ranks = [each.value for each in self._coordinator.gather(mine)]
        for index, slot in enumerate(slots, len(self.layout.buckets)):
            sparse_dim = min((each[slot] for each in of_ranks if slot in each), default=1)
            average_sparse(parameters[slot], sparse_dim, transport, index)
