"""Puts a function between each release's training epoch and its batches."""

from __future__ import annotations

from typing import Any, Callable, Iterator, NamedTuple, Optional

from ...fit.fit import Fit, lineage
from ...patching.wrapping import Wraps
from ...releases.loops import Feed


class Fetched(NamedTuple):
    item: Any  # a batch, in the form that the loop takes it
    is_last: bool


Fetch = Callable[[], Optional[Fetched]]  # None when the epoch has no more


class BatchFeed:
    def __init__(self, fit: Fit, for_each_epoch: Callable[[Fetch, int], Fetch | None]) -> None:
        """`for_each_epoch` gets stock's way to fetch and the first batch's index, and may return another way."""
        self._fit, self._for_each_epoch = fit, for_each_epoch
        self._of_fetcher = Wraps()

    def start(self) -> None:
        self._fit.wrap(self._fit.internals.loop.feed, self._feed)
        self._fit.cleanup.callback(lambda: self._of_fetcher.undo())

    def _feed(self, wrapped: Any, loop: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result, internals = wrapped(*args, **kwargs), self._fit.internals.loop
        first = self._fit.find(internals.batches_begun) if internals.batches_begun else 0
        if internals.feed_kind is Feed.RETURNED:
            return self._numbered(result, first)
        if not args or "DataLoaderIter" in lineage(args[0]):  # the step fetches for itself
            return result
        if internals.feed_kind is Feed.STORED:
            loop._dataloader_iter = self._numbered(loop._dataloader_iter, first)
        else:
            self._intercept(args[0], first)
        return result

    def _numbered(self, stock: Iterator[Any], first: int) -> Iterator[Any]:
        refusals = []

        def fetch() -> Fetched | None:
            try:
                return Fetched(*next(stock)[1])
            except StopIteration:
                return None
            except RuntimeError as error:  # how 1.0 to 1.2 meet an empty loader
                if not isinstance(error.__cause__, StopIteration):
                    raise
                refusals.append(error)
                return None

        def numbered(ours: Fetch) -> Iterator[Any]:
            index = first - 1
            fetched = ours()
            while fetched is not None:
                index += 1
                yield index, tuple(fetched)
                fetched = ours()
            if refusals and index < first:
                raise refusals[0]

        ours = self._for_each_epoch(fetch, first)
        return numbered(ours) if ours else stock

    def _intercept(self, fetcher: Any, first: int) -> None:
        self._of_fetcher.undo()
        self._of_fetcher, stock_next = Wraps(), type(fetcher).__next__

        def fetch() -> Fetched | None:
            try:
                return Fetched(stock_next(fetcher), fetcher.done)
            except StopIteration:
                return None

        ours = self._for_each_epoch(fetch, first)

        def next_batch(*_: Any) -> Any:
            fetched = ours() if ours else None
            if fetched is None:
                raise StopIteration
            fetcher.done = fetched.is_last
            return fetched.item

        if ours:
            self._of_fetcher.wrap_in_class(fetcher, "__next__", next_batch)
