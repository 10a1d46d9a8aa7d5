"""The wrap around `torch.autograd.backward`, which turns a backward into a synchronising one."""

from __future__ import annotations

import contextlib
import enum
import threading
from typing import Any, Iterator

import torch

from ..patching.wrapping import SharedWraps, Wraps
from .averager import Averager, conclude
from .graph import survey
from .torch_versions import never_compiled


class Claim(enum.Enum):
    NONE = enum.auto()
    IF_REACHED = enum.auto()
    ALWAYS = enum.auto()


class Driver:
    """Decides which backwards synchronise one wrapper."""

    def __init__(self, averager: Averager) -> None:
        self.averager = averager
        self._got_local_gradient = False
        averager.on_local_gradient = self.on_local_gradient
        _drivers.append(self)
        _interception.hold()

    def claim(self) -> Claim:
        """What to do with a backward that starts now, on this thread."""
        raise NotImplementedError

    def after_backward(self, synchronised: bool) -> None:
        """A backward that concerned this wrapper has ended."""

    def after_unclaimed_backward(self) -> None:
        """A backward that this driver left alone has ended, whatever it reached."""

    def on_local_gradient(self, index: int) -> None:
        if not _running and not self._got_local_gradient and self.claim() is Claim.IF_REACHED:
            # This backward was started through an alias that we could not wrap.
            torch.autograd.Variable._execution_engine.queue_callback(lambda: self._catch_up(Claim.IF_REACHED))
            self._got_local_gradient = True
        elif _running:
            self._got_local_gradient = True

    def close(self) -> None:
        _drivers.remove(self)
        _interception.release()

    def _catch_up(self, claim: Claim) -> None:
        """Average after a backward in whose graph none of this wrapper's parameters was visible."""
        reached, self._got_local_gradient = self._got_local_gradient, False
        if reached:
            if claim is Claim.IF_REACHED:
                self.averager.flush()
            self.after_backward(claim is Claim.IF_REACHED)


_drivers: list[Driver] = []  # oldest first, which is the same order on every rank
_running: dict[int, list[Averager]] = {}  # outermost backwards, by thread


def _enclosing() -> list[Averager] | None:
    """The averagers of the backward that this call is nested in, if it is nested."""
    if threading.get_ident() in _running:
        return _running[threading.get_ident()]
    # On CUDA, and deep down on the CPU, a nested backward runs on one of the engine's own threads.
    if _running and isinstance(threading.current_thread(), threading._DummyThread):
        return [averager for averagers in list(_running.values()) for averager in averagers]
    return None


@contextlib.contextmanager
def _outermost() -> Iterator[list[Averager]]:
    begun = _running[threading.get_ident()] = []
    try:
        yield begun
    except BaseException as error:
        for averager in begun:
            averager.abort(error)
        raise
    finally:
        del _running[threading.get_ident()]


def _backward(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    enclosing = _enclosing()
    if enclosing is not None:
        for averager in enclosing:
            if averager.dispatch:
                averager.dispatch.on_reentry()
        return wrapped(*args, **kwargs)

    claims = {driver: driver.claim() for driver in list(_drivers)}
    reached = {}
    if any(claim is not Claim.NONE for claim in claims.values()):
        # The survey must not use up an iterator.
        args = tuple(map(_reusable, args))
        kwargs = {name: _reusable(value) for name, value in kwargs.items()}
        graph = survey(args[0] if args else kwargs.get("tensors", ()), args[5] if args[5:] else kwargs.get("inputs"))
        for driver, claim in claims.items():
            reach = driver.averager.roster.reach(graph)
            if claim is Claim.ALWAYS or (claim is Claim.IF_REACHED and (reach.visible or reach.stale)):
                reached[driver] = reach

    with _outermost() as begun:
        for driver in claims:
            driver._got_local_gradient = False
        for driver, reach in reached.items():
            driver.averager.begin(graph, reach, alone=len(reached) == 1)
            begun.append(driver.averager)
        result = wrapped(*args, **kwargs)
        conclude(begun)
    for driver in reached:
        driver.after_backward(True)
    for driver, claim in claims.items():
        driver._catch_up(claim)
        if claim is Claim.NONE:
            driver.after_unclaimed_backward()
    return result


def _reusable(value: Any) -> Any:
    return tuple(value) if isinstance(value, Iterator) else value


def _install(wraps: Wraps) -> None:
    wraps.wrap(torch.autograd, "backward", never_compiled(_backward))


_interception = SharedWraps(_install)
