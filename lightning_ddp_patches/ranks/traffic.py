"""Sees each collective that Python code starts. torch's own count is missing before 1.9, and uneven on gloo."""

from __future__ import annotations

import threading
from functools import partial
from typing import Any, Callable

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..patching.wrapping import SharedWraps, Wraps
from ..releases.pytorch import GROUP_METHODS, known_groups, never_compiled


class Watcher:
    """Hears the collectives of the thread that has started it."""

    is_in_backward = False  # one that may synchronise. Its collectives count as that backward, and nobody hears them

    hears_every_thread = False  # as where a strategy communicates from autograd's threads

    def before_collective(self, group: Any, name: str, args: tuple[Any, ...]) -> Callable[[Any], None] | None:
        """`name` is the group's method, or one of `note_collective`'s. What this returns gets the method's result."""
        raise NotImplementedError

    def start_watching(self) -> None:
        counting_collectives.hold()
        _watchers[self] = threading.get_ident()

    def stop_watching(self) -> None:
        del _watchers[self]
        counting_collectives.release()


_watchers: dict[Watcher, int] = {}  # with their threads
_started = 0


def collectives_started() -> int:
    """On any group and any thread, while `counting_collectives` is held."""
    return _started


def note_collective(group: Any, name: str, args: tuple[Any, ...] = (), thread: int = 0) -> list[Callable[[Any], None]]:
    """For one that is about to start where we cannot see it, as in C++."""
    thread = thread or threading.get_ident()
    watchers = [each for each, home in list(_watchers.items()) if home == thread or each.hears_every_thread]
    return list(filter(None, [watcher.before_collective(group, name, args) for watcher in watchers]))


def unwatched(group: Any, name: str) -> Any:
    """A method of the group, for collectives of our own."""
    method = getattr(group, name)
    return partial(method.stock, group) if hasattr(method, "stock") else method


def _watched(name: str, stock: Any) -> Any:
    @never_compiled
    def method(group: Any, *args: Any, **kwargs: Any) -> Any:
        global _started
        _started += 1
        is_in_backward = any(watcher.is_in_backward for watcher in list(_watchers))
        followers = [] if is_in_backward else note_collective(group, name, args)
        work = stock(group, *args, **kwargs)
        for follower in followers:
            follower(work)
        return work

    method.stock = stock  # type: ignore[attr-defined]
    return method


def _install(wraps: Wraps) -> None:
    # A group that is written in Python has methods of its own.
    for kind in {dist.ProcessGroup, *(base for group in known_groups() for base in type(group).__mro__)}:
        for name in GROUP_METHODS.intersection(vars(kind)):
            wraps.replace(kind, name, _watched(name, getattr(kind, name)))
    stock = vars(DistributedDataParallel)["_distributed_broadcast_coalesced"]

    @never_compiled
    def broadcast_buffers(ddp: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if tensors:
            note_collective(ddp.process_group, "buffers")
        return stock.__get__(ddp, type(ddp))(tensors, *args, **kwargs)

    wraps.replace(DistributedDataParallel, "_distributed_broadcast_coalesced", broadcast_buffers)


counting_collectives = SharedWraps(_install)
