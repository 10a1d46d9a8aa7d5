"""A rank that stops by itself leaves the others waiting for its gradients.

Its `should_stop` travels in the notice. If every rank has set it, they stop at once, as on stock. If not, the others
hear of it after their next batch, so this rank runs that batch too. Only Lightning's loop is kept from seeing the flag
meanwhile: it is set again before any hook runs.
"""

from __future__ import annotations

import sys
from typing import Any

from ..fit.fit import Fit
from ..fit.listener import override
from ..fit.notice import Notice
from ..fit.patch import Patch
from ..patching.targets import Target
from ..patching.versions import Releases
from ..patching.wrapping import Wraps
from ..ranks.notices import Notices
from ..releases.lightning import Internals, fit_targets

_END_EPOCH = -1  # from the module's `on_train_batch_start`


class StopTogether(Patch):
    name = "stop_together"
    repairs = "a rank that stops alone"
    releases = Releases("1.0")

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._is_put_off = False
        self._requests: Notices | None = None  # to end the epoch
        self._is_request_unheard = self._has_run_a_batch = False

    @staticmethod
    @override
    def targets(internals: Internals) -> list[Target]:
        failure = internals.loop.saves_after_failure
        return [*fit_targets(internals), *([failure.base] if failure else [])]

    @override
    def on_fit_start(self) -> None:
        fit = self.fit
        if fit.internals.loop.saves_after_failure:
            fit.wrap(fit.internals.loop.saves_after_failure, self._checkpoint)
        code = getattr(fit.module.on_train_batch_start, "__code__", None)
        may_end_epochs = fit.is_automatic and code is not None and _END_EPOCH in code.co_consts
        if fit.ranks.are_equal(may_end_epochs) and may_end_epochs:
            self._requests = Notices(fit.ranks, 1)
            fit.wraps.wrap(fit.module, "on_train_batch_start", self._batch_start)

    @override
    def on_notice_due(self, notice: Notice) -> None:
        if self.fit.trainer.should_stop and self.fit.in_lockstep:
            notice.should_stop = notice.waits = True

    @override
    def on_notice_unheard(self) -> None:
        if self.fit.trainer.should_stop and self.fit.in_lockstep:
            self._is_put_off, self.fit.trainer.should_stop = True, False

    @override
    def on_batch_start(self, index: int) -> None:
        if self._is_put_off:
            self._is_put_off, self.fit.trainer.should_stop = False, True

    @override
    def on_notice(self, highest: Notice, lowest: Notice) -> None:
        if not highest.should_stop:
            return
        if not (lowest.should_stop or self.fit.trainer.should_stop or self._is_put_off):
            self.note_change(
                f"only some ranks set should_stop in epoch {self.fit.epoch}. Stock would have hung. All stopped"
            )
        self._is_put_off, self.fit.trainer.should_stop = False, True

    @override
    def on_train_end(self) -> None:
        self.on_batch_start(0)

    @override
    def on_batches_due(self) -> None:
        self._is_request_unheard = False

    def _batch_start(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A return of -1 ends the epoch before the batch, so it cannot wait for the notice after it."""
        response, requests = wrapped(*args, **kwargs), self._requests
        # The first batch shows whether the job has a way of its own.
        has_run_a_batch, self._has_run_a_batch = self._has_run_a_batch, True
        if not (requests and has_run_a_batch and self.fit.can_meet):
            return response
        if self._is_request_unheard and requests.read()[0] == [True]:
            self.note_change(f"only some ranks ended epoch {self.fit.epoch}. Stock would have hung. All did", "epoch")
            return _END_EPOCH
        is_request = isinstance(response, int) and response == _END_EPOCH
        requests.send([is_request])
        self._is_request_unheard = True
        if is_request and requests.read()[1] != [True]:
            return None
        return response

    def _checkpoint(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A rank that has raised saves a last checkpoint, whose collectives the other ranks may never join."""
        fit = self.fit
        if not fit.is_interrupted or sys.exc_info()[0] in (None, KeyboardInterrupt):
            return wrapped(*args, **kwargs)
        with Wraps() as wraps:
            for name in ("barrier", "broadcast", "reduce"):
                if hasattr(fit.find(fit.internals.strategy), name):
                    wraps.wrap(fit.find(fit.internals.strategy), name, _alone)
            return wrapped(*args, **kwargs)


def _alone(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else None
