"""Turns a backward into a synchronising one, for each wrapper whose driver claims it."""

from __future__ import annotations

import threading
from typing import Any, Callable, Collection, TypeVar

from ...patching.wrapping import SharedWraps
from ...ranks.progress import Progress
from .autograd_engine import BackwardCall, watch_backwards, when_backward_ends
from .default.engine import TorchEngine
from .default.torch_pass import TorchPass
from .driven_wrapper import DrivenWrapper
from .engine import Averaged, Engine, Evidence, Fault, NeedsFullEngine, Pass, State, SyncRule
from .graph import Graph
from .signals import SignalsDeferred

_Result = TypeVar("_Result")


class Driver:
    """Decides which backwards synchronise one wrapper."""

    def __init__(self, driven: DrivenWrapper) -> None:
        self.driven = driven

    @property
    def engine(self) -> Engine:
        assert self.driven.engine, "a driver stops when its wrapper is let go"
        return self.driven.engine

    def start(self) -> None:
        _drivers.append(self)
        _wrap.hold()

    def stop(self) -> None:
        _drivers.remove(self)
        _wrap.release()

    def sync_rule(self) -> SyncRule:
        """What to do with a backward that starts now, on this thread."""
        raise NotImplementedError

    def after_synchronising(self, averaged: Averaged) -> None:
        """A backward or a flush has averaged the gradients."""

    def after_local_backward(self, slots: list[int]) -> None:
        """A backward has ended that left these gradients local. It may have reached none."""

    def flush(self, only: Collection[int] | None = None) -> None:
        progress = self.engine.coordinator.progress
        with SignalsDeferred():
            progress.prepare_for_backward()
            try:
                averaged = self.on_either_engine(lambda engine: engine.flush(only))
            finally:
                progress.is_in_backward = False
            self.after_synchronising(averaged)

    def finish(self, backward: Pass) -> Averaged:
        try:
            return self.engine.finish(backward)
        except NeedsFullEngine as need:
            self.driven.use_full_engine(need.evidence)
            fault = Fault.NEW_PARAMETERS if need.evidence is Evidence.NEW_PARAMETERS else Fault.MISFIT
        return self.engine.flush()._replace(fault=fault)

    def on_either_engine(self, action: Callable[[Engine], _Result]) -> _Result:
        """If it turns out to need the full engine, change to that, and do the same there."""
        try:
            return action(self.engine)
        except NeedsFullEngine as need:
            self.driven.use_full_engine(need.evidence)
        return action(self.engine)


class _Call:
    """One outermost backward, with a pass for each wrapper that claims it."""

    def __init__(self, graph: Graph) -> None:
        self.passes: dict[Driver, Pass] = {}
        self.averaged: dict[Driver, Averaged] = {}
        self._graph = graph
        self._unconcluded: list[Driver] = []
        self._entered: list[Progress] = []
        self._is_ending = False
        self._turns = 0  # conclusions queued, of which only the latest counts
        self._failure: BaseException | None = None

    def run(self, rules: dict[Driver, SyncRule], backward: Callable[[], Any]) -> Any:
        handle = None
        try:
            self._begin(rules)
            if self._graph.root_nodes and any(each.ends_in_callback for each in self.passes.values()):
                handle = self._graph.root_nodes[0].register_hook(self._on_root)
            result = backward()
            self._conclude()
            return result
        except BaseException as error:
            for driver in self._unconcluded:
                driver.engine.abort(self.passes[driver], error)
            if self._failure:  # old engines lose an exception that a callback raises
                raise self._failure from None
            raise
        finally:
            for progress in self._entered:
                progress.is_in_backward = False
            if handle:
                handle.remove()
            for each in self.passes.values():
                del each.on_last_gradient  # a cycle would keep the graph alive

    def _begin(self, rules: dict[Driver, SyncRule]) -> None:
        graph, here = self._graph, threading.get_ident()
        drivers = [each for each in rules if not each.engine.is_running]
        for driver in drivers:
            if rules[driver] is SyncRule.NEVER:
                driver.on_either_engine(lambda engine: engine.before_local_backward(graph))
        drivers = [each for each in drivers if rules[each] is not SyncRule.NEVER]
        drivers = [each for each in drivers if each.driven.thread == here or each.engine.sees(graph)]
        has_company = len(drivers) > 1 and sum(each.engine.sees(graph) for each in drivers) > 1
        for driver in drivers:
            self._begin_pass(driver, rules[driver], has_company)

    def _begin_pass(self, driver: Driver, sync_rule: SyncRule, has_company: bool) -> None:
        self._entered.append(driver.engine.coordinator.progress)
        self._entered[-1].prepare_for_backward()
        self.passes[driver] = driver.on_either_engine(lambda engine: engine.begin(self._graph, sync_rule, has_company))
        self.passes[driver].on_last_gradient = self._queue_conclusion
        self._unconcluded.append(driver)

    # Stock concludes in a callback that it queues at the last gradient, and other callbacks count on that place.
    # A nested backward has callbacks of its own, so the root tells when those of the outermost have begun.

    def _on_root(self, *_: Any) -> None:
        when_backward_ends(self._on_engine_ending)

    def _on_engine_ending(self) -> None:
        self._is_ending = True
        when_backward_ends(self._conclude)  # in case the last gradient was nested, or came sooner than expected

    def _queue_conclusion(self) -> None:
        if all(each.ends_in_callback for each in self.passes.values()):  # or torch's own may be queued after ours
            turn = self._turns = self._turns + 1
            when_backward_ends(lambda: self._conclude() if self._is_ending and turn == self._turns else None)

    def _conclude(self) -> None:
        try:
            # All buckets first, as on a rank where backward raised.
            for driver in self._unconcluded:
                driver.engine.send_rest(self.passes[driver])
            drivers, self._unconcluded = self._unconcluded, []
            for driver in drivers:
                if self.passes[driver].state is State.COMMITTED:
                    self.averaged[driver] = driver.finish(self.passes[driver])
        except BaseException as error:
            self._failure = error
            raise


