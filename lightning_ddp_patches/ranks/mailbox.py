"""Values that a rank leaves in the job's store. Nobody waits for them, so they need no rank to take part."""

from __future__ import annotations

import contextlib
import pickle
import threading
from typing import Any

import torch.distributed as dist

from ..releases.pytorch import SHORTEST_SAFE_VALUE

_store_in_use = threading.RLock()  # before torch 1.11, two threads that use one client mix their messages up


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
        return int(self._store.add(f"{key}/count", more))

    def put(self, key: str, value: Any) -> None:
        self._store.set(key, pickle.dumps(value).ljust(SHORTEST_SAFE_VALUE))
        self.count(key, 1)

    def peek(self, key: str) -> Any:
        """None if it is not there. `get` alone would wait for it."""
        return pickle.loads(self._store.get(key)) if self.count(key) else None

    def delete(self, key: str) -> None:
        """That others cannot see it any more. An old store cannot delete."""
        self._store.set(f"{key}/count", "0")
        with contextlib.suppress(RuntimeError):
            self._store.delete_key(f"{key}/count")
            self._store.delete_key(key)
