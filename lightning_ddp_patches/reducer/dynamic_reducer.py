"""One wrapper's gradients, from `begin` through `send_rest` to `finish` of each backward."""

from __future__ import annotations

import contextlib
import zlib
from typing import Any, Callable, Collection, Iterable, NamedTuple, Sequence

import torch

from ..control.bits import both_ways, is_unanimous, mask_of, members_of
from ..control.coordinator import Coordinator, Result
from ..control.standings import Operation
from ..patching.messages import PREFIX, ranks_in_words
from ..torch_versions import is_capturing_cuda_graph
from .admission import Admission, Changes
from .backward_pass import BackwardPass, Claim, State
from .buckets import Bucket, Transport
from .construction import Construction
from .delivery import Delivery
from .graph import Graph
from .parameter_index import ParameterIndex, Reach
from .prediction import GradientPredictor, Plan, PlanHistory
from .streams import GradientStreams
from .tracing import log, phase
from .votes import EndVote, StartVote


class Averaged(NamedTuple):
    """What a synchronising backward came to. It is the same on every rank."""

    mask: int  # of the slots that were averaged
    same_gradients: bool  # every rank had the same ones
    vote: Result


class DynamicReducer:
    def __init__(
        self,
        ddp: Any,
        construction: Construction,
        coordinator: Coordinator,
        transport: Transport,
        optimizers: Callable[[], Sequence[Any]],
        admits_parameters: bool,
    ) -> None:
        self.coordinator, self.transport = coordinator, transport
        self._streams = GradientStreams(torch.cuda.current_stream) if ddp.device_type == "cuda" else None
        self.index = ParameterIndex(self._on_gradient)
        self.index.add(construction.averaged.values())
        self._admission = Admission(ddp, self.index, construction.names, optimizers) if admits_parameters else None
        self._delivery = Delivery(ddp, coordinator, self.index, optimizers)
        self.layout = self._delivery.layout

        # Set by whoever drives the wrapper.
        self.on_local_gradient: Callable[[int], None] = lambda slot: None
        self.postpones: Callable[[torch.Tensor], bool] | None = None

        # Agreed between the ranks.
        self.ever_averaged = 0  # a mask of slots
        self.postponed = 0  # a mask of those that are pending on some rank, and that a backward passed over
        self._history = PlanHistory()
        self._has_collectives = False

        # This rank's own.
        self._pending: dict[int, None] = {}  # slots with a local gradient, in the order they came
        self._running: BackwardPass | None = None
        self._suspended: BackwardPass | None = None
        self._predictor = GradientPredictor()
        self._parameters_moved = False  # and the other ranks have yet to hear of it

    @property
    def is_running(self) -> bool:
        return self._running is not None

    @property
    def is_suspended(self) -> bool:
        """Backward raised here, and the other ranks wait for another try."""
        return self._suspended is not None

    def pending(self) -> list[int]:
        return self.index.with_gradient(self._pending)

    def mark_pending(self, slots: Iterable[int]) -> None:
        """For gradients that no hook has seen."""
        self._pending.update(dict.fromkeys(slots))
        if any(bucket.is_outdated for bucket in self.layout.buckets):
            self._follow_accumulators()

    def forget_pending(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self._pending.pop(slot, None)

    def forget_postponed(self, slots: Collection[int]) -> None:
        """On every rank alike."""
        self.postponed &= ~mask_of(slots)

    def applicants(self) -> dict[str, torch.Tensor]:
        return self._admission.applicants() if self._admission else {}

    def sees(self, graph: Graph) -> bool:
        return bool(self._reach(graph).visible)

    def flush(self, only: Collection[int] | None = None) -> Averaged:
        """A synchronising backward with no graph: average the pending gradients."""
        backward = self.begin(Graph(), Claim.ALWAYS, only=only)
        try:
            self.send_rest(backward)
            return self.finish(backward)
        finally:
            self._running = None

    def begin(
        self, graph: Graph, claim: Claim, has_company: bool = False, only: Collection[int] | None = None
    ) -> BackwardPass:
        """Find the plan: from earlier backwards if they were steady, and otherwise by a vote."""
        backward = BackwardPass(graph, claim, self.layout, self._send)
        backward.has_company = has_company
        steady = self._history.prediction
        if not steady or self._suspended:
            backward.reach = self._reach(graph)
        if self._pending:
            self._choose_due(backward, only)
        if self._suspended:
            backward.resume(self._suspended)
        elif steady:
            backward.follow(steady)
            if has_company:
                backward.hold_buckets()
        if self._is_certain(backward):
            self._commit(backward)
        backward.own_collectives = self.coordinator.count_collectives()
        self._running = backward
        return backward

    def send_rest(self, backward: BackwardPass) -> None:
        """Backward has ended. If it concerns the other ranks, send the planned buckets that are left."""
        self._running = None
        if backward.reach is None and self._is_surprising(backward):
            self._look_back(backward)
        backward.had_collectives = self._may_have_had_collectives(backward)
        if backward.state is State.TENTATIVE and not backward.arrivals and not self._concerns_others(backward):
            backward.state = State.DISCARDED
            log.debug("a backward reached no parameter, and stays local")
            return
        if self._streams and is_capturing_cuda_graph():
            raise RuntimeError(
                f"{PREFIX}a synchronising backward cannot be captured in a CUDA graph, because the ranks vote in it. "
                "Set LIGHTNING_DDP_PATCHES=off for this job."
            )
        self._commit(backward)
        backward.send_rest()

    def finish(self, backward: BackwardPass) -> Averaged:
        """Agree on what backward really touched, send what the plan missed, and write the averages."""
        self._suspended = None
        with phase("end_vote"):
            mine = self._end_vote(backward)
            result = self.coordinator.vote(Operation.BACKWARD_END, *mine, while_waiting=self._check_buckets)
        vote = EndVote(*result.words)
        self._parameters_moved = False
        if self._streams:
            self._streams.wait()
        buckets_before = self.layout.buckets
        with torch.no_grad():
            vote = self._deliver(backward, vote)
        backward.state = State.FINISHED
        averaged = vote.dense | vote.sparse
        self.forget_pending(members_of(averaged) if self._pending else ())
        self.postponed = (self.postponed | vote.postponed) & ~averaged
        self.ever_averaged |= averaged
        self._learn(backward, vote, result, layout_changed=self.layout.buckets is not buckets_before)
        return Averaged(averaged, is_unanimous(vote.gradients), result)

    def abort(self, backward: BackwardPass, error: BaseException) -> None:
        """Backward raised here. Keep the collectives in order, and leave the vote to this rank's next try."""
        self._running = None
        self._pending.update(dict.fromkeys(backward.arrivals))
        is_awaited = backward.state is State.COMMITTED or bool(backward.arrivals) or self.sees(backward.graph)
        if backward.plan is None or not is_awaited:
            backward.state = State.DISCARDED
            return
        if isinstance(error, Exception) and not backward.is_retry:
            with contextlib.suppress(Exception), torch.no_grad():  # a second failure must not hide the first
                backward.send_rest()
                for bucket in backward.sent if self.transport.as_views else ():
                    bucket.finish_sync(self.transport, ())
        backward.state, backward.graph, self._suspended = State.SUSPENDED, Graph(), backward
        log.debug("backward raised %r. The next one takes its place", error)

    def note_reentry(self) -> None:
        if self._running:
            self._running.note_reentry()

    def close(self) -> None:
        self.index.remove(self.index.parameters)
        self.layout.clear()
        self._running = self._suspended = None
        self._admission = None

    def _on_gradient(self, slot: int, _inputs: Any, _outputs: Any) -> None:
        if self._streams:
            self._streams.note(slot)
        if self._running:
            self._running.register_gradient(slot)
        else:
            self._pending[slot] = None
            self.on_local_gradient(slot)

    def _send(self, bucket: Bucket, is_last: bool) -> None:
        if self._streams:
            self._streams.wait()
        backward, before = self._running, self.coordinator.count_collectives()
        # Moved gradients may not fit the bucket, which is then sent only because the other ranks expect it.
        bucket.start_sync(self.transport, is_last, is_blank=self._parameters_moved)
        if backward:
            backward.own_collectives += self.coordinator.count_collectives() - before

    def _check_buckets(self) -> None:
        """The group may know a time-out that torch does not tell us."""
        for bucket in self.layout.buckets:
            bucket.raise_if_failed()

    def _reach(self, graph: Graph) -> Reach:
        reach = self.index.reach(graph)
        if reach.is_stale:
            self._follow_accumulators()
            reach = self.index.reach(graph)._replace(is_stale=True)
        return reach

    def _follow_accumulators(self) -> None:
        self._pending.update(dict.fromkeys(self.index.with_gradient(self.index.rehook())))
        self._parameters_moved = True
        if self._streams:
            self._streams.forget_accumulators()

    def _choose_due(self, backward: BackwardPass, only: Collection[int] | None) -> None:
        pending, parameters = self.pending(), self.index.parameters
        self._pending = dict.fromkeys(pending)
        if only is not None:
            backward.due = [slot for slot in pending if slot in only]
        elif self.postpones is None:
            backward.due = pending
        else:
            backward.due, backward.postponed = [], []
            for slot in pending:
                (backward.postponed if self.postpones(parameters[slot]) else backward.due).append(slot)

    def _is_certain(self, backward: BackwardPass) -> bool:
        reach = backward.reach
        if backward.claim is Claim.ALWAYS or reach is None:
            return backward.claim is Claim.ALWAYS
        # A rank must not enter a collective inside backward while the others wait for it in a vote.
        may_block = self._has_collectives and backward.claim is Claim.IF_REACHED_OR_PLACEHOLDER
        if may_block and reach.functions and backward.graph.inputs is None:
            return True
        return bool(reach.visible or self._predictor.expect(reach))

    def _is_surprising(self, backward: BackwardPass) -> bool:
        """Whether some gradient may have come without our hook."""
        if backward.plan is None or backward.arrivals != backward.plan.expected:
            return True
        if len(self.layout.bucket_of) == len(self.index.parameters):
            return False
        unassigned = self.index.parameters.keys() - self.layout.bucket_of.keys()
        return bool(self.index.with_gradient(unassigned.difference(backward.arrivals, self._pending)))

    def _look_back(self, backward: BackwardPass) -> None:
        backward.reach = self._reach(backward.graph)
        if backward.reach.is_stale:
            self._choose_due(backward, None)
            backward.arrivals += self.index.with_gradient(backward.reach.visible)

    def _may_have_had_collectives(self, backward: BackwardPass) -> bool:
        if self.coordinator.counts_collectives:
            return backward.has_company or self.coordinator.count_collectives() != backward.own_collectives
        return backward.has_company or bool(backward.reach and backward.reach.functions)

    def _concerns_others(self, backward: BackwardPass) -> bool:
        """For a backward that gave no gradient to a parameter with a slot."""
        graph = backward.graph
        if backward.claim is Claim.IF_REACHED_OR_PLACEHOLDER and graph.is_placeholder():
            return True
        applicants = list(self.applicants().values())
        if not self._admission or not applicants or not graph.may_reach(applicants):
            return False
        # All ranks may have unfrozen a layer, or this one trains a probe alone.
        if self._admission.shares_an_optimizer(applicants) or self.coordinator.ask(Operation.NEW_PARAMETERS).result:
            return True
        self._admission.keep_local(applicants)
        return False

    def _commit(self, backward: BackwardPass) -> None:
        backward.state = State.COMMITTED
        if backward.plan is not None:
            return
        reach = backward.reach
        assert reach is not None, "without a steady plan, `begin` walks the graph"
        expected = None if backward.arrivals else self._predictor.expect(reach)
        if not self.layout.buckets:
            backward.follow(Plan((), expected, "there are no buckets yet"))
            return
        slots = mask_of([*(backward.arrivals or expected or reach.visible), *backward.due])
        mine = StartVote(
            buckets=mask_of([each.index for each in self.layout.holding(slots and slots | self._delivery.always_sent)]),
            signature=both_ways(reach.signature),
            hides_gradients=expected is not reach.visible,
            may_communicate=self._has_collectives or backward.has_company or self._predictor.has_new_function(reach),
            parameters_moved=self._parameters_moved,
        )
        with phase("start_vote"):
            vote = StartVote(*self.coordinator.vote(Operation.BACKWARD_START, *mine).words)
        backward.follow(vote.plan(expected))

    def _end_vote(self, backward: BackwardPass) -> EndVote:
        touched = dict.fromkeys(backward.arrivals + backward.due)
        lent = [slot for bucket in backward.sent for slot in bucket.lent if slot in touched]
        gradients = mask_of(self.index.with_gradient(touched) + lent)
        # A parameter that has a bucket stays dense.
        unassigned = members_of(gradients & ~self.layout.assigned)
        sparse = mask_of([slot for slot in unassigned if self.index.parameters[slot].grad.is_sparse])
        return EndVote(
            dense=gradients & ~sparse,
            sparse=sparse,
            passed_over=mask_of(self._pending.keys() - touched.keys()),
            postponed=mask_of(backward.postponed),
            late_buckets=mask_of(backward.late_buckets()),
            gradients=both_ways(zlib.crc32(hex(gradients).encode())),
            order=both_ways(hash(tuple(backward.arrivals))),
            is_retry=both_ways(backward.is_retry),
            had_collectives=backward.had_collectives,
            has_hook=self.transport.hook is not None,
            parameters_moved=self._parameters_moved,
            parameters_changed=bool(self._admission and self._admission.has_business()),
        )

    def _deliver(self, backward: BackwardPass, vote: EndVote) -> EndVote:
        """Returns the vote, with the admitted parameters' gradients added."""
        done = self._delivery.first_wave(backward, vote, self.transport)
        if self.transport.as_views and backward.sent and not is_unanimous(vote.is_retry):
            failed = self.coordinator.group_ranks(backward.is_retry)[True]
            raise RuntimeError(
                f"{PREFIX}backward raised on {ranks_in_words(members_of(failed))}. With gradient_as_bucket_view=True "
                "its partial gradients are already mixed into every rank's, so discard them on every rank."
            )
        if vote.parameters_moved:
            self.layout.clear()
        if self._admission and vote.parameters_changed:
            vote, dropped = self._change_parameters(vote, self._admission.agree(self.coordinator))
            done &= ~dropped
        self._delivery.second_wave(backward, vote, done, self.transport)
        return vote

    def _change_parameters(self, vote: EndVote, changes: Changes) -> tuple[EndVote, int]:
        dropped = mask_of(changes.dropped)
        self.layout.evict(changes.dropped)
        self.forget_pending(changes.dropped)
        self.index.remove(changes.dropped)
        self._predictor.forget_slots()
        self.ever_averaged, self.postponed = self.ever_averaged & ~dropped, self.postponed & ~dropped
        admitted = self.index.with_gradient(self.index.add(changes.admitted))
        sparse = mask_of([slot for slot in admitted if self.index.parameters[slot].grad.is_sparse])
        dense, sparse = self.coordinator.vote(Operation.EXCHANGE, mask_of(admitted) & ~sparse, sparse).words
        changed = vote._replace(
            dense=vote.dense & ~dropped | dense,
            sparse=vote.sparse & ~dropped | sparse,
            postponed=vote.postponed & ~dropped,
        )
        return changed, dropped

    def _learn(self, backward: BackwardPass, vote: EndVote, result: Result, layout_changed: bool) -> None:
        if backward.reach is not None:
            self._predictor.learn(backward.reach, [slot for slot in backward.arrivals if slot in self.index.parameters])
        self._has_collectives |= bool(vote.had_collectives)
        if layout_changed or vote.parameters_changed:
            self._history.clear()
        # A wrong plan cannot be taken back where a hook has seen it, or views have lost the local gradients to it.
        must_vote = self._has_collectives or vote.has_hook or self.transport.as_views or vote.parameters_changed
        is_steady = vote.ranks_were_alike and result.same_step and is_unanimous(result.epoch_lengths) and not must_vote
        buckets = [bucket.index for bucket in self.layout.holding(vote.dense)]
        plan = Plan(buckets, backward.arrivals, "steady, with no vote") if is_steady else None
        self._history.record((vote.gradients, vote.order), plan)
        assert backward.plan is not None
        log.debug(
            "backward%s planned buckets %s (%s), needed %s, and found %s late",
            *(
                self.coordinator.step,
                list(backward.plan.buckets),
                backward.plan.reason,
                buckets,
                members_of(vote.late_buckets),
            ),
        )
