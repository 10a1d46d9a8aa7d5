"""Lets ranks that were surprised in a reduction learn whether all ranks were, while healthy ranks do nothing.

A surprised rank adds 1 to the reduction's counter in the store before it sends its last bucket. So once the reduction
has ended, every rank that will sign has done so. If all have, all are about to ask, and they may then talk.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from .collectives import Ranks
from .mailbox import Folder, delete_key


class Signatures:
    def __init__(self, ranks: Ranks, store: Any) -> None:
        """All ranks have to make one together."""
        self._ranks, self._store = ranks, Folder(store, ranks.new_name())
        self.signed: int | None = None  # the last reduction that this rank has signed

    def sign(self, reduction: int) -> None:
        if self.signed != reduction:
            self.signed = reduction
            self._store.add(str(reduction), 1)

    def have_all_signed(self, reduction: int) -> bool:
        """Return True if every rank has signed. Call it after the reduction, on a rank that has signed."""
        if self._ranks.device.type != "cpu":  # there a reduction has ended only when the device says so
            torch.zeros(1, device=self._ranks.device).item()
        have_all_signed = False
        # The store goes when rank 0 ends, which it would not do if it had signed.
        with contextlib.suppress(RuntimeError):
            have_all_signed = self._store.add(str(reduction), 0) == self._ranks.size
        if have_all_signed:
            self._ranks.barrier()  # so that every rank has read the counter before it goes
        delete_key(self._store, str(reduction))
        return have_all_signed
