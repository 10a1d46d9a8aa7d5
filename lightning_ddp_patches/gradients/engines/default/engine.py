"""The default engine. torch's reducer averages, and we step in only on a rank whose backward surprises it.

Whatever happens on one rank, its peers see the usual buckets in the usual order, and then its notice.
"""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, Collection, NamedTuple

from ....patching.messages import log
from ....patching.overriding import override
from ....ranks.collectives import Alike
from ....ranks.masks import mask_of
from ....ranks.traffic import collectives_started
from ....releases.pytorch import has_trained_statically, is_capturing_cuda_graph, is_static
from ..engine import CANNOT_CAPTURE, Averaged, Engine, Evidence, Fault, NeedsFullEngine, Parts, State, SyncRule
from ..graph import Graph
from ..tracing import phase
from ..tripwires import FunctionWatch
from .completion import Completion
from .conferring import confer, holdings_of
from .notices import Notices
from .outlook import Outlook
from .torch_pass import TorchPass
from .torch_reducer import TorchReducer

_EVIDENCE = list(Evidence)


class _StartVote(NamedTuple):
    evidence: int  # a mask of places in `Evidence`
    graph: Alike
    wants_to_hold: int


class TorchEngine(Engine):
    def __init__(self, ddp: Any, parts: Parts, is_heard: bool) -> None:
        """`is_heard` if the wrapper's reducer has its hooks on the parameters of `parts`."""
        super().__init__(parts)
        self._parts, self._is_running = parts, False
        self._wrapper = weakref.ref(ddp)
        self._slots = list(self.index.parameters)
        self._mask_of_healthy = mask_of(self._slots)
        self._reducer = TorchReducer(ddp, list(self.index.parameters.values()) if is_heard else [])
        notices = Notices(ddp.process_group, ddp.device, len(self._slots))
        self._outlook = Outlook(self.coordinator, notices, on_cpu=ddp.device.type == "cpu")
        self._completion = Completion(self._reducer, self.index, self._outlook, self.coordinator)
        self._functions = FunctionWatch()
        self._forwards = 0  # that would have armed the reducer, since the last synchronising backward
        self._is_first = True
        self._had_trained_statically = has_trained_statically(ddp)
        # After a backward that raised.
        self._has_committed = self._is_left_armed = self._buckets_have_left = False
        if not is_heard or not self._reducer.has_room_for_all():
            self._outlook.note(Evidence.MISFIT)
        if getattr(ddp, "skip_all_reduce_unused_params", False):
            self._outlook.note(Evidence.SKIPS_BUCKETS)

    @property
    @override
    def is_running(self) -> bool:
        return self._is_running

    @property
    @override
    def is_suspended(self) -> bool:
        return self._has_committed and not self._is_running

    @property
    @override
    def has_collectives(self) -> bool:
        return self._outlook.has_collectives

    def rebuild_for_forward(self) -> bool:
        """Returns whether the buckets are new since the last `forward`."""
        if self._is_left_armed or self._outlook.agreed_evidence:
            return False
        if self._is_first:  # later ones have done so themselves
            self._reducer.rebuild_buckets()
        has_rebuilt, self._reducer.has_rebuilt = self._reducer.has_rebuilt, False
        return has_rebuilt

    def note_forward(self) -> None:
        self._forwards += 1

    @override
    def sees(self, graph: Graph) -> bool:
        return self.index.is_reached_by(graph)

    @override
    def before_local_backward(self, graph: Graph) -> None:
        super().before_local_backward(graph)
        if self.index.may_be_reached_by(graph):
            if self._is_left_armed:
                self._abandon_failed_backward()
            if self._is_static:
                self._outlook.note(Evidence.NOT_STATIC)
            self.local.add_latest(self._slots)

    @override
    def flush(self, only: Collection[int] | None = None) -> Averaged:
        backward = self.begin(Graph(), SyncRule.ALWAYS)
        self.send_rest(backward)
        return self.finish(backward)

    def begin_routine(self, graph: Graph, sync_rule: SyncRule) -> TorchPass | None:
        """Arm the reducer at once, if nothing suggests that this backward differs from a healthy one."""
        is_unusual = self._is_first or self._has_committed or not self._forwards or self._functions.unknown_nodes
        if is_unusual or graph.inputs is not None or graph.makes_graph or not self.index.is_reached_by(graph):
            return None
        backward = self._new_pass(graph, sync_rule, has_company=False)
        if not is_capturing_cuda_graph():
            self._outlook.catch_up()
        # The reducer would pass over what a local backward has given to a parameter that this one leaves out.
        if not self._outlook.is_calm(backward) or self._completion.seldom_used.reached:
            return None
        self.coordinator.progress.prepare_for_backward()
        self._announce_backward()
        backward.collectives_before = self.coordinator.count_collectives()
        backward.state, self._is_running = State.COMMITTED, True
        self._completion.arm_routinely(backward)
        return backward

    @override
    def begin(self, graph: Graph, sync_rule: SyncRule, has_company: bool = False) -> TorchPass:
        if not is_capturing_cuda_graph():
            self._outlook.catch_up()
        if self._outlook.agreed_evidence:
            raise NeedsFullEngine(self._outlook.agreed_evidence)
        backward = self._new_pass(graph, sync_rule, has_company)
        if self._is_left_armed:
            self._begin_again(backward)
        else:
            self._examine(backward)
        backward.collectives_before = self.coordinator.count_collectives()
        self._is_running = True
        return backward

    @override
    def send_rest(self, backward: TorchPass) -> None:
        self._is_running = False
        used_after_all = self._completion.seldom_used.reached
        if used_after_all and not backward.is_walked:
            backward.unreached -= used_after_all
            backward.absent -= used_after_all
        if backward.unreached and not backward.is_walked:
            self._completion.rescue_unheard(backward)
        # A healthy backward ends here, since torch has finished by itself.
        if not (backward.is_walked or backward.has_reentered) and backward.is_armed and self._reducer.is_finished():
            self._outlook.note_armed_backward(self.coordinator.count_collectives() - backward.collectives_before)
            return
        self._stop_watching(backward)
        if backward.state is State.TENTATIVE:
            concerns_others = backward.reached or self._is_sure_to_synchronise(backward)
            if not concerns_others and not self.admission.is_trained_everywhere(backward.graph, self.coordinator):
                backward.state = State.DISCARDED
                log.debug("a backward reached no parameter, and stays local")
                return
            self._commit(backward, wants_to_hold=True)
        if backward.evidence:
            return
        if self._awaits_first_static_backward:
            self._completion.end_first_static_backward(backward, self._wrapper())
            self._mask_of_healthy &= ~mask_of(self._completion.statically_unused)
        elif backward.is_armed:
            self._completion.complete(backward)
        else:
            self._completion.feed(backward)
        if backward.has_reentered and not self._is_static:
            self._outlook.note(Evidence.REENTRY)
        elif backward.is_walked:
            self._functions.trust(backward.reach.functions)
            self._outlook.has_functions |= bool(backward.reach.functions)

    @override
    def finish(self, backward: TorchPass) -> Averaged:
        backward.state = State.FINISHED
        if backward.evidence:
            self.local.add(self._slots)
            raise NeedsFullEngine(backward.evidence)
        self._is_first = self._has_committed = self._is_left_armed = self.coordinator.progress.owes_buckets = False
        self._forwards = 0
        fault = self._fault_in(backward)
        holdings = holdings_of(backward, self._parts)
        self.local.clear()
        self._completion.seldom_used.reached.clear()
        # An unreached parameter with a gradient may hold a real mean, or only zeros. The notices tell which.
        is_in_doubt = bool(holdings and self.index.with_gradient(backward.unreached))
        is_surprised = self.admission.is_stirring() or backward.is_first or is_in_doubt or bool(backward.late)
        unreached = mask_of(backward.unreached)
        if is_capturing_cuda_graph():
            if is_surprised:
                raise RuntimeError(CANNOT_CAPTURE)
        elif is_surprised or self._outlook.should_listen(self.admission.has_dormant):
            unreached = confer(backward, holdings, self._outlook, self._parts)
        else:
            self._outlook.post(is_deaf=True, holdings=holdings)
        if backward.is_first and not self._outlook.agreed_evidence:
            self._reducer.rebuild_buckets()  # here, because the next backward may follow no `forward` on some rank
        mask = self._mask_of_healthy & ~unreached
        self.index.ever_averaged |= mask
        return self._outlook.averaged(mask, fault)

    @override
    def abort(self, backward: TorchPass, error: BaseException) -> None:
        """Most exceptions end the job, so nothing is sent until this rank tries again."""
        self._is_running = False
        self._stop_watching(backward)
        self.local.add(self._slots)
        if backward.state is not State.COMMITTED:
            backward.state = State.DISCARDED
            return
        backward.state = State.SUSPENDED
        self._outlook.note(Evidence.EXCEPTION)
        if not backward.is_armed:
            return
        self._is_left_armed = True
        has_counted = self.coordinator.count_collectives() != backward.collectives_before
        if has_counted or backward.is_first or not self._reducer.is_finished():
            cannot_tell = backward.is_static or bool(backward.marked) or not self.coordinator.counts_collectives
            self._buckets_have_left |= has_counted or cannot_tell
            if self._wrapper().gradient_as_bucket_view:  # type: ignore[union-attr]
                for parameter in self.index.parameters.values():
                    parameter.grad = None  # its memory is half averaged, and may still be written to

    @override
    def check(self) -> None:
        if not is_capturing_cuda_graph():
            self._outlook.read()

    def wait_for_notice(self) -> None:
        """So that a process does not end while a surprised peer waits for its part of the last notice."""
        with contextlib.suppress(RuntimeError):
            self._outlook.notices.read()

    @override
    def close(self) -> None:
        self.coordinator.progress.owes_buckets = False
        self._functions.close()
        self._completion.seldom_used.close()
        self._reducer.close()

    @property
    def _is_static(self) -> bool:
        return is_static(self._wrapper())

    @property
    def _awaits_first_static_backward(self) -> bool:
        return self._is_first and self._is_static and not self._had_trained_statically

    # Before backward runs.

    def _new_pass(self, graph: Graph, sync_rule: SyncRule, has_company: bool) -> TorchPass:
        backward = TorchPass(graph, sync_rule, has_company, self.index)
        backward.is_static, backward.is_first = is_static(self._wrapper()), self._is_first
        backward.forwards, backward.follows_local = self._forwards, bool(self.local)
        return backward

    def _examine(self, backward: TorchPass) -> None:
        reach, outlook = backward.reach, self._outlook
        backward.is_walked = True
        if reach.is_stale:
            outlook.note(Evidence.MISFIT)
        if self._awaits_first_static_backward and (self._forwards != 1 or not reach.visible):
            outlook.note(Evidence.NOT_STATIC)
        holds = self._wants_to_hold(backward)
        # Nobody knows yet whether a first backward has collectives, so all ranks vote after that one.
        votes_later = self._is_first and not self._awaits_first_static_backward
        if self._is_sure_to_synchronise(backward) and not votes_later:
            holds = self._commit(backward, holds)
            if backward.evidence:
                raise NeedsFullEngine(backward.evidence)
        if not holds:
            self._completion.arm_and_mark_unused(backward)
            return
        if backward.state is State.COMMITTED and self._awaits_first_static_backward:
            self._completion.arm(backward)
            backward.ends_in_callback = True  # torch holds this one itself
        if reach.visible or reach.functions or reach.is_stale:
            backward.listen_for_gradients()
        backward.started_before = collectives_started()

    def _is_sure_to_synchronise(self, backward: TorchPass) -> bool:
        reach = backward.reach
        return bool(reach.visible) or reach.is_stale or backward.is_awaited(bool(reach.functions), self.has_collectives)

    def _wants_to_hold(self, backward: TorchPass) -> bool:
        reach, graph = backward.reach, backward.graph
        if self._is_first or not reach.visible or reach.is_stale or graph.makes_graph:
            return True
        if self._outlook.keeps_order(backward) and not self.has_collectives:  # no vote compares the graphs yet
            return True
        return not self._functions.harmless.issuperset(reach.functions)

    def _commit(self, backward: TorchPass, wants_to_hold: bool = False) -> bool:
        """From here on the other ranks count on this one. Returns whether to hold."""
        backward.state = State.COMMITTED
        if self._has_committed:  # this is another try
            return wants_to_hold or self._outlook.keeps_order(backward)
        self._announce_backward()
        is_among_collectives = self._outlook.has_collectives and not backward.is_static
        holds = self._vote(backward, wants_to_hold) if self._is_first or is_among_collectives else wants_to_hold
        if self._is_first and not backward.evidence:
            self._reducer.rebuild_buckets()  # in case stock has just had its first backward
        return holds

    def _announce_backward(self) -> None:
        self._has_committed = self.coordinator.progress.owes_buckets = True
        self.coordinator.progress.commit_backward()

    def _vote(self, backward: TorchPass, wants_to_hold: bool) -> bool:
        evidence = self._outlook.evidence if self._is_first else None
        mine = _StartVote(
            1 << _EVIDENCE.index(evidence) if evidence else 0, Alike(backward.reach.signature), wants_to_hold
        )
        with phase("start_vote"):
            vote = self.coordinator.vote(mine)
        if vote.evidence:
            backward.evidence = _EVIDENCE[vote.evidence.bit_length() - 1]
        elif self._awaits_first_static_backward and not vote.graph.is_unanimous:
            backward.evidence = Evidence.NOT_STATIC
        backward.is_reordered = self._outlook.keeps_order(backward) and not vote.graph.is_unanimous
        # Among other collectives, buckets keep one order only if the ranks run the same graph in the same way.
        return bool(vote.wants_to_hold) or not vote.graph.is_unanimous

    # After it has run.

    def _fault_in(self, backward: TorchPass) -> Fault | None:
        if len(backward.unreached) == len(self._slots):
            return Fault.NO_GRADIENT
        if backward.is_reordered:
            return Fault.ORDER
        if not backward.is_static and (backward.unreached or backward.has_reentered):
            is_repeated = len(set(backward.reached)) < len(backward.reached) or bool(backward.late)
            if backward.has_reentered and (self._reducer.finds_unused or is_repeated):
                return Fault.REENTRY
            if backward.unreached and not self._reducer.finds_unused:
                return Fault.UNUSED
            if backward.follows_local and backward.unreached - backward.absent:
                return Fault.LEFT_LOCAL
        return Fault.UNANNOUNCED if not backward.forwards or backward.graph.inputs is not None else None

    def _stop_watching(self, backward: TorchPass) -> None:
        backward.remove_hooks()
        started_before, backward.started_before = backward.started_before, None
        if started_before is not None:
            has_counted = self.coordinator.count_collectives() != backward.collectives_before
            has_others = has_counted or collectives_started() != started_before or backward.has_company
            if has_others and (backward.reach.visible or backward.reached):
                self._outlook.note_collectives()

    # After it has raised.

    def _begin_again(self, backward: TorchPass) -> None:
        """The reducer cannot be disarmed, but it can start over if no bucket has left."""
        if backward.sync_rule is not SyncRule.ALWAYS and not self.index.may_be_reached_by(backward.graph):
            return
        if self._buckets_have_left:
            self._abandon_failed_backward()
        backward.state, backward.is_walked = State.COMMITTED, True
        self._completion.arm(backward)

    def _abandon_failed_backward(self) -> None:
        """Send the buckets that are left, to learn whether all ranks have failed. Raises either way."""
        with self._reducer.gradients_set_aside(self._slots) as gradients:
            self._reducer.mark_until_finished()
        for slot, parameter in self.index.parameters.items():
            parameter.grad = gradients.get(slot)
        self._outlook.post(has_failed=True)
        self._outlook.read()
        raise NeedsFullEngine(Evidence.EXCEPTION)
