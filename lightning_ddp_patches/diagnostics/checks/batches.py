"""Ranks that train on the same batches. The guard looks only at streams, which Lightning cannot shard."""

from __future__ import annotations

import numbers
import zlib
from itertools import islice
from typing import Any, Hashable, Iterable, Iterator, Mapping

import torch

from ...data import loaders
from ...fit.fit import Fit
from ...fit.listener import override
from ...patching.messages import ranks_in_words
from ...ranks.checksum import checksum, has_checksum
from ..verdict import Finding, Verdict
from .check import Comparison, Holders

_BATCHES = 3
_DEPTH, _PARTS = 4, 10_000  # a batch may refer to its whole data set
_LONGEST_COUNTER = 4096


class SameBatches(Comparison):
    code = "same-batches"

    def __init__(self, fit: Fit, verdict: Verdict) -> None:
        super().__init__(fit, verdict)
        self._fingerprints: list[int] = []
        self._counted: list[float] | None = []  # all that the batches held, while that was a counter
        self._losses: list[float] = []
        self._is_done = self._has_stream = False
        self.note_not_checked("whether the ranks have the same batches, for which it needs two that it can read")

    @override
    def on_batch(self, batch: Any, loader: int) -> None:
        if self.fit.is_evaluating:
            return
        if self._is_done or len(self._fingerprints) == _BATCHES:
            self.fit.stop_telling(self.on_batch, self.on_loss)
            return
        leaves = loaders.loaders_in(self.fit.trainer.train_dataloader)
        self._has_stream = not leaves or any(map(loaders.is_stream, leaves))
        parts = list(islice(_parts_of(batch, _DEPTH), _PARTS)) if self._has_stream or self.fit.mode == "audit" else []
        self._is_done = not parts
        if parts:
            self._fingerprints.append(zlib.crc32(repr([*map(_fingerprint, parts)]).encode()))
            self._counted = _counting_on(self._counted, parts)

    @override
    def on_loss(self, loss: torch.Tensor) -> None:
        if self._fingerprints and not self._is_done and len(self._losses) < _BATCHES:
            self._losses.append(loss.detach().sum().item())

    @override
    def facts(self) -> Iterable[Hashable]:
        if self._is_done or len(self._fingerprints) < 2:
            return []
        self._is_done = len(self._fingerprints) == _BATCHES
        # A batch that never changes is a dummy, and a counter may be one. Ranks whose losses differ have done
        # different work, as when they share prompts and each draws its own completions.
        is_dummy = len(set(self._fingerprints)) < 2 or (self._counted and not self._losses)
        return [] if is_dummy else [(tuple(self._fingerprints), repr(self._losses))]

    @override
    def judge(self, holders: Holders, when: str) -> Finding | None:
        if len(self._fingerprints) > 1:
            self.note_checked("that the ranks' first batches differ")
        (fingerprints, _), ranks = max(holders.items(), key=lambda pair: len(pair[1]), default=(((), ""), []))
        if len(ranks) < 2:
            return None
        evidence = f"{ranks_in_words(ranks)} had the same first {len(fingerprints)} training batches."
        if self._has_stream:
            return Finding(
                self.code,
                evidence,
                "an iterable data set that is not sharded. Lightning cannot shard one, so every rank reads all of it.",
                "in its `__iter__`, keep this rank's share, as in "
                "`itertools.islice(samples, torch.distributed.get_rank(), None, torch.distributed.get_world_size())`. "
                f"If it draws its samples at random, {self.by_opt_in('rank_seeds')}",
            )
        return Finding(
            self.code,
            evidence,
            "the loader was not sharded, because Lightning passed over it or was told not to replace samplers.",
            f"if you switched that off, give the loader a DistributedSampler. Otherwise {self.by_patch('samplers')}",
        )


def fingerprints_of(value: Any) -> list[Any]:
    return [*map(_fingerprint, islice(_parts_of(value, _DEPTH), _PARTS))]


def _parts_of(batch: Any, depth: int) -> Iterator[Any]:
    if torch.is_tensor(batch):
        yield from [batch] * has_checksum(batch)
    elif isinstance(batch, (str, bytes, numbers.Number)) or _is_plain_array(batch):
        yield batch
    elif depth:
        inside = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, (list, tuple)) else None
        for part in getattr(batch, "__dict__", {}).values() if inside is None else inside:
            yield from _parts_of(part, depth - 1)


def _is_plain_array(value: Any) -> bool:
    """Return True for a numpy array of values. The bytes of an array of objects are their addresses."""
    return type(value).__name__ == "ndarray" and not value.dtype.hasobject


def _fingerprint(part: Any) -> Any:
    return checksum(part) if torch.is_tensor(part) else zlib.crc32(part.tobytes()) if hasattr(part, "tobytes") else part


def _counting_on(counted: list[float] | None, parts: list[Any]) -> list[float] | None:
    part = parts[0]
    is_small = (
        part.numel() <= _LONGEST_COUNTER and not part.is_complex() if torch.is_tensor(part) else isinstance(part, int)
    )
    if counted is None or parts[1:] or not is_small:
        return None
    values = counted + torch.as_tensor(part).reshape(-1).tolist()
    return values if all(value == values[0] + n for n, value in enumerate(values)) else None
