"""Buffers that differ right after DDP's broadcast. An audit also names those that each rank updates by itself."""

from __future__ import annotations

from typing import Any, Callable, Hashable, Iterable

from ...fit.fit import Fit
from ...fit.listener import override
from ...gradients.buffers import is_cache
from ...gradients.parameters import ignored_by
from ...patching.messages import first_few
from ...patching.wrapping import Wraps
from ...ranks.checksum import checksum, has_checksum
from ...releases.pytorch import broadcasts_buffers, name_of_buffer_broadcast, never_compiled
from ..verdict import Finding, Verdict
from .check import Comparison, Holders, differing, who_differs

_BROADCAST, _UPDATED = "broadcast", "updated"
_OF_BATCH_NORM = ("running_mean", "running_var", "num_batches_tracked")
_ALL_REDUCE = "call `torch.distributed.all_reduce` or `all_gather` on the batch's statistics before the update."


class BuffersDiffer(Comparison):
    code = "buffers-differ"

    def __init__(self, fit: Fit, verdict: Verdict, is_due: Callable[[], bool]) -> None:
        """`is_due` returns True if the guard looks after the coming optimizer step."""
        super().__init__(fit, verdict)
        self._is_due = is_due
        self._after_broadcast: dict[Any, int] = {}  # checksums by name and shape, since the last look
        self._before_steps: dict[Any, int] | None = None  # in an audit: after the last broadcast, or at the start
        self._wraps: Wraps | None = None

    @override
    def on_train_start(self) -> None:
        self.fit.cleanup.callback(self.on_batch_end)
        if self.fit.wrapper is not None and next(self.fit.module.buffers(), None) is None and self.fit.mode != "audit":
            self.fit.stop_telling(self.on_batch_start, self.on_batch_end)

    @override
    def on_batch_start(self, index: int) -> None:
        wrapper = self.fit.wrapper if self._is_due() else None
        if wrapper is None or self._wraps or next(wrapper.module.buffers(), None) is None:
            return
        self.note_not_checked("the buffers, which DDP did not broadcast")
        if self._before_steps is None and self.fit.mode == "audit":
            self._before_steps = self._checksums()
        if broadcasts_buffers(wrapper) and not hasattr(wrapper, "buffer_hook"):
            self._wraps = Wraps()
            self._wraps.wrap(wrapper, name_of_buffer_broadcast(wrapper), never_compiled(self._broadcast))

    @override
    def on_batch_end(self) -> None:
        if self._wraps:
            self._wraps.undo()
        self._wraps = None

    def _broadcast(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = wrapped(*args, **kwargs)
        with self.boundary:
            self._after_broadcast = self._checksums()
            if self._before_steps is not None:
                self._before_steps = self._after_broadcast
        return result

    def _checksums(self) -> dict[Any, int]:
        wrapper = self.fit.wrapper
        ignored = {id(buffer) for name, buffer in wrapper.module.named_buffers() if name in ignored_by(wrapper)}
        return {
            (name, tuple(buffer.shape)): checksum(buffer)
            for name, buffer in self.fit.module.named_buffers()
            if id(buffer) not in ignored and has_checksum(buffer) and not is_cache(wrapper, buffer)
        }

    @override
    def facts(self) -> Iterable[Hashable]:
        after_broadcast, self._after_broadcast = self._after_broadcast, {}
        yield from (((_BROADCAST, *key), number) for key, number in after_broadcast.items())
        for key, number in self._checksums().items() if self._before_steps else ():
            if (self._before_steps or {}).get(key, number) != number and not key[0].endswith(_OF_BATCH_NORM):
                yield (_UPDATED, *key), number

    @override
    def judge(self, holders: Holders, when: str) -> Finding | None:
        if holders:
            self.note_checked("the buffers")
        found = differing(holders)
        still = {name: pairs for (kind, name, _), pairs in found.items() if kind == _BROADCAST}
        updated = {name: pairs for (kind, name, _), pairs in found.items() if kind == _UPDATED}
        who = f"{who_differs((still or updated).values())} in {first_few(list(still or updated))}" if found else ""
        if still:
            return Finding(
                self.code,
                f"buffers still differed after DDP's broadcast, as seen {when}: {who}.",
                "the buffer was assigned or registered anew after DDP was built, and DDP still broadcasts the old one.",
                "change it in place, as in `self.scale.copy_(value)`. DDP then gives every rank rank 0's.",
            )
        if updated and broadcasts_buffers(self.fit.wrapper):
            return Finding(
                self.code,
                f"the ranks update buffers from their own batches, and DDP then overwrites all with rank 0's: {who}.",
                "a codebook or another moving average, which so learns from rank 0's batches alone.",
                _ALL_REDUCE,
            )
        if updated and when.startswith("at the end of training"):
            cause = "a memory bank that each rank fills from its own batches. A checkpoint has only rank 0's."
            return Finding(self.code, f"buffers differ {when}: {who}.", cause, _ALL_REDUCE)
        return None
