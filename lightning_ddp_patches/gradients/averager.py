"""Sees to it that each synchronising backward of one DDP wrapper ends with every gradient averaged.

A backward is *overlapped* (the reducer is armed before it, as on stock) or *held* (see `holding.py`). If the reducer
is unfinished afterwards, this rank marks what is missing. Either way its peers see the usual buckets in the usual
order, and need not know.
"""

from __future__ import annotations

import contextlib
import logging
import threading
from collections import Counter
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, Collection, Iterable

import torch

from ..patching.messages import log
from ..ranks.collectives import Ranks
from ..ranks.signatures import Signatures
from ..releases.pytorch import SORTING_MAY_FAIL, STOCK_POSTPONES_LOCAL_GRADIENTS, collectives_issued, is_static
from . import autograd, wrappers
from .autograd import Backward
from .faults import RETRY_REFUSED, Fault, add_note
from .holding import Holding, each_got_one, graph_shows_all
from .hooks import record_arrivals
from .parameters import gradient_versions, requires_grad, sparse_tables
from .reducer import Reducer, stock_prepare_for_backward

if TYPE_CHECKING:
    from .rebuild_buckets import Rebuilder


class Owner:
    """What an averager asks of whoever has installed it, and tells them."""

    follows_forward = False  # the job's thread is the last that has called the wrapper

    def synchronises(self) -> bool:
        """Return True if a backward that starts now, and reaches a parameter, is one that all ranks run."""
        raise NotImplementedError

    def optimizers(self) -> list[Any] | None:
        """Return the job's optimizers, or None if they are not known."""
        return None

    def postpones(self, parameter: torch.Tensor) -> bool:
        """Return True if this parameter's local gradient is to wait for a backward that reaches it."""
        return False

    def names_of(self, parameters: Collection[torch.Tensor]) -> str:
        """Return these parameters' names, for a message."""
        return f"{len(parameters)} parameters"

    def after_empty_backward(self, backward: Backward) -> None:
        """Hear of a backward that has reached no parameter."""

    def after_local_backward(self) -> None: ...

    def before_reduction(self) -> None: ...

    def after_reduction(self) -> None: ...

    def note_fault(self, fault: Fault, parameters: Collection[torch.Tensor] = ()) -> None: ...


