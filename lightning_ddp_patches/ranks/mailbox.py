"""Values that a rank leaves in the job's store. Nobody waits for them, so they need no rank to take part."""

from __future__ import annotations

import contextlib
import os
import pickle
import threading
import time
from typing import Any, Iterator

import torch.distributed as dist

from ..releases.pytorch import SHORTEST_SAFE_VALUE

_store_in_use = threading.RLock()  # before torch 1.11, two threads that use one client mix their messages up


def attempt_number() -> str:
    """Return how often torchrun has restarted the ranks. Its store keeps the keys of the earlier attempts."""
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")


def delete_key(store: Any, key: str) -> None:
    """Delete a key if that can be done. An old store cannot delete, and rank 0 may have ended and taken it along."""
    with contextlib.suppress(RuntimeError):
        store.delete_key(key)


def pauses(longest: float) -> Iterator[float]:
    """Sleep a little longer each time, and yield the seconds slept so far. A suspended job adds nothing to them."""
    slept = 0.0
    while True:
        yield slept
        pause = min(0.0002 + slept / 10, longest)
        time.sleep(pause)
        slept += pause


class Folder:
    """A part of the store, with the store's methods, for any thread."""

    def __init__(self, store: Any, name: str) -> None:
        self._store = dist.PrefixStore(f"lightning_ddp_patches/{name}", store)

    def __getattr__(self, method: str) -> Any:
        def locked(*args: Any) -> Any:
            with _store_in_use:
                return getattr(self._store, method)(*args)

        return locked


class Mailbox:
    def __init__(self, store: Any, name: str) -> None:
        self._store = Folder(store, name)
        self.rank: int = dist.get_rank()
        self.size: int = dist.get_world_size()

    def count(self, key: str, more: int = 0) -> int:
        """Add to the key's counter, and return it."""
        return int(self._store.add(f"{key}/count", more))

    def put(self, key: str, value: Any) -> None:
        self._store.set(key, pickle.dumps(value).ljust(SHORTEST_SAFE_VALUE))
        self.count(key, 1)

    def peek(self, key: str) -> Any:
        """Return the key's value, or None. The store's own `get` would wait for it."""
        return pickle.loads(self._store.get(key)) if self.count(key) else None

    def delete(self, key: str) -> None:
        self._store.set(f"{key}/count", "0")  # which hides it where the store cannot delete
        delete_key(self._store, f"{key}/count")
        delete_key(self._store, key)
