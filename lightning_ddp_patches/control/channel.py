"""Reductions of small messages over a tree of TCP connections.

A gloo group would be a full mesh whose small collectives are rings, and its threads hang a forked
loader worker that collects it. A tree has few sockets and hops, no thread, and waits that can be cut short.
"""

from __future__ import annotations

import os
import weakref
from typing import Any, Callable, TypeVar

FAN_OUT = 8
POLL_SECONDS = 0.1

_Value = TypeVar("_Value")


def parent_of(rank: int) -> int | None:
    return (rank - 1) // FAN_OUT if rank else None


def children_of(rank: int, size: int) -> range:
    return range(rank * FAN_OUT + 1, min(rank * FAN_OUT + FAN_OUT + 1, size))


class ChannelLost(RuntimeError):
    """Another rank has died or left, or a reduction was cut short."""


class Channel:
    def __init__(self, rank: int, size: int, parent: Any, children: list[Any]) -> None:
        """The links are `multiprocessing` connections. Rank 0 has no parent."""
        self.rank, self.size = rank, size
        self._parent, self._children = parent, children
        self._is_open = True
        _channels.add(self)

    def reduce(
        self, value: _Value, merge: Callable[[_Value, _Value], _Value], codec: Any, while_waiting: Callable[[], None]
    ) -> _Value:
        """Merge every rank's value on the way up to rank 0, and pass the result down. `codec` is a module."""
        if not self._is_open:
            raise ChannelLost("the connection is closed")
        try:
            for child in self._children:
                value = merge(value, codec.loads(_receive(child, while_waiting)))
            message = codec.dumps(value)
            if self._parent:
                self._parent.send_bytes(message)
                message = _receive(self._parent, while_waiting)
            for child in self._children:
                child.send_bytes(message)
        except BaseException as error:
            # Half a reduction cannot be resumed. Closing tells the neighbours, who tell theirs.
            self.close()
            if isinstance(error, (EOFError, ConnectionError)):
                raise ChannelLost("another rank has closed its connection") from error
            raise
        result: _Value = codec.loads(message)
        return result

    def close(self) -> None:
        self._is_open = False
        for link in filter(None, [self._parent, *self._children]):
            link.close()


def _receive(link: Any, while_waiting: Callable[[], None]) -> bytes:
    while not link.poll(POLL_SECONDS):
        while_waiting()
    message: bytes = link.recv_bytes()
    return message


_channels: weakref.WeakSet[Channel] = weakref.WeakSet()


def _close_inherited() -> None:
    """A loader worker's copies of the sockets would hide its rank's death from the others."""
    for channel in list(_channels):
        channel.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
