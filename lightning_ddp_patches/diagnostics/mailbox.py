"""Exchanges values through the job's key-value store. Unlike a collective, it cannot hang a run."""

from __future__ import annotations

import contextlib
import json
import time
from typing import Any

from ..gradients.line import private_store

PATIENCE_SECONDS = 30.0


class Mailbox:
    def __init__(self, ddp: Any) -> None:
        """A collective on the wrapper's group."""
        self.rank, self.size = ddp.process_group.rank(), ddp.process_group.size()
        self._store = private_store(ddp.process_group, ddp.device)

    def post(self, key: str, value: Any) -> None:
        # The store goes away with the rank that hosts it, which may have finished.
        with contextlib.suppress(RuntimeError):
            if self._store is not None:
                self._store.set(f"{key}/{self.rank}", json.dumps(value))
                self._store.add(f"{key}/posted", 1)

    def collect(self, key: str, patience: float) -> list[Any] | None:
        """Every rank's value, or None if they are not all there within `patience` seconds."""
        deadline = time.monotonic() + patience
        with contextlib.suppress(RuntimeError):
            while self._store is not None:
                if self._store.add(f"{key}/posted", 0) == self.size:
                    return [json.loads(self._store.get(f"{key}/{rank}")) for rank in range(self.size)]
                if time.monotonic() >= deadline:
                    break
                time.sleep(0.002)
        return None
