"""One wrapper's gradients: what is still local, and the two votes around a synchronising backward."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Collection, NamedTuple, Sequence

import torch

from ..patching.messages import PREFIX
from .ballot import Topic
from .buckets import Bucket, Layout, Transport, average_sparse
from .council import Council, PeerFailed
from .dispatch import Dispatch, Intent
from .forecast import Forecast
from .graph import NO_GRAPH, Graph
from .roster import NO_REACH, Reach, Roster, averaged_parameters
from .torch_versions import bucket_limits


class _Result(NamedTuple):
    """A rank's vote after backward."""

    dense: list[int]
    sparse: dict[int, int]  # parameter -> sparse dimensions
    late_buckets: list[int]
    postponed: list[int]


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Averager:
    def __init__(self, ddp: Any, transport: Transport, fixed_set: bool) -> None:
        self.transport = transport
        self.council = Council(transport.group, ddp.device)
        self.roster = Roster(self._on_gradient)
        self.layout = Layout(self.roster.parameters, bucket_limits(ddp))

        # Set by whoever drives the wrapper.
        self.optimizers: Callable[[], Sequence[Any]] = tuple
        self.on_local_gradient: Callable[[int], None] = lambda index: None
        self.on_averaged: Callable[[Collection[int]], None] = lambda indices: None
        self.postpones: Callable[[torch.Tensor], bool] = lambda parameter: False

        self.pending: dict[int, None] = {}  # local gradients, in the order they came
        self.postponed: set[int] = set()  # pending on some rank, and passed over by a synchronising backward
        self.ever_averaged: set[int] = set()
        self.is_unfinished = False  # backward raised here, and the other ranks wait for another try
        self.dispatch: Dispatch | None = None

        self._module, self._ignored = ddp.module, getattr(ddp, "parameters_to_ignore", ())
        self._fixed_set = fixed_set
        self._forecast = Forecast(sees_collectives=self.council.count_collectives is not None)
        self._optimizer_sizes: list[tuple[int, int]] = []
        self._reach = NO_REACH
        self._due: list[int] = []
        self._postponing = True
        parameters = [parameter for _, parameter in averaged_parameters(self._module, self._ignored)]
        self.roster.enrol([parameter for parameter in parameters if parameter.requires_grad or not fixed_set])

    def flush(self, only: Collection[int] | None = None) -> None:
        """A synchronising backward with no graph: average the pending gradients."""
        self.begin(only=only)
        conclude([self])

    def begin(
        self, graph: Graph = NO_GRAPH, reach: Reach = NO_REACH, alone: bool = True, only: Collection[int] | None = None
    ) -> None:
        """Agree on the buckets to send, and on whether they may leave during backward."""
        self.council.convene()
        if reach.stale:
            self.roster.enrol([])
            reach = self.roster.reach(graph)._replace(stale=True)
        parameters = self.roster.parameters
        self.pending = {index: None for index in self.pending if parameters[index].grad is not None}
        if only is None:
            self._due = [index for index in self.pending if not self.postpones(parameters[index])]
        else:
            self._due = [index for index in self.pending if index in only]

        expected = self._forecast.expect(reach)
        homes = set(map(self.layout.home.get, [*(expected or reach.visible), *self._due]))
        intent = Intent(
            buckets=sorted(bucket.index for bucket in homes if bucket),
            signature=reach.signature if expected is reach.visible else None,
            # Another wrapper's buckets are foreign collectives too.
            may_communicate=self._forecast.may_communicate(reach) or not alone,
            roster_is_stale=reach.stale or self._optimizer_sizes != self._measure_optimizers(),
        )
        self._reach, self._postponing = reach, only is None
        self.dispatch = Dispatch(self.council, self.layout, self.transport, intent, expected)

    def finish(self) -> bool:
        """Agree on what backward really touched, send what the plan missed, and write the averages.

        Returns False if backward raised on another rank. This rank's gradients are then still pending.
        """
        dispatch = self._take_dispatch()
        if dispatch.arrivals:
            self._forecast.learn(self._reach, dispatch.arrivals, dispatch.saw_other_collectives)
        dispatch.send_rest()
        try:
            if dispatch.roster_is_stale:
                self._due += self._update_roster(self._reach.stale)
            touched = list(dict.fromkeys([*dispatch.arrivals, *self._due]))
            results = self.council.vote(Topic.BACKWARD_DONE, self._result(touched, dispatch))
        except PeerFailed as failure:
            self._call_off(dispatch)
            if self.transport.as_views and dispatch.plan:
                raise RuntimeError(
                    f"{PREFIX}backward raised on {failure}. With gradient_as_bucket_view=True its partial "
                    "gradients are already mixed into this rank's, so discard them on every rank."
                ) from None
            return False
        distinct = results[:1] if all(result is results[0] for result in results) else results
        averaged = self._deliver(dispatch.plan, distinct)
        self.pending = {index: None for index in self.pending if index not in averaged}
        self.postponed = self.postponed.union(*(result.postponed for result in distinct)).difference(averaged)
        self.ever_averaged.update(averaged)
        self.is_unfinished = False
        self.council.adjourn()
        self.on_averaged(averaged)
        return True

    def abort(self, error: BaseException) -> None:
        """Backward raised here. Keep the collectives in order without waiting, since this rank may be dying."""
        if self.dispatch is None:
            return
        dispatch = self._take_dispatch()
        self.is_unfinished = True
        if isinstance(error, Exception):
            # A second failure must not hide the first.
            with contextlib.suppress(Exception), torch.no_grad():
                dispatch.send_rest()
                self.council.note(Topic.BACKWARD_FAILED)
                self._call_off(dispatch)

    def close(self) -> None:
        self.roster.unhook()
        self.council.close()
        self.layout.buckets, self.layout.home = [], {}

    def _on_gradient(self, index: int, _inputs: Any, _outputs: Any) -> None:
        if self.dispatch:
            self.dispatch.on_gradient(index)
        else:
            self.pending[index] = None
            self.on_local_gradient(index)

    def _take_dispatch(self) -> Dispatch:
        dispatch, self.dispatch = self.dispatch, None
        assert dispatch is not None
        return dispatch

    def _call_off(self, dispatch: Dispatch) -> None:
        self.pending.update(dict.fromkeys(dispatch.arrivals))
        if self.transport.as_views:
            for bucket in dispatch.plan:
                bucket.deliver_views(())
        self.council.adjourn()

    def _result(self, touched: list[int], dispatch: Dispatch) -> _Result:
        parameters = self.roster.parameters
        lent = {member for bucket in dispatch.plan for member in bucket.lent}
        dense, sparse = [], {}
        for index in touched:
            gradient = parameters[index].grad
            if gradient is not None and gradient.is_sparse and index not in self.layout.home:
                sparse[index] = gradient.sparse_dim()
            elif gradient is not None or index in lent:
                dense.append(index)
        postponed = sorted(self.pending.keys() - set(self._due)) if self._postponing else []
        return _Result(dense, sparse, sorted(dispatch.late), postponed)

    def _deliver(self, plan: list[Bucket], results: list[_Result]) -> set[int]:
        dense = dict.fromkeys(index for result in results for index in result.dense)
        late = {index for result in results for index in result.late_buckets}
        layout, transport = self.layout, self.transport
        deliver = Bucket.deliver_views if transport.as_views else Bucket.deliver

        homeless = [index for index in dense if index not in layout.home]
        if homeless:
            layout.house(homeless, self._owners())
        unsent = set(map(layout.home.__getitem__, dense)).difference(plan)
        second_wave = [bucket for bucket in layout.buckets if bucket in unsent or bucket.index in late]
        for bucket in plan:
            # A late bucket is packed again from the local gradients. Views have lost those, but
            # the first average plus the late part has the same mean.
            if transport.as_views or bucket.index not in late:
                deliver(bucket, dense)
        for bucket in second_wave:
            bucket.send(transport, is_last=bucket is second_wave[-1])
        for bucket in second_wave:
            deliver(bucket, dense)

        sparse = {index for result in results for index in result.sparse}.difference(dense)
        for index in sorted(sparse):
            dimensions = min(result.sparse[index] for result in results if index in result.sparse)
            average_sparse(self.roster.parameters[index], dimensions, transport)
        # A hook may keep state by bucket, so its buckets never change.
        if layout.is_fragmented and not transport.hook:
            layout.rebuild(self._owners())
        return {*dense, *sparse}

    def _owners(self) -> dict[int, int]:
        """Each parameter's optimizer, as rank 0 has it: optimizers may hold only their own rank's shard."""
        owners = {
            index: number
            for number, optimizer in enumerate(self.optimizers())
            for index in sorted(self.roster.indices(parameters_of(optimizer)))
        }
        return self.council.vote(Topic.NEW_PARAMETERS, owners)[0]

    def _measure_optimizers(self) -> list[tuple[int, int]]:
        return [(id(each), sum(len(group["params"]) for group in each.param_groups)) for each in self.optimizers()]

    def _update_roster(self, moved: bool) -> list[int]:
        """Take in, and return, the parameters that every rank has added to the model and to an optimizer."""
        trained = {id(parameter) for optimizer in self.optimizers() for parameter in parameters_of(optimizer)}
        added = {
            (name, tuple(parameter.shape)): parameter
            for name, parameter in averaged_parameters(self._module, self._ignored)
            if id(parameter) in trained and id(parameter) not in self.roster.index_of and not self._fixed_set
        }
        answers = self.council.vote(Topic.NEW_PARAMETERS, (list(added), moved))
        common = [added[key] for key in sorted(set(added).intersection(*(keys for keys, _ in answers)))]
        self._optimizer_sizes = self._measure_optimizers()
        self.roster.enrol(common)
        if any(moved for _, moved in answers):
            self.layout.rebuild(self._owners())
        return sorted(self.roster.indices(common))


def conclude(averagers: list[Averager]) -> None:
    """Finish one backward's averagers. Where it raised on another rank, meet that rank's next try."""
    while averagers:
        with torch.no_grad():
            averagers = [averager for averager in averagers if not averager.finish()]
        for averager in averagers:
            averager.begin(alone=len(averagers) == 1)
