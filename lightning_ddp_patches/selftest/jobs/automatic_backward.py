"""One layer is checkpointed twice, so its gradient comes twice in a backward."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from ..job import Job
from ..trainers import release


class SharedCheckpoint(Job):
    finds_unused = True

    def loss(self, ids: Any, index: int) -> Any:
        stem, middle, head = self.net
        reentrant = {"use_reentrant": True} if release(torch) >= (1, 11) else {}
        hidden = stem(self.features(ids))
        for _ in range(2):
            hidden = checkpoint(middle, hidden, **reentrant)
        return (head(middle(hidden)) - 1).pow(2).mean()
