"""Builds the channel between a process group's ranks, on all of them or on none."""

from __future__ import annotations

import contextlib
import json
import secrets
import socket
import time
from multiprocessing.connection import Connection
from typing import Any, Callable

import torch

from ..torch_versions import collectives_issued, counter_of, enforced_timeout
from .addresses import INTERFACE_VARIABLE, Host, dialling_address, listening_address, this_host
from .channel import Channel, children_of, parent_of
from .coordinator import Coordinator

_SECONDS_TO_CONNECT = 30.0
_SECONDS_TO_GREET = 1.0
_ROW_BYTES = 512
_TOKEN_CHARACTERS = 32


class CannotConnect(Exception):
    """Raised on every rank."""


def connect(group: Any, device: torch.device) -> Coordinator:
    """Collectives on `group`, so call it where all its ranks are at the same point."""
    count_before = collectives_issued(group)
    with contextlib.ExitStack() as sockets:
        connector = _Connector(group, device, sockets)
        channel = connector.connect()
    has_counter = collectives_issued(group) != count_before
    coordinator = Coordinator(channel, enforced_timeout(group, device), counter_of(group) if has_counter else None)
    # If gloo's thread were the last to hold these, it would enter Python to free them. A loader worker
    # that is forked at that moment never starts.
    coordinator.kept_alive = connector.tensors
    coordinator.start()
    return coordinator


class _Connector:
    def __init__(self, group: Any, device: torch.device, sockets: contextlib.ExitStack) -> None:
        self._group, self._device, self._sockets = group, device, sockets
        self._rank, self._size = group.rank(), group.size()
        self._parent, self._children = parent_of(self._rank), children_of(self._rank, self._size)
        self._token = secrets.token_hex(_TOKEN_CHARACTERS // 2)  # only the job's ranks learn it
        self._links: dict[int | None, socket.socket] = {}
        self.tensors: list[torch.Tensor] = []

    def connect(self) -> Channel:
        hosts = [Host(*row) for row in self._everywhere(this_host)]
        doors = self._everywhere(lambda: self._listen(hosts))
        self._everywhere(lambda: self._dial(hosts, doors))
        self._everywhere(self._accept)
        links = {rank: _as_connection(link) for rank, link in self._links.items()}
        return Channel(self._rank, self._size, links.get(self._parent), [links[child] for child in self._children])

    def _everywhere(self, step: Callable[[], Any]) -> list[Any]:
        """Every rank's result of one step, if it worked on all."""
        try:
            row = [None, step()]
        except OSError as error:
            row = [ascii(error)[: _ROW_BYTES // 4], None]
        sent = torch.tensor(list(json.dumps(row).encode().ljust(_ROW_BYTES)), dtype=torch.uint8, device=self._device)
        received = [torch.empty_like(sent) for _ in range(self._size)]
        self.tensors += [sent, *received]
        self._group.allgather([received], [sent]).wait()
        rows = [json.loads(bytes(each)) for each in torch.stack(received).tolist()]
        for rank, (failure, _) in enumerate(rows):
            if failure:
                raise CannotConnect(
                    f"rank {rank} cannot connect to the others ({failure}). "
                    f"Set {INTERFACE_VARIABLE} to the network interface that links your nodes"
                )
        return [result for _, result in rows]

    def _listen(self, hosts: list[Host]) -> tuple[int, str] | None:
        if not self._children:
            return None
        address = listening_address(hosts[self._rank], hosts)
        family = socket.AF_INET6 if ":" in hosts[self._rank].address else socket.AF_INET
        self._listener = self._sockets.enter_context(socket.socket(family))
        self._listener.bind((address, 0))
        self._listener.listen()
        return self._listener.getsockname()[1], self._token

    def _dial(self, hosts: list[Host], doors: list[Any]) -> None:
        if self._parent is not None:
            port, token = doors[self._parent]
            address = dialling_address(hosts[self._rank], hosts[self._parent], hosts)
            link = self._sockets.enter_context(socket.create_connection((address, port), _SECONDS_TO_CONNECT))
            link.sendall(_greeting(token, self._rank))
            self._links[self._parent] = link

    def _accept(self) -> None:
        """Every child has dialled by now. Whatever else knocks is turned away."""
        expected = {_greeting(self._token, child): child for child in self._children}
        deadline = time.monotonic() + _SECONDS_TO_CONNECT
        while expected:
            self._listener.settimeout(max(deadline - time.monotonic(), 0))
            link = self._sockets.enter_context(self._listener.accept()[0])
            link.settimeout(_SECONDS_TO_GREET)
            with contextlib.suppress(OSError, KeyError):
                self._links[expected.pop(link.recv(len(_greeting(self._token, 0))))] = link


def _greeting(token: str, rank: int) -> bytes:
    return f"{token}{rank:08}".encode()


def _as_connection(link: socket.socket) -> Any:
    link.setblocking(True)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(link.detach())
