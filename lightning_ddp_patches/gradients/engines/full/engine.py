"""The full engine: a reducer in Python that hears of each gradient, and votes on what every backward touched."""

from __future__ import annotations

import contextlib
import zlib
from functools import partial
from typing import Any, Collection

import torch

from ....patching.messages import PREFIX, log, ranks_in_words
from ....patching.overriding import override
from ....ranks.collectives import Alike
from ....ranks.coordinator import Bulletin
from ....ranks.masks import mask_of, members_of
from ....releases.pytorch import is_capturing_cuda_graph, is_static, of_accelerator
from ..engine import CANNOT_CAPTURE, Averaged, Engine, Fault, Parts, State, SyncRule
from ..graph import Graph
from ..parameter_index import Reach
from ..tracing import phase
from .backward_pass import BackwardPass
from .buckets import Bucket, Transport
from .delivery import Delivery
from .planner import Planner
from .streams import GradientStreams
from .votes import EndVote


class FullEngine(Engine):
    def __init__(self, ddp: Any, parts: Parts, transport: Transport) -> None:
        super().__init__(parts)
        self.transport = transport
        self._delivery = Delivery(ddp, self.coordinator, self.index, parts.optimizers)
        self.layout = self._delivery.layout
        self._planner = Planner(self.coordinator, self.layout, transport.as_views, ddp.find_unused_parameters)
        current_stream = of_accelerator(ddp.device, "current_stream")
        self._streams = GradientStreams(partial(current_stream, ddp.device)) if current_stream else None
        self._finds_unused, self._is_static = ddp.find_unused_parameters, is_static(ddp)
        self._running: BackwardPass | None = None
        self._suspended: BackwardPass | None = None
        self._has_begun = False  # a backward, as far as the other ranks are concerned
        self._parameters_moved = False  # to another type or device, and the other ranks have yet to hear of it
        self.index.watch(self._on_gradient)

    @property
    @override
    def is_running(self) -> bool:
        return self._running is not None

    @property
    @override
    def is_suspended(self) -> bool:
        return self._suspended is not None

    @property
    @override
    def has_collectives(self) -> bool:
        """As far as the group's counter tells."""
        return self._planner.has_collectives and self.coordinator.counts_collectives

    @override
    def sees(self, graph: Graph) -> bool:
        return bool(self._reach(graph).visible)

    @override
    def flush(self, only: Collection[int] | None = None) -> Averaged:
        self._parameters_moved |= self.layout.is_outdated  # with no graph, nothing else would show it
        backward = self.begin(Graph(), SyncRule.ALWAYS, only=only)
        self.send_rest(backward)
        return self.finish(backward)

    @override
    def begin(
        self, graph: Graph, sync_rule: SyncRule, has_company: bool = False, only: Collection[int] | None = None
    ) -> BackwardPass:
        backward = BackwardPass(graph, sync_rule, has_company, self.layout, self._send)
        if self._planner.needs_graph or self._suspended:
            backward.reach = self._reach(graph)
        backward.due, backward.postponed = self.local.due_and_postponed(only)
        if self._suspended:
            backward.resume(self._suspended)
        else:
            self._planner.follow_steady_plan(backward)
        if self._planner.is_sure_to_synchronise(backward):
            self._commit(backward)
        backward.own_collectives = self.coordinator.count_collectives()
        self._running = backward
        return backward

    @override
    def send_rest(self, backward: BackwardPass) -> None:
        self._running = None
        self._find_unseen_gradients(backward)
        backward.had_collectives = backward.has_company or self._may_have_had_collectives(backward)
        if backward.state is State.TENTATIVE and not backward.arrivals and not self._concerns_others(backward):
            backward.state = State.DISCARDED
            log.debug("a backward reached no parameter, and stays local")
            return
        if is_capturing_cuda_graph():
            raise RuntimeError(CANNOT_CAPTURE)
        self._commit(backward)
        backward.send_rest()

    @override
    def finish(self, backward: BackwardPass) -> Averaged:
        """Agree on what backward really touched, send what the plan missed, and write the averages."""
        self._suspended = None
        self.coordinator.progress.count_backward()  # so that a rank whose backward has raised need not wait for us
        for bucket in backward.sent if self.transport.hook else ():
            bucket.wait()  # a hook may start further collectives, which the vote must not come between
        with phase("end_vote"):
            vote = self.coordinator.vote(self._end_vote(backward))
        self._has_begun = False
        self._parameters_moved = False
        if self._streams:
            self._streams.wait()
        buckets_before = self.layout.buckets
        with torch.no_grad():
            vote = self._deliver(backward, vote)
        backward.state = State.FINISHED
        averaged = vote.dense | vote.sparse
        self.local.settle(averaged, vote.postponed)
        self.index.ever_averaged |= averaged
        self._planner.learn(backward, vote, layout_changed=self.layout.buckets is not buckets_before)
        bulletin = Bulletin.heard_in(vote)
        same_gradients, same_step = vote.gradients.is_unanimous, vote.step.is_unanimous
        return Averaged(
            averaged, same_gradients, same_step, vote.epoch_length, bulletin, fault=self._fault_in(backward, vote)
        )

    @override
    def abort(self, backward: BackwardPass, error: BaseException) -> None:
        """Backward raised here. Keep the collectives in order, and leave the vote to this rank's next try."""
        self._running = None
        self.local.add(backward.arrivals)
        is_awaited = backward.state is State.COMMITTED or bool(backward.arrivals) or self.sees(backward.graph)
        if backward.plan is None or not is_awaited:
            backward.state = State.DISCARDED
            return
        # Other ranks may have failed later, with buckets sent. But views that have not left are still good.
        is_untouched = self.transport.as_views and not backward.arrivals
        if isinstance(error, Exception) and not backward.is_retry and not is_untouched:
            with contextlib.suppress(Exception), torch.no_grad():  # a second failure must not hide the first
                backward.send_rest()
                for bucket in backward.sent if self.transport.as_views else ():
                    bucket.finish_sync(self.transport, ())
        backward.state, backward.graph, self._suspended = State.SUSPENDED, Graph(), backward
        log.debug("backward raised %r. The next one takes its place", error)

    @override
    def close(self) -> None:
        self.layout.clear()
        self._running = self._suspended = None

    def _on_gradient(self, slot: int, _inputs: Any, _outputs: Any) -> None:
        if self._streams:
            self._streams.note(slot)
        backward = self._running
        if backward:
            # In line, as one more call for each parameter shows in a step that is bound by the host.
            backward.arrivals.append(slot)
            if len(backward.arrivals) >= backward.arrivals_awaited:
                backward.send_full_buckets()
        else:
            self.local.add_latest((slot,))

    def _send(self, bucket: Bucket, is_last: bool) -> None:
        if self._streams:
            self._streams.wait()
        self._announce_backward()
        running, before = self._running, self.coordinator.count_collectives()
        if self._parameters_moved and bucket.is_outdated:
            bucket.start_blank(self.transport, is_last)
        else:
            bucket.start_sync(self.transport, is_last)
        if running:
            running.own_collectives += self.coordinator.count_collectives() - before

    def _commit(self, backward: BackwardPass) -> None:
        backward.state = State.COMMITTED
        self._announce_backward(backward.sits_out)
        if backward.plan is None:
            self._planner.vote_on_plan(backward, self._parameters_moved)

    def _announce_backward(self, sits_out: bool = False) -> None:
        if not self._has_begun:
            self._has_begun = True
            self.coordinator.progress.commit_backward(sits_out)

    # Moving or casting a parameter gives it a new accumulator, whose gradients come without our hook.

    def _reach(self, graph: Graph) -> Reach:
        reach = self.index.reach(graph)
        if reach.is_stale:
            self.local.add(self._follow_accumulators(self.index.parameters))
            reach = self.index.reach(graph)
        return reach

    def _follow_accumulators(self, slots: Collection[int]) -> list[int]:
        """Returns those that had changed, and have a gradient."""
        changed = self.index.rehook(slots)
        if changed:
            self._parameters_moved |= self.layout.is_outdated
            if self._streams:
                self._streams.forget_accumulators()
        return self.index.with_gradient(changed)

    def _find_unseen_gradients(self, backward: BackwardPass) -> None:
        if backward.is_as_foreseen:
            unassigned = self.index.parameters.keys() - self.layout.bucket_of.keys() if self._has_unassigned else set()
            if not self.index.with_gradient(unassigned.difference(backward.arrivals)):
                return
        is_stale = False
        if backward.reach is None:
            backward.reach = self.index.reach(backward.graph)
            is_stale = backward.reach.is_stale
        if is_stale or self._planner.may_hide_gradients(backward):
            silent = self.index.with_gradient(self.index.parameters.keys() - backward.arrivals)
            backward.arrivals += self._follow_accumulators(silent)

    @property
    def _has_unassigned(self) -> bool:
        return len(self.layout.bucket_of) < len(self.index.parameters)

    def _may_have_had_collectives(self, backward: BackwardPass) -> bool:
        if self.coordinator.counts_collectives:
            return self.coordinator.count_collectives() != backward.own_collectives
        return bool(backward.reach and backward.reach.functions)

    def _concerns_others(self, backward: BackwardPass) -> bool:
        """For a backward that gave no gradient to a parameter with a slot."""
        if backward.sync_rule is SyncRule.IF_REACHED_OR_PLACEHOLDER and backward.graph.is_placeholder(
            self.index.holds_id
        ):
            backward.sits_out = True
            return True
        return self.admission.is_trained_everywhere(backward.graph, self.coordinator)

    def _end_vote(self, backward: BackwardPass) -> EndVote:
        touched = backward.arrivals + backward.due
        gradients = mask_of(self.index.with_gradient(touched))  # a hook also fires for a gradient that is None
        if self.transport.as_views:
            gradients |= mask_of(touched) & mask_of([slot for bucket in backward.sent for slot in bucket.lent])
        # A parameter that has a bucket stays dense.
        sparse = mask_of(self.index.with_sparse_gradient(members_of(gradients & ~self.layout.assigned)))
        return EndVote(
            dense=gradients & ~sparse,
            sparse=sparse,
            passed_over=self.local.other_than(touched),
            postponed=mask_of(backward.postponed),
            late_buckets=mask_of(backward.late_buckets()),
            gradients=Alike(zlib.crc32(hex(gradients).encode())),
            order=Alike(hash(tuple(backward.arrivals))),
            is_retry=Alike(backward.is_retry),
            step=Alike(hash(self.coordinator.step)),
            epoch_length=Alike(self.coordinator.epoch_length),
            had_collectives=backward.had_collectives,
            has_hook=self.transport.hook is not None,
            parameters_moved=self._parameters_moved,
            parameters_changed=self.admission.has_business(),
            **vars(self.coordinator.bulletin),
        )

    def _fault_in(self, backward: BackwardPass, vote: EndVote) -> Fault | None:
        reached, averaged, original = mask_of(backward.arrivals), vote.dense | vote.sparse, self.admission.original
        if averaged & ~original:
            return Fault.NEW_PARAMETERS
        if not reached:
            return Fault.NO_GRADIENT
        if self._is_static:  # what stock cannot do with it has been noted as evidence
            return None
        if bin(reached).count("1") < len(backward.arrivals) or (backward.has_reentered and self._finds_unused):
            return Fault.REENTRY
        if reached != original and not self._finds_unused:
            return Fault.UNUSED
        if vote.had_collectives and not vote.order.is_unanimous:
            return Fault.ORDER
        if mask_of(backward.due) & ~reached:
            return Fault.LEFT_LOCAL
        if backward.graph.inputs is not None:
            return Fault.UNANNOUNCED
        is_misfit = vote.parameters_moved or backward.is_retry or backward.graph.makes_graph or reached & ~averaged
        return Fault.MISFIT if is_misfit else None

    def _deliver(self, backward: BackwardPass, vote: EndVote) -> EndVote:
        """Returns the vote, with the admitted parameters' gradients added and the dropped ones' taken out."""
        done = self._delivery.first_wave(backward, vote, self.transport)
        if self.transport.as_views and not vote.is_retry.is_unanimous:
            failed = self.coordinator.group_ranks(backward.is_retry)[True]
            raise RuntimeError(
                f"{PREFIX}backward raised on {ranks_in_words(members_of(failed))}. With gradient_as_bucket_view=True "
                "its partial gradients are already mixed into every rank's, so discard them on every rank."
            )
        if vote.parameters_moved:
            self.layout.clear()
        if vote.parameters_changed:
            changes = self.admission.agree(self.coordinator)
            self.layout.evict(members_of(changes.dropped))
            self.local.settle(changes.dropped)
            self.index.ever_averaged &= ~changes.dropped
            done &= ~changes.dropped
            vote = vote.with_changes(changes.dropped, changes.dense, changes.sparse)
        self._delivery.second_wave(backward, vote, done, self.transport)
        return vote
