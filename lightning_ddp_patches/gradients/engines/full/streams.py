"""Orders the packing of a bucket after the CUDA streams that wrote its gradients."""

from __future__ import annotations

from typing import Any, Callable


class GradientStreams:
    """An accumulator runs on the stream on which it was made, so its first gradient shows that for good."""

    def __init__(self, current_stream: Callable[[], Any]) -> None:
        self._current_stream = current_stream
        self._streams: list[Any] = []
        self._seen: set[int] = set()

    def note(self, slot: int) -> None:
        """Called from the accumulator's hook."""
        if slot not in self._seen:
            self._seen.add(slot)
            stream = self._current_stream()
            if stream not in self._streams:
                self._streams.append(stream)

    def forget_accumulators(self) -> None:
        self._seen.clear()

    def wait(self) -> None:
        """Make the current stream wait for the others. The host does not wait."""
        current = self._current_stream()
        for stream in self._streams:
            if stream != current:
                current.wait_stream(stream)
