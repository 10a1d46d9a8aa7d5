"""Where a rank listens, and how its children in the tree reach it."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
from typing import NamedTuple, Sequence

INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"
_SIOCGIFADDR = 0x8915


class Host(NamedTuple):
    name: str
    address: str

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.address.partition("%")[0]).is_loopback


def this_host() -> Host:
    return Host(socket.gethostname(), _interface_address() or _address_towards(_rendezvous()))


def listening_address(me: Host, hosts: Sequence[Host]) -> str:
    """The empty string stands for every interface."""
    # A machine's own name often resolves to loopback there, which is of no use to the other machines.
    is_one_machine = all(host.is_loopback and host.name == me.name for host in hosts)
    return "" if me.is_loopback and not is_one_machine else me.address


def dialling_address(me: Host, parent: Host, hosts: Sequence[Host]) -> str:
    # A parent that reaches the rendezvous by loopback is on the rendezvous's machine.
    return listening_address(parent, hosts) or (parent.name if me.is_loopback else _rendezvous())


def _rendezvous() -> str:
    return os.environ.get("MASTER_ADDR") or socket.gethostname()


def _interface_address() -> str | None:
    interface = os.environ.get(INTERFACE_VARIABLE, "").partition(",")[0].strip()
    # This asks Linux for an IPv4 address. Elsewhere the route to the rendezvous has to do.
    with contextlib.suppress(ImportError, OSError), socket.socket() as probe:
        import fcntl

        return socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, interface.encode().ljust(256, b"\0"))[20:24])
    return None


def _address_towards(host: str) -> str:
    try:
        # IPv4 first, where a name has both.
        family, kind, _, _, address = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM))
        with socket.socket(family, kind) as probe:
            probe.connect(address)  # picks a route, and sends nothing
            return str(probe.getsockname()[0])
    except OSError:
        return "127.0.0.1"
