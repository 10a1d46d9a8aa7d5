"""A rank whose loader ends first leaves the epoch, and the others wait for its gradients for ever.

We even the shards out at the loader: such a rank gets its last batch again until the longest shard ends, and counts as
zero. So every rank runs the same loop, with the same hooks, validations and checkpoints. `epoch.py` fetches the
batches, and `standing_by.py` makes a repeated one count for nothing.
"""

from __future__ import annotations

import contextlib
import math

from ...fit.fit import Fit
from ...fit.listener import override
from ...fit.lockstep import NO_LENGTH
from ...fit.notice import Notice
from ...fit.patch import Patch
from ...patching.messages import warn
from ...patching.versions import Releases
from ...patching.wrapping import Wraps
from ...ranks.notices import Notices
from ...releases.lightning import Internals
from .. import loaders
from ..loader_requests import changed
from .batch_feed import BatchFeed, Fetch
from .epoch import EvenEpoch
from .estimate import estimate_from_longest_shard
from .standing_by import StandingBy

_IDLE_SHARE_TO_WARN = 0.1


class UnevenInputs(Patch):
    name = "uneven_inputs"
    repairs = "shards of different lengths"
    releases = Releases("1.0")
    needs_one_of = ("skipped_batch",)

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._counts: tuple[float, float] | None = None  # the shortest and the longest, if this epoch is evened out
        self._has_stream = self._has_warned = False
        self._own_count, self._batches_run = math.inf, 0
        self._epoch: EvenEpoch | None = None
        self._for_this_epoch = contextlib.ExitStack()

    @staticmethod
    @override
    def install(package: str, internals: Internals, wraps: Wraps) -> None:
        estimate_from_longest_shard(package, internals, wraps)

    @override
    def on_fit_start(self) -> None:
        BatchFeed(self.fit, self._fetch_for_epoch).start()
        self.fit.cleanup.enter_context(self._for_this_epoch)

    @override
    def on_epoch_notice_due(self, notice: Notice) -> None:
        trainer = self.fit.trainer
        notice.has_stream = any(map(loaders.is_stream, loaders.loaders_in(trainer.train_dataloader)))
        interval = trainer.val_check_batch or 0
        notice.validation_interval = 0 if interval == math.inf else int(interval)
        begun = self.fit.internals.loop.batches_begun
        notice.first_batch = self.fit.find(begun) if begun else 0

    @override
    def on_epoch_notice(self, highest: Notice, lowest: Notice) -> None:
        fit, trainer = self.fit, self.fit.trainer
        self._has_stream = lowest.batch_count == NO_LENGTH or bool(highest.has_stream)
        lengths_differ = highest.batch_count != lowest.batch_count
        if not (fit.in_lockstep and fit.repairs_gradients and (self._has_stream or lengths_differ)):
            return
        self._own_count = trainer.num_training_batches
        longest = math.inf if lowest.batch_count == NO_LENGTH else highest.batch_count
        self._counts = lowest.batch_count, longest
        if lengths_differ:
            self._for_this_epoch.enter_context(changed(trainer, fit.internals.loop.batch_count, longest))
        if lengths_differ and highest.first_batch != lowest.first_batch:
            self._resume_at(highest.first_batch)
        if lowest.validation_interval not in (0, highest.validation_interval):
            self._for_this_epoch.enter_context(changed(trainer, "val_check_batch", highest.validation_interval))

    def _resume_at(self, index: int) -> None:
        """From 2.5, a rank whose shard ended before the checkpoint's batch goes back to batch 0. Undo that."""
        progress = self.fit.trainer.fit_loop.epoch_loop.batch_progress.current
        progress.ready = progress.started = progress.processed = progress.completed = index

    def _fetch_for_epoch(self, stock: Fetch, first_index: int) -> Fetch | None:
        if self._counts is None:
            return None
        fit = self.fit
        standing_by = self._for_this_epoch.enter_context(StandingBy(fit))
        notices = Notices(fit.ranks, EvenEpoch.FIELDS_OF_NOTICE) if self._has_stream else None
        self._epoch = EvenEpoch(fit, stock, first_index, self._own_count, self._counts, notices, standing_by)
        return self._epoch.fetch

    @override
    def on_batch_end(self) -> None:
        if self._epoch:
            self._batches_run = self._epoch.count  # a hook may end the epoch after a fetch
        if self._epoch and not self.fit.in_lockstep:  # the first step has shown that the job has a way of its own
            self._for_this_epoch.close()

    @override
    def on_batches_done(self) -> None:
        if not self.fit.is_evaluating:
            self.fit.has_run_out = False

    @override
    def on_epoch_done(self) -> None:
        epoch, self._epoch, self._counts = self._epoch, None, None
        self._for_this_epoch.close()
        if epoch and self.fit.in_lockstep and epoch.shortest < (1 - _IDLE_SHARE_TO_WARN) * self._batches_run:
            self._warn_of_idling(epoch)

    def _warn_of_idling(self, epoch: EvenEpoch) -> None:
        if self.fit.ranks.rank == 0 and not self._has_warned:
            self._has_warned = True
            warn(
                f"a rank had data for {epoch.shortest} of this epoch's {self._batches_run} batches, and stood by for "
                "the rest. It counts as zero there, so those steps are smaller. Even shards would train faster."
            )
