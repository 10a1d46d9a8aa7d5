"""Buffers that differ right after DDP has broadcast them. Between two broadcasts they may, as batch norm's do."""

from __future__ import annotations

from typing import Any, Callable, Hashable, Iterable

from ...fit.fit import Fit
from ...fit.listener import override
from ...patching.messages import first_few
from ...patching.wrapping import Wraps
from ...releases.pytorch import name_of_buffer_broadcast, never_compiled
from ...tensors.checksum import checksum, has_checksum
from ...tensors.parameters import ignored_by
from ..verdict import Finding, Verdict
from .check import Comparison, Holders, differing, who_differs


class BuffersDiffer(Comparison):
    code = "buffers-differ"

    def __init__(self, fit: Fit, verdict: Verdict, is_due: Callable[[], bool]) -> None:
        """`is_due` if the guard looks after the coming optimizer step."""
        super().__init__(fit, verdict)
        self._is_due = is_due
        self._sums: dict[str, int] = {}
        self._wraps: Wraps | None = None

    @override
    def on_fit_start(self) -> None:
        self.fit.cleanup.callback(self.on_batch_end)

    @override
    def on_batch_start(self, index: int) -> None:
        wrapper = self.fit.wrapper if self._is_due() else None
        if wrapper is None or self._sums or self._wraps or next(wrapper.module.buffers(), None) is None:
            return
        self.note_not_checked("the buffers, which DDP did not broadcast")
        if wrapper.broadcast_buffers and not hasattr(wrapper, "buffer_hook"):
            self._wraps = Wraps()
            self._wraps.wrap(wrapper, name_of_buffer_broadcast(wrapper), never_compiled(self._broadcast))

    @override
    def on_batch_end(self) -> None:
        if self._wraps:
            self._wraps.undo()
        self._wraps = None

    def _broadcast(self, wrapped: Any, wrapper: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = wrapped(*args, **kwargs)
        with self.boundary:
            self._note(wrapper)
        return result

    def _note(self, wrapper: Any) -> None:
        ignored = ignored_by(wrapper)
        left_out = {id(each) for name, each in wrapper.module.named_buffers() if name in ignored}
        named = [(name, each) for name, each in self.fit.module.named_buffers() if id(each) not in left_out]
        self._sums = self._sums or {name: checksum(each) for name, each in named if has_checksum(each)}

    @override
    def facts(self) -> Iterable[Hashable]:
        sums, self._sums = self._sums, {}
        return sums.items()

    @override
    def judge(self, holders: Holders, when: str) -> Finding | None:
        if holders:
            self.note_checked("the buffers, after their broadcast")
        found = differing(holders)
        if not found:
            return None
        return Finding(
            self.code,
            f"buffers still differed after DDP's broadcast, as seen {when}: {who_differs(found.values())} in "
            f"{first_few(list(found))}.",
            "the buffer was assigned or registered anew after DDP was built, and DDP still broadcasts the old tensor.",
            "change it in place, as in `self.scale.copy_(value)`. DDP then gives every rank rank 0's.",
        )
