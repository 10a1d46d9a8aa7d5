"""The wrap around `torch.autograd.backward`, which turns a backward into a synchronising one."""

from __future__ import annotations

import threading
from typing import Any, Callable, Iterator

import torch

from ..patching.wrapping import SharedWraps, Wraps
from ..torch_versions import never_compiled
from .backward_pass import BackwardPass, Claim, State
from .dynamic_reducer import Averaged, DynamicReducer
from .graph import Graph


class Driver:
    """Decides which backwards synchronise one wrapper."""

    def __init__(self, reducer: DynamicReducer) -> None:
        self.reducer = reducer
        self.thread = threading.get_ident()  # the one that trains this wrapper
        self._local_slots: list[int] = []

    def start(self) -> None:
        self.reducer.on_local_gradient = self._on_local_gradient
        _drivers.append(self)
        _wrap.hold()

    def stop(self) -> None:
        self.reducer.on_local_gradient = lambda slot: None
        _drivers.remove(self)
        _wrap.release()

    def claim(self) -> Claim:
        """What to do with a backward that starts now, on this thread."""
        raise NotImplementedError

    def after_synchronising(self, averaged: Averaged) -> None:
        """A backward or a flush has averaged the gradients."""

    def after_local_backward(self, slots: list[int]) -> None:
        """A backward has ended that left these gradients local. It may have reached none."""

    def flush(self, only: set[int] | None = None) -> None:
        self.after_synchronising(self.reducer.flush(only))

    def catch_up(self, claim: Claim) -> None:
        """After a backward in which the reducer took no part."""
        slots, self._local_slots = self._local_slots, []
        if slots and claim is not Claim.NEVER:
            self.flush()
        else:
            self.after_local_backward(slots)

    def _on_local_gradient(self, slot: int) -> None:
        self._local_slots.append(slot)
        if not _calls:  # this backward was started through an alias that we could not wrap
            claim = self.claim()
            _when_engine_ends(lambda: self.catch_up(claim) if self._local_slots else None)


class _Call:
    """One outermost backward, with a pass for each wrapper that claims it."""

    def __init__(self) -> None:
        self.passes: dict[Driver, BackwardPass] = {}
        self.averaged: dict[Driver, Averaged] = {}
        self._unconcluded: list[Driver] = []
        self._is_ending = False
        self._turns = 0  # conclusions queued, of which only the latest counts
        self._failure: BaseException | None = None

    def run(self, graph: Graph, claims: dict[Driver, Claim], backward: Callable[[], Any]) -> Any:
        handle = None
        try:
            self._begin(graph, claims)
            if self.passes and graph.root_nodes:
                handle = graph.root_nodes[0].register_hook(self._on_root)
            result = backward()
            self._conclude()
            return result
        except BaseException as error:
            for driver in self._unconcluded:
                driver.reducer.abort(self.passes[driver], error)
            if self._failure:  # old engines lose an exception that a callback raises
                raise self._failure from None
            raise
        finally:
            if handle:
                handle.remove()
            for each in self.passes.values():
                del each.on_last_gradient  # a cycle would keep the graph alive

    def _begin(self, graph: Graph, claims: dict[Driver, Claim]) -> None:
        here = threading.get_ident()
        drivers = [each for each in claims if not each.reducer.is_running]
        drivers = [each for each in drivers if each.thread == here or each.reducer.sees(graph)]
        has_company = len(drivers) > 1 and sum(each.reducer.sees(graph) for each in drivers) > 1
        for driver in drivers:
            self.passes[driver] = driver.reducer.begin(graph, claims[driver], has_company)
            self.passes[driver].on_last_gradient = self._queue_conclusion
            self._unconcluded.append(driver)

    # Stock concludes in a callback that it queues at the last gradient, and other callbacks count on that place.
    # A nested backward has callbacks of its own, so the root tells when those of the outermost have begun.

    def _on_root(self, *_: Any) -> None:
        _when_engine_ends(self._on_engine_ending)

    def _on_engine_ending(self) -> None:
        self._is_ending = True
        _when_engine_ends(self._conclude)  # in case the last gradient was nested, or came sooner than expected

    def _queue_conclusion(self) -> None:
        turn = self._turns = self._turns + 1
        _when_engine_ends(lambda: self._conclude() if self._is_ending and turn == self._turns else None)

    def _conclude(self) -> None:
        try:
            # All buckets first, as on a rank where backward raised.
            for driver in self._unconcluded:
                driver.reducer.send_rest(self.passes[driver])
            drivers, self._unconcluded = self._unconcluded, []
            for driver in drivers:
                if self.passes[driver].state is State.COMMITTED:
                    self.averaged[driver] = driver.reducer.finish(self.passes[driver])
        except BaseException as error:
            self._failure = error
            raise


_drivers: list[Driver] = []  # oldest first, which is the same order on every rank
_calls: dict[int, _Call] = {}  # by thread


def _when_engine_ends(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def _enclosing_calls() -> list[_Call]:
    if threading.get_ident() in _calls:
        return [_calls[threading.get_ident()]]
    # On CUDA, and deep down on the CPU, a nested backward runs on one of the engine's own threads.
    return list(_calls.values()) if _calls and isinstance(threading.current_thread(), threading._DummyThread) else []


def _backward(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    enclosing = _enclosing_calls()
    if enclosing or not _drivers:
        for call in enclosing:
            for each in call.passes.values():
                each.note_reentry()
        return wrapped(*args, **kwargs)

    claims = {driver: driver.claim() for driver in list(_drivers)}
    claimed: dict[Driver, Claim] = {driver: claim for driver, claim in claims.items() if claim is not Claim.NEVER}
    graph = Graph()
    if claimed:
        # Looking at the arguments must not use up an iterator.
        args = tuple(map(_reusable, args))
        kwargs = {name: _reusable(value) for name, value in kwargs.items()}
        graph = Graph(args[0] if args else kwargs.get("tensors", ()), args[5] if args[5:] else kwargs.get("inputs"))

    call = _calls[threading.get_ident()] = _Call()
    try:
        result = call.run(graph, claimed, lambda: wrapped(*args, **kwargs))
    finally:
        del _calls[threading.get_ident()]
    for driver, claim in claims.items():
        if driver in call.averaged:
            driver.thread = threading.get_ident()
            driver.after_synchronising(call.averaged[driver])
        elif driver in _drivers:
            driver.catch_up(claim)
    return result


def _reusable(value: Any) -> Any:
    return tuple(value) if isinstance(value, Iterator) else value


def _install(wraps: Wraps) -> None:
    wraps.wrap(torch.autograd, "backward", never_compiled(_backward))


_wrap = SharedWraps(_install)
