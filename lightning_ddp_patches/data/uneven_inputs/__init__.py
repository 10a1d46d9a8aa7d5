"""A rank whose loader ends first leaves the epoch, and the others wait for its gradients for ever.

We keep it in Lightning's loop, on copies of its last batch, with a `training_step` that stands by. So it
counts as zero in each backward, and meets the others in every validation, checkpoint and scheduler step.
`epoch.py` finds where the epoch ends, `stand_in.py` takes the step's place, and `hand_over.py` makes up for
what a manual step would have done.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from ...fit.fit import Fit
from ...fit.listener import override
from ...fit.patch import Patch
from ...patching.messages import warn
from ...patching.targets import Target
from ...patching.versions import Releases
from ...releases.lightning import Internals, fit_targets
from .batch_feed import BatchFeed, Fetch
from .epoch import UnevenEpoch
from .hand_over import HandOver
from .stand_in import DataReach, StandIn, cleared_gradients

if TYPE_CHECKING:
    from ...gradients.engines.engine import Averaged

_IDLE_SHARE_TO_WARN = 0.1


class UnevenInputs(Patch):
    name = "uneven_inputs"
    repairs = "shards of different lengths"
    releases = Releases("1.0")
    needs_one_of = ("skipped_batch",)

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._epoch: UnevenEpoch | None = None
        self._epochs = 0
        self._hears_hooks = False  # a fork's loop may go around them
        self._stand_in, self._hand_over = StandIn(fit), HandOver(fit)
        self._has_warned = False
        self._has_kept_local = False  # its last backward

    @staticmethod
    @override
    def targets(internals: Internals) -> list[Target]:
        loop = internals.loop
        return [*fit_targets(internals), loop.feed.base, loop.epoch_done.base, loop.module_hooks]

    @override
    def on_fit_start(self) -> None:
        BatchFeed(self.fit, self._begin_epoch).start()
        self.fit.cleanup.callback(self._end_epoch)

    @override
    def on_train_start(self) -> None:
        self._hears_hooks = True

    @override
    def on_backward_start(self, is_local: bool) -> None:
        epoch, self._has_kept_local = self._epoch, is_local
        if epoch and epoch.is_uneven and not self.fit.is_automatic and self.fit.driver:
            progress, parameters = self.fit.coordinator.progress, self.fit.driver.engine.index.parameters
            reach = progress.data_reach or DataReach(0, -1)
            cleared = cleared_gradients({slot: each.grad for slot, each in parameters.items()})
            progress.data_reach = reach._replace(cleared=cleared | (reach.cleared or 0))

    @override
    def on_bare_backward(self, slots: list[int], is_local: bool) -> None:
        self._has_kept_local = is_local

    @override
    def on_gradients_averaged(self, averaged: Averaged) -> None:
        epoch, progress = self._epoch, self.fit.coordinator.progress
        if epoch and averaged.bulletin.uneven_epoch == epoch.number:
            epoch.note_uneven()
            progress.data_reach = progress.data_reach and progress.data_reach._replace(cleared=None)

    @override
    def on_optimizer_stepped(self, optimizer: Any) -> None:
        driver = self.fit.driver
        if driver and not driver.engine.index.ever_averaged and self._has_kept_local:
            self.fit.in_lockstep = False  # each rank trains by itself, as in local SGD, so none waits for another
        self._hand_over.note_step(optimizer)
        self._stand_in.note_step(optimizer)

    @override
    def on_batch_end(self) -> None:
        epoch = self._epoch
        if epoch and epoch.is_uneven and self.fit.in_lockstep:
            self._hand_over.run(self._stand_in.is_idle, epoch.is_ending)
        self._hand_over.forget_steps()

    @override
    def on_epoch_done(self) -> None:
        epoch = self._epoch
        if epoch and epoch.is_uneven and not self._has_warned:
            self._warn_of_idling(epoch)
        self._end_epoch()

    def _begin_epoch(self, fetch: Fetch, first_index: int) -> Fetch:
        self._end_epoch()
        self._epochs += 1
        if not (self._hears_hooks and self.fit.in_lockstep and self.fit.can_talk):
            return fetch
        self._epoch = UnevenEpoch(self.fit, self._epochs, fetch, first_index, self._stand_in, self._hand_over.watch)
        return self._epoch.fetch

    def _end_epoch(self) -> None:
        if self._epoch:
            self._epoch.close()
        self._epoch = None
        self._stand_in.stop()
        self._hand_over.reset()

    def _warn_of_idling(self, epoch: UnevenEpoch) -> None:
        rank, real = min(epoch.real_batches.items(), key=lambda each: each[::-1], default=(0, math.inf))
        self._has_warned = epoch.count - real > _IDLE_SHARE_TO_WARN * epoch.count
        if self._has_warned and self.fit.coordinator.rank == 0:
            warn(
                f"rank {rank} had data for {real} of this epoch's {epoch.count} batches, and stood by for the rest. "
                "It counts as zero there, so those steps are smaller. Shards of equal length would train faster."
            )
