"""What the device has yet to finish, and a log of each time that the host waited for it or ran into it.

Ordinary operators run at once. One that needs the result of a collective blocks until that is there, which stands
for the device's own waiting and is not logged. Only collectives and reads by the host stay pending.
"""

import os
import sys
from collections import Counter
from typing import NamedTuple

import torch

from .memory import addresses, as_host, overlap

_NOT_THE_CALLER = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep)


class EventWait(NamedTuple):
    line: str
    collectives_since: int  # issued since the event was recorded
    steps_since: int  # how far `log.step` has moved since then


class Log:
    def __init__(self):
        self.step = 0  # for a test to advance
        self.collectives = 0  # issued so far, by all groups
        self.host_syncs = Counter()  # by source line
        self.event_waits = []
        self.races = []  # the lines that used a collective's buffer before its `wait()`
        self.refusals = []  # of the group. Kept here too, since the caller may swallow the error


log = Log()
_in_flight = []  # collectives that have not been finished
_stream = []  # what a synchronisation would wait for: collectives after their `wait()`, and reads by the host


def calling_line():
    frame = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(_NOT_THE_CALLER):
        frame = frame.f_back
    if frame is None:
        return "autograd's thread"
    return f"{'/'.join(frame.f_code.co_filename.split(os.sep)[-3:])}:{frame.f_lineno}"


class Collective:
    """Runs beside the stream, until `wait` makes the stream wait for it."""

    def __init__(self, gloo_work, tensors):
        self._gloo_work = gloo_work
        self._memory = [addresses(tensor) for tensor in tensors]
        self.is_waited_for = False
        self.readers = []  # reads by the host that are queued behind it
        log.collectives += 1
        _in_flight.append(self)

    def holds(self, memory):
        return any(overlap(memory, own) for own in self._memory)

    def wait(self):
        if not self.is_waited_for:
            self.is_waited_for = True
            _stream.append(self)

    def is_ready(self):
        return self._gloo_work.is_completed()

    def finish(self):
        if self in _in_flight:
            _in_flight.remove(self)
            self._gloo_work.wait()
            for reader in self.readers:
                reader.take_values()  # before a later operator changes them


class HostRead:
    """Takes a tensor's values at its place in the stream. `deliver` gets them once the host has synchronised."""

    def __init__(self, tensor, deliver):
        self._source, self._deliver, self._values = as_host(tensor), deliver, None
        self._behind = _collectives_that_hold([tensor])
        for collective in self._behind:
            collective.readers.append(self)
        self.take_values()
        _stream.append(self)

    def take_values(self):
        if not any(collective in _in_flight for collective in self._behind):
            self._values = self._source.clone()

    def is_ready(self):
        return all(collective.is_ready() for collective in self._behind)

    def finish(self):
        for collective in self._behind:
            collective.finish()
        self._deliver(self._values)


class Event:
    """As `torch.cuda.Event`. Waiting for one is logged apart from the other synchronisations."""

    def __init__(self, enable_timing=False, blocking=False):
        self.record()
        self._earlier = []  # nothing, until it is really recorded

    def record(self):
        self._earlier = list(_stream)
        self._collectives, self._step = log.collectives, log.step

    def synchronize(self):
        log.event_waits.append(EventWait(calling_line(), log.collectives - self._collectives, log.step - self._step))
        _finish(self._earlier)

    def query(self):
        if not all(each.is_ready() for each in self._earlier):
            return False
        _finish(self._earlier)
        return True


def synchronize(device=None):
    """The host waits for all that is on the stream."""
    log.host_syncs[calling_line()] += 1
    _finish(list(_stream))


def use(tensors):
    """The device is about to read or write these."""
    for collective in _collectives_that_hold(tensors):
        collective.finish()


def _collectives_that_hold(tensors):
    """Logs a race if the stream has not been made to wait for one of them."""
    if not _in_flight:
        return []
    memory = [addresses(tensor) for tensor in tensors]
    found = [collective for collective in _in_flight if any(map(collective.holds, memory))]
    if not all(collective.is_waited_for for collective in found):
        log.races.append(calling_line())
    return found


def _finish(pending):
    for each in pending:
        if each in _stream:
            _stream.remove(each)
            each.finish()
