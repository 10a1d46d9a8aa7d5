"""Plain collectives on the job's own group, for places that every rank passes. The host waits for each."""

from __future__ import annotations

import ctypes
import hashlib
import pickle
import secrets
from collections import deque
from typing import Any, Sequence, TypeVar

import torch
import torch.distributed as dist

from ..releases.pytorch import is_gloo
from .direct_all_reduce import MOST_NUMBERS, MOST_RANKS, DirectAllReduce

_Value = TypeVar("_Value")
_DIGEST_BYTES = 6  # so that a float64 holds a digest exactly


def digest_of(data: bytes) -> int:
    """Return a number that stands for `data`, and is the same in every process."""
    return int.from_bytes(hashlib.blake2b(data, digest_size=_DIGEST_BYTES).digest(), "little")


class Ranks:
    """The ranks of one process group. All of them have to make the same calls, in the same order."""

    def __init__(self, group: Any, device: torch.device) -> None:
        self.group, self.device = group, device
        self.rank: int = group.rank()
        self.size: int = group.size()
        self._can_send_directly = device.type == "cpu" and 1 < self.size <= MOST_RANKS and is_gloo(group)
        # If gloo's thread were the last to hold a tensor, it would enter Python to free it. A loader worker that is
        # forked at that moment never starts. But a worker that inherits a tensor of NCCL's as garbage aborts on it.
        self._kept_alive: deque[Any] = deque(maxlen=0 if device.type == "cuda" and not is_gloo(group) else 4)

    def highest(self, numbers: Sequence[float]) -> list[float]:
        """Return the highest value that any rank gave for each number."""
        return self._reduce_numbers(numbers, dist.ReduceOp.MAX)

    def total(self, numbers: Sequence[float]) -> list[float]:
        """Return the sum over the ranks of each number."""
        return self._reduce_numbers(numbers, dist.ReduceOp.SUM)

    def are_equal(self, value: object) -> bool:
        """Return True if every rank gave a value with this `repr`."""
        return self._have_one_digest(repr(value).encode())

    def barrier(self) -> None:
        self.highest([0])

    def new_name(self) -> str:
        """Return a name that all ranks share and that no other run has, for keys in the store."""
        return f"{int(self.highest([secrets.randbits(48)])[0]):x}"

    def gather(self, value: _Value) -> list[_Value]:
        """Return each rank's value. Only a digest travels if they are all equal."""
        pickled = pickle.dumps(value)
        if self._have_one_digest(pickled):
            return [value] * self.size
        longest = int(self.highest([len(pickled)])[0])
        own = torch.zeros(longest, dtype=torch.uint8, device="cpu")
        ctypes.memmove(own.data_ptr(), pickled, len(pickled))
        own = own.to(self.device)
        gathered = [torch.empty_like(own) for _ in range(self.size)]
        self._kept_alive.append((own, gathered))
        self.group.allgather([gathered], [own]).wait()
        on_host = [tensor.cpu() for tensor in gathered]
        return [pickle.loads(ctypes.string_at(tensor.data_ptr(), longest)) for tensor in on_host]

    def first_objection(self, objection: str | None) -> str | None:
        """Return the objection of the lowest rank that has one."""
        objections = self.gather(objection)
        for rank, theirs in enumerate(objections):
            if theirs:
                return theirs if len(set(objections)) == 1 else f"on rank {rank}, {theirs}"
        return None

    def all_reduce(self, tensor: torch.Tensor, operation: Any = dist.ReduceOp.SUM) -> torch.Tensor:
        """Return the reduced tensor, on the group's device. A contiguous one that is there is reduced in place."""
        tensor = tensor.to(self.device).contiguous()
        self._start_all_reduce(tensor, operation).wait()
        return tensor

    def start_reducing_numbers(self, numbers: torch.Tensor, operation: Any) -> Any:
        """Start the SUM or the MAX of a row of numbers on the group's device, and return something to `wait` for.

        It pairs only with another call of this method, and not with `all_reduce`.
        """
        if not (self._can_send_directly and 1 < numbers.numel() <= MOST_NUMBERS):  # gloo is quick with one number
            return self._start_all_reduce(numbers, operation)
        work = DirectAllReduce(self.group, numbers, operation)
        self._kept_alive.append((work.sent, work.received))
        return work

    def _start_all_reduce(self, tensor: torch.Tensor, operation: Any) -> Any:
        options = dist.AllreduceOptions()
        options.reduceOp = operation
        self._kept_alive.append(tensor)
        return self.group.allreduce([tensor], options)

    def _have_one_digest(self, data: bytes) -> bool:
        digest = digest_of(data)
        highest, minus_lowest = self.highest([digest, -digest])
        return highest == -minus_lowest

    def _reduce_numbers(self, numbers: Sequence[float], operation: Any) -> list[float]:
        tensor = torch.tensor(numbers, dtype=torch.float64, device="cpu").to(self.device)
        self.start_reducing_numbers(tensor, operation).wait()
        reduced: list[float] = tensor.tolist()
        return reduced