_drivers: list[Driver] = []  # oldest first, which is the same order on every rank
_running: dict[int, Collection[Pass]] = {}  # the passes of each thread's outermost backward


def _on_backward(backward: BackwardCall) -> Any:
    thread = threading.get_ident()
    if thread in _running:
        return _run_nested(backward, list(_running[thread]))
    # On CUDA, and deep down on the CPU, a nested backward runs on one of the engine's own threads.
    if _running and isinstance(threading.current_thread(), threading._DummyThread):
        return _run_nested(backward, [each for passes in list(_running.values()) for each in passes])
    rules = {driver: driver.sync_rule() for driver in list(_drivers)}
    if list(rules.values()).count(SyncRule.NEVER) == len(rules):
        return _run_outermost(backward, rules)
    with SignalsDeferred():
        if len(rules) == 1:
            ((driver, sync_rule),) = rules.items()
            engine = driver.driven.engine
            routine = engine.begin_routine(backward.graph, sync_rule) if isinstance(engine, TorchEngine) else None
            if routine:
                return _run_routine(backward, driver, routine)
        return _run_outermost(backward, rules)


def _run_routine(backward: BackwardCall, driver: Driver, routine: TorchPass) -> Any:
    """A healthy step: torch's own backward and reduction, with nothing of ours inside."""
    engine, thread = driver.engine, threading.get_ident()
    _running[thread] = (routine,)
    try:
        try:
            result = backward.run()
        except BaseException as error:
            engine.abort(routine, error)
            raise
        finally:
            del _running[thread]
        engine.send_rest(routine)
        averaged = driver.finish(routine)
    finally:
        engine.coordinator.progress.is_in_backward = False
    driver.after_synchronising(averaged)
    return result


def _run_nested(backward: BackwardCall, passes: list[Pass]) -> Any:
    takers = [each for each in passes if each.note_reentry(backward.graph)]
    if not takers:
        return backward.run()
    backward.run_diverted(lambda leaf, gradient: any(each.take(leaf, gradient) for each in takers))
    return None


def _run_outermost(backward: BackwardCall, rules: dict[Driver, SyncRule]) -> Any:
    call = _Call(backward.graph)
    _running[threading.get_ident()] = call.passes.values()
    try:
        result = call.run(rules, backward.run)
    finally:
        del _running[threading.get_ident()]
    for driver, sync_rule in rules.items():
        if driver in call.averaged:
            driver.driven.thread = threading.get_ident()
            driver.after_synchronising(call.averaged[driver])
        elif driver in _drivers:
            slots = driver.engine.local.take_latest()
            if slots and sync_rule is not SyncRule.NEVER:  # they were hidden, in a backward on another thread
                driver.flush()
            else:
                driver.after_local_backward(slots)
    return result


_wrap = SharedWraps(lambda wraps: watch_backwards(wraps, _on_backward))
