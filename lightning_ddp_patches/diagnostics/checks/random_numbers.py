"""Steps or loader workers that draw random numbers, from the same state on several ranks."""

from __future__ import annotations

import mmap
import zlib
from typing import Any, Hashable, Iterable

import torch
from torch.utils.data._utils import fetch

from ...data import loaders
from ...data.random_streams import RandomStreams
from ...fit.fit import Fit
from ...fit.listener import override
from ...patching.messages import ranks_in_words
from ..verdict import Finding, Verdict
from .check import Comparison, Holders

_STREAMS = ("torch", "random", "numpy", "cuda")
_STEPS = 3  # outside an audit
_LOADING = ("loading a batch", "loader workers")


class SameRandomNumbers(Comparison):
    code = "same-random-numbers"

    def __init__(self, fit: Fit, verdict: Verdict) -> None:
        super().__init__(fit, verdict)
        self._streams = RandomStreams(with_cuda=True)
        self._before_step: dict[str, int] = {}
        self._steps = 0
        self._drawn: set[tuple[str, str, int]] = set()  # where, from which stream, and its states around that
        self._of_loading = memoryview(b"")

    @override
    def on_fit_start(self) -> None:
        # Memory that forked workers share with this rank. It has a state for each of _LOADING and _STREAMS.
        self._of_loading = memoryview(mmap.mmap(-1, 4 * len(_LOADING) * len(_STREAMS))).cast("I")
        for fetcher in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher) if self.fit.mode == "audit" else ():
            self.fit.wraps.wrap(fetcher, "fetch", self._fetch)

    @override
    def on_batch_start(self, index: int) -> None:
        self._before_step = self._streams.digests()

    @override
    def on_batch_end(self) -> None:
        used = _used(self._before_step, self._streams.digests())
        self._drawn.update(("training steps", stream, states) for stream, states in used.items())
        self._steps += 1
        if self._steps == _STEPS and self.fit.mode != "audit":
            self.fit.stop_telling(self.on_batch_start, self.on_batch_end)

    def _fetch(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        worker = torch.utils.data.get_worker_info()
        if self.fit.is_evaluating or (worker and worker.id):
            return wrapped(*args, **kwargs)
        streams, before = RandomStreams(), {}
        with self.boundary:
            before = streams.digests()
        batch = wrapped(*args, **kwargs)
        with self.boundary:
            for stream, state in _used(before, streams.digests()).items():
                place = bool(worker) * len(_STREAMS) + _STREAMS.index(stream)
                self._of_loading[place] = self._of_loading[place] or state
        return batch

    @override
    def facts(self) -> Iterable[Hashable]:
        places = [(where, stream) for where in _LOADING for stream in _STREAMS]
        drawn, self._drawn = sorted(self._drawn), set()
        return [*drawn, *((*place, state) for place, state in zip(places, self._of_loading) if state)]

    @override
    def judge(self, holders: Holders, when: str) -> Finding | None:
        contexts = [loader.multiprocessing_context for loader in loaders.loaders_in(self.fit.trainer.train_dataloader)]
        self.note_checked("the global random generators")
        if self.fit.mode == "audit" and any(context and context.get_start_method() != "fork" for context in contexts):
            self.verdict.not_checked[f"{self.code} in workers"] = "random numbers in workers that are not forked"
        same = {fact[:2]: ranks for fact, ranks in holders.items() if len(ranks) > 1}
        if not same:
            return None
        places = "; ".join(f"from {stream} in {where}" for where, stream in sorted(same))
        return Finding(
            self.code,
            f"{ranks_in_words(sorted(same.values(), key=len)[-1])} draw the same random numbers: {places}.",
            "every rank has the same seed, so the ranks' noise, dropout masks or augmentations are the same.",
            self.by_opt_in("rank_seeds"),
            patch="rank_seeds",
        )


def _used(before: dict[str, int], after: dict[str, int]) -> dict[str, int]:
    """Return a digest of both states of each stream that has moved. Ranks that draw different amounts then differ."""
    return {
        name: zlib.crc32(repr((state, after[name])).encode()) for name, state in before.items() if after[name] != state
    }
