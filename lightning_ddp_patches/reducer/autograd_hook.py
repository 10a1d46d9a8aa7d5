"""Turns a backward into a synchronising one, for each wrapper whose driver claims it."""

from __future__ import annotations

import threading
from typing import Any, Callable, Collection, TypeVar

from ..patching.wrapping import SharedWraps
from .autograd_engine import BackwardCall, watch_backwards, when_backward_ends
from .driven_wrapper import DrivenWrapper
from .engine import Averaged, Claim, Engine, NeedsFullEngine, Pass, State
from .graph import Graph
from .signals import SignalsDeferred
from .torch_engine import TorchEngine
from .torch_pass import TorchPass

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

    def claim(self) -> Claim:
        """What to do with a backward that starts now, on this thread."""
        raise NotImplementedError

    def after_synchronising(self, averaged: Averaged) -> None:
        """A backward or a flush has averaged the gradients."""

    def after_local_backward(self, slots: list[int]) -> None:
        """A backward has ended that left these gradients local. It may have reached none."""

    def flush(self, only: Collection[int] | None = None) -> None:
        with SignalsDeferred():
            self.after_synchronising(self.on_either_engine(lambda engine: engine.flush(only)))

    def finish(self, backward: Pass) -> Averaged:
        try:
            return self.engine.finish(backward)
        except NeedsFullEngine as need:
            self.driven.use_full_engine(need.evidence)
        return self.engine.flush()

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
        self._is_ending = False
        self._turns = 0  # conclusions queued, of which only the latest counts
        self._failure: BaseException | None = None

    def run(self, claims: dict[Driver, Claim], backward: Callable[[], Any]) -> Any:
        handle = None
        try:
            self._begin(claims)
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
            if handle:
                handle.remove()
            for each in self.passes.values():
                del each.on_last_gradient  # a cycle would keep the graph alive

    def _begin(self, claims: dict[Driver, Claim]) -> None:
        graph, here = self._graph, threading.get_ident()
        drivers = [each for each in claims if not each.engine.is_running]
        for driver in drivers:
            if claims[driver] is Claim.NEVER:
                driver.on_either_engine(lambda engine: engine.before_local_backward(graph))
        drivers = [each for each in drivers if claims[each] is not Claim.NEVER]
        drivers = [each for each in drivers if each.driven.thread == here or each.engine.sees(graph)]
        has_company = len(drivers) > 1 and sum(each.engine.sees(graph) for each in drivers) > 1
        for driver in drivers:
            self._begin_pass(driver, claims[driver], has_company)

    def _begin_pass(self, driver: Driver, claim: Claim, has_company: bool) -> None:
        self.passes[driver] = driver.on_either_engine(lambda engine: engine.begin(self._graph, claim, has_company))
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
    claims = {driver: driver.claim() for driver in list(_drivers)}
    if list(claims.values()).count(Claim.NEVER) == len(claims):
        return _run_outermost(backward, claims)
    with SignalsDeferred():
        if len(claims) == 1:
            ((driver, claim),) = claims.items()
            engine = driver.driven.engine
            routine = engine.begin_routine(backward.graph, claim) if isinstance(engine, TorchEngine) else None
            if routine:
                return _run_routine(backward, driver, routine)
        return _run_outermost(backward, claims)


def _run_routine(backward: BackwardCall, driver: Driver, routine: TorchPass) -> Any:
    """A healthy step: torch's own backward and reduction, with nothing of ours inside."""
    engine, thread = driver.engine, threading.get_ident()
    _running[thread] = (routine,)
    try:
        result = backward.run()
    except BaseException as error:
        engine.abort(routine, error)
        raise
    finally:
        del _running[thread]
    engine.send_rest(routine)
    driver.after_synchronising(driver.finish(routine))
    return result


def _run_nested(backward: BackwardCall, passes: list[Pass]) -> Any:
    takers = [each for each in passes if each.note_reentry(backward.graph)]
    if not takers:
        return backward.run()
    backward.run_diverted(lambda leaf, gradient: any(each.take(leaf, gradient) for each in takers))
    return None


def _run_outermost(backward: BackwardCall, claims: dict[Driver, Claim]) -> Any:
    call = _Call(backward.graph)
    _running[threading.get_ident()] = call.passes.values()
    try:
        result = call.run(claims, backward.run)
    finally:
        del _running[threading.get_ident()]
    for driver, claim in claims.items():
        if driver in call.averaged:
            driver.driven.thread = threading.get_ident()
            driver.after_synchronising(call.averaged[driver])
        elif driver in _drivers:
            slots = driver.engine.local.take_latest()
            if slots and claim is not Claim.NEVER:  # they were hidden, in a backward on another thread
                driver.flush()
            else:
                driver.after_local_backward(slots)
    return result


_wrap = SharedWraps(lambda wraps: watch_backwards(wraps, _on_backward))
