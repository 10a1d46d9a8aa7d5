"""An all-reduce of a few numbers among a few CPU ranks, in one round of messages.

gloo's own cuts even a tiny tensor into segments and passes them round a ring, which takes over twice as long.
Here each rank sends its numbers straight to every other, and all reduce them in the order of the ranks.
"""

from __future__ import annotations

from functools import reduce
from typing import Any

import torch
import torch.distributed as dist

# What a rank sends grows with the ranks. These keep it under 4 kB.
MOST_RANKS = 8
MOST_NUMBERS = 64


class DirectAllReduce:
    """Starts a SUM or a MAX. As with torch's `Work`, the tensor holds the result once `wait` has returned."""

    def __init__(self, group: Any, tensor: torch.Tensor, operation: Any) -> None:
        assert operation in (dist.ReduceOp.SUM, dist.ReduceOp.MAX)
        self._tensor = tensor
        self._combine = torch.add if operation == dist.ReduceOp.SUM else torch.maximum
        self.sent = torch.stack([tensor] * group.size())
        self.received = torch.empty_like(self.sent)
        self._work = group.alltoall_base(self.received, self.sent, [], [], dist.AllToAllOptions())

    def wait(self) -> None:
        self._work.wait()
        self._tensor.copy_(reduce(self._combine, self.received.unbind()))