class Averager:
    def __init__(
        self, ddp: Any, parameters: list[torch.Tensor], ranks: Ranks, store: Any, owner: Owner, holds_all: bool
    ) -> None:
        """All ranks make one together. `parameters` are those of the wrapper's reducer."""
        self.ddp, self.ranks, self.owner = ddp, ranks, owner
        self.holding, self.signatures = Holding(ranks, holds_all), Signatures(ranks, store)
        self.rebuilder: Rebuilder | None = None
        self.thread = threading.get_ident()  # backwards of other threads are not the job's
        self.reductions = 0  # that have ended
        self.is_in_synchronising_backward = False  # of Lightning's
        self.is_arming_requested = False  # stock would have armed its reducer
        self.may_arm_in_forward = False  # the job has one optimizer, and the reducer that the wrapper was built with
        self.is_in_training_step = False  # an automatic one
        self.has_step_requested_arming = False  # the last such step's `forward` would have armed it
        self.local: set[int] = set()  # ids of parameters that have got a gradient since they were last averaged
        self.stock_finds_unused: bool = ddp.find_unused_parameters
        self.was_static = is_static(ddp)
        self._reaches_reducer = False  # the last backward does, as far as its graph shows
        self._is_averaging = False  # the backward that is running
        self.has_failed = False
        self.reducers: list[Reducer] = []
        self.use([Reducer(ddp, parameters, set(map(id, sparse_tables(ddp.module))))])
        self.cleanup = contextlib.ExitStack()
        self.cleanup.enter_context(wrappers.watching)
        self.cleanup.enter_context(autograd.listening(self._on_backward, self.holding.note_node))

    def use(self, reducers: list[Reducer]) -> None:
        """Make these the wrapper's reducers. It holds the first itself."""
        for reducer in self.reducers:
            del wrappers.averagers[id(reducer.stock)]
        self.reducers = reducers
        self.parameters = [parameter for reducer in reducers for parameter in reducer.parameters]
        self.reducer_of = {key: reducer for reducer in reducers for key in reducer.ids}
        self.local.intersection_update(self.reducer_of)
        self.ddp.reducer, self.ddp.logger = reducers[0].stock, reducers[0].logger
        for reducer in reducers:
            wrappers.averagers[id(reducer.stock)] = self

    def close(self) -> None:
        for reducer in self.reducers:
            del wrappers.averagers[id(reducer.stock)]
        self.cleanup.close()
        self.reducers, self.parameters, self.reducer_of, self.rebuilder = [], [], {}, None

    def on_request_to_arm(self, outputs: list[Any]) -> None:
        """Take the place of the reducer's `prepare_for_backward`. A healthy automatic step is armed here, as on stock.

        The reducer cannot be disarmed, so arming waits for the backward itself if that may have to be held.
        """
        if self.owner.follows_forward:
            if not autograd.is_inside_backward():
                self.thread = threading.get_ident()
            elif not self._is_averaging:  # a checkpoint around the wrapper has hidden its first `forward`
                stock_prepare_for_backward(self.reducers[0].stock, outputs)
                return
        self.is_arming_requested = True
        may_be_held = self.holding.holds_all or self.holding.live_suspects or (self.rebuilder and self.rebuilder.moved)
        if self.may_arm_in_forward and self.is_in_training_step and not may_be_held:
            self._arm(self.reducers[0], outputs)

    def refuse_retry(self) -> None:
        """Raise if an earlier backward has failed in mid-reduction, as torch soon would, but with the remedy."""
        if self.has_failed and not all(reducer.is_finished() for reducer in self.reducers):
            raise RuntimeError(RETRY_REFUSED)
        self.has_failed = False

    def average_now(self, parameters: Iterable[torch.Tensor] = (), has_loss: bool = True) -> bool:
        """Average the gradients as they stand: the local ones, those of `parameters`, and those of the other ranks.

        Return False if no rank had a loss.
        """
        self._begin()
        if not has_loss:
            self.signatures.sign(self.reductions)
        return self._finish(self._vote(parameters), None, [], has_loss)

    def _on_backward(self, backward: Backward) -> Callable[[], Any] | None:
        """Decide whether this backward is empty, local, overlapped or held, and return what to call after it."""
        if backward.thread != self.thread:
            return None
        suspects = self.holding.suspects_in(backward) if self.holding.live_suspects else None
        self._reaches_reducer = backward.reaches(self.reducer_of)
        reaches_parameter = self._reaches_reducer or bool(self.rebuilder and self.rebuilder.reaches_new(backward))
        if not (reaches_parameter or suspects):
            return partial(self.owner.after_empty_backward, backward)
        is_armed = self.reducers[0].is_armed
        if not (is_armed or self.owner.synchronises()):
            return self._note_local_gradients(backward)
        if self.has_failed:
            self.refuse_retry()
        self._is_averaging = True
        backward.cleanups.append(partial(self._note_end, backward))
        if is_armed or not self._must_hold(backward, suspects):
            return self._overlap(backward, is_hidden=bool(suspects))
        return self._hold(backward, suspects or Counter(), reaches_parameter)

    def _must_hold(self, backward: Backward, suspects: Counter[str] | None) -> bool:
        return self.holding.must_hold(backward, suspects) or bool(self.rebuilder and self.rebuilder.moved)

    def _note_local_gradients(self, backward: Backward) -> Callable[[], None]:
        unmarked = [] if len(self.local) == len(self.parameters) else self.parameters
        before = gradient_versions(unmarked)

        def compare() -> None:
            after = gradient_versions(unmarked)
            changed = {id(parameter) for parameter, old, new in zip(unmarked, before, after) if old != new}
            self.local |= changed
            for reducer in self.reducers:
                reducer.used_locally |= changed

        backward.cleanups.append(compare)
        return self.owner.after_local_backward

    def _note_end(self, backward: Backward) -> None:
        self._is_averaging = False
        if backward.error:
            self.has_failed = True
            add_note(backward.error)

    def _overlap(self, backward: Backward, is_hidden: bool) -> Callable[[], Any]:
        self._begin(backward)
        reducers = self.reducers
        if len(reducers) > 1:
            reducers = self._vote(self.parameters if is_hidden else backward.leaves())
        # Only one is armed, since two would mix their buckets. The others are fed afterwards.
        if reducers and not reducers[0].is_armed:
            if is_hidden:
                reducers[0].arm_for_all()
            else:
                self._arm(reducers[0], backward.roots)
        return partial(self._finish_overlapped, reducers, backward, is_hidden)

    def _finish_overlapped(self, reducers: list[Reducer], backward: Backward, is_hidden: bool) -> None:
        if backward.has_reentered and not is_hidden:
            self.holding.learn_from_surprise(backward)
        self._finish(reducers, backward, [])

    def _hold(self, backward: Backward, suspects: Counter[str], reaches_parameter: bool) -> Callable[[], None]:
        arrivals: list[torch.Tensor] = []
        newcomers = self.rebuilder.new_parameters.find() if self.rebuilder else []
        backward.cleanups.append(record_arrivals([*self.parameters, *newcomers], arrivals))
        collectives = [collectives_issued(self.ranks.group)]
        backward.cleanups.append(lambda: collectives.append(collectives_issued(self.ranks.group)))

        def finish() -> None:
            if not (reaches_parameter or arrivals):  # the graph hid none of our parameters after all
                self.owner.after_empty_backward(backward)
                return
            is_safe = each_got_one(self.reducer_of, arrivals)
            is_foreseen = graph_shows_all(backward, arrivals) if self.stock_finds_unused else is_safe
            is_guess_wrong = backward.has_reentered and not is_foreseen
            if is_guess_wrong or backward.creates_graph or (backward.inputs is not None and not is_safe):
                self.owner.note_fault(Fault.HIDDEN)
            self.holding.learn_from_held(backward, suspects, is_safe, collectives[0] != collectives[1])
            self._begin(backward, arrivals)
            self._finish(self._vote(arrivals), backward, arrivals)

        return finish

    def _begin(self, backward: Backward | None = None, arrivals: list[torch.Tensor] | None = None) -> None:
        """Tell the owner that a reduction is due, and sign it if this rank wants new reducers."""
        self.is_arming_requested = False
        self.owner.before_reduction()
        if self.rebuilder and self.rebuilder.wants_to_rebuild(backward, arrivals):
            self.signatures.sign(self.reductions)

    def _vote(self, reached: Iterable[torch.Tensor]) -> list[Reducer]:
        """Return the reducers for which some rank has gradients. With one reducer there is nothing to ask."""
        if len(self.reducers) == 1:
            return self.reducers
        keys = {*map(id, filter(requires_grad, reached)), *map(id, self._local_parameters())}
        votes = self.ranks.highest([not keys.isdisjoint(reducer.ids) for reducer in self.reducers])
        return [reducer for reducer, is_wanted in zip(self.reducers, votes) if is_wanted]

    def _local_parameters(self) -> list[torch.Tensor]:
        local = [parameter for parameter in self.parameters if id(parameter) in self.local] if self.local else []
        return [parameter for parameter in local if parameter.requires_grad or not self.owner.postpones(parameter)]

    def _arm(self, reducer: Reducer, roots: list[Any]) -> None:
        """Arm it so that its search passes over no parameter that it would then get wrong."""
        awaited = reducer.sparse
        if reducer.finds_unused and (self.local or reducer.used_locally):
            at_risk = reducer.discarded()
            if STOCK_POSTPONES_LOCAL_GRADIENTS:
                local = (parameter for parameter in self._local_parameters() if id(parameter) in reducer.ids)
                at_risk = [parameter for parameter in local if parameter.grad is not None]
            awaited = list({id(parameter): parameter for parameter in (*reducer.sparse, *at_risk)}.values())
        reducer.arm(roots, awaited if reducer.finds_unused else ())

    def _finish(
        self, reducers: list[Reducer], backward: Backward | None, arrivals: list[torch.Tensor], has_loss: bool = True
    ) -> bool:
        """End each reducer's reduction, and return False if no rank had a loss."""
        lacking: list[torch.Tensor] = []
        for reducer in reducers:
            is_idle = reducer.is_finished()  # as it also is if no gradient has reached it
            has_reduced = is_idle and reducer.is_armed and backward and self._has_begun(reducer, backward)
            if not has_reduced:
                with torch.autograd.profiler.record_function("lightning_ddp_patches::finish_reduction"):
                    lacking += self._complete(reducer, is_idle, backward, arrivals)
            reducer.end_reduction()
            if self.local:
                postponed = self.local.difference(map(id, self._local_parameters()))
                self.local -= reducer.ids - postponed
        reduction, self.reductions = self.reductions, self.reductions + 1
        if 0 < log.level <= logging.DEBUG:  # on our own logger, since many scripts set the root's to that
            log.debug("reduction %d has ended. This rank lacked %d gradients", self.reductions, len(lacking))
        if reduction == 0:
            self._after_first_reduction()
        if self.signatures.signed == reduction:
            have_all_signed = self.signatures.have_all_signed(reduction)
            has_loss = self._drop_gradients_no_rank_had(lacking, has_loss) if have_all_signed else True
            if self.rebuilder:
                self.rebuilder.after_signing(have_all_signed)
        self.owner.after_reduction()
        return has_loss

    def _after_first_reduction(self) -> None:
        self.holding.end_first_backward()
        reducer = self.reducers[0]
        self.ddp._has_rebuilt_buckets = reducer.has_sorted_buckets  # as `forward` would have noted
        if SORTING_MAY_FAIL and not reducer.finds_unused and self.ranks.highest([reducer.has_lost_buckets])[0]:
            if not self.rebuilder:
                raise RuntimeError("torch could not sort its buckets, since the ranks' gradients came in other orders.")
            self.rebuilder.rebuild(self.parameters)

    def _has_begun(self, reducer: Reducer, backward: Backward) -> bool:
        """Return True if the backward has given the reducer a gradient."""
        if backward.has_reentered:
            return True
        return self._reaches_reducer if len(self.reducers) == 1 else backward.reaches(reducer.ids)

    def _complete(
        self, reducer: Reducer, is_idle: bool, backward: Backward | None, arrivals: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        """Hand the reducer what it still waits for, and return the parameters that had no gradient on this rank."""
        reached = {*map(id, arrivals), *map(id, backward.leaves())} if backward else set()
        if is_idle:
            marked = reducer.to_feed(arrivals)
        else:
            marked = [parameter for parameter in reducer.awaited() if id(parameter) not in reached]
        # As on stock, a None that a `Function` returns for a parameter is a zero.
        unreached = [parameter for parameter in marked if id(parameter) not in reached]
        lacking = [parameter for parameter in unreached if parameter.grad is None and id(parameter) in reducer.ids]
        if backward and unreached and not reducer.finds_unused:
            if not self.rebuilder:  # so the reducer stays unfinished, and torch raises as on stock
                if is_idle:
                    reducer.feed([parameter for parameter in marked if id(parameter) in reached])
                return []
            self.rebuilder.note_unused(unreached)
            self.signatures.sign(self.reductions)
        elif unreached and not is_idle:
            self.owner.note_fault(Fault.LOCAL if self.local else Fault.UNUSED, unreached)
            if not self.local:  # what `forward` returns is no guide to this job's backwards
                self.may_arm_in_forward = False
        if lacking:
            self.signatures.sign(self.reductions)

        if is_idle:
            reducer.feed(marked)
        elif backward and backward.has_reentered:
            self.holding.learn_from_surprise(backward)
            reducer.mark_until_finished()
        elif marked:
            reducer.mark(marked)
        if not reducer.is_finished():
            raise RuntimeError("torch's reducer is unfinished although every parameter has been marked.")
        return lacking

    def _drop_gradients_no_rank_had(self, lacking: list[torch.Tensor], has_loss: bool) -> bool:
        """Leave None each gradient that no rank had, and return whether any rank had a loss. All ranks are here."""
        lacked = set(map(id, lacking))
        votes = self.ranks.highest([has_loss, *(id(parameter) not in lacked for parameter in self.parameters)])
        for parameter, some_rank_had_it in zip(self.parameters, votes[1:]):
            if not some_rank_had_it:
                parameter.grad = None
        return bool(votes[0])
