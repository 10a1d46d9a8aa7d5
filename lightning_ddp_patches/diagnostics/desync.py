"""Ranks that seem out of step. A sound job can look so, so these are warnings. The proof is left to the board."""

from __future__ import annotations

from ..fit.fit import Fit
from ..fit.listener import FitListener, override
from ..gradients.engines.engine import Averaged
from ..patching.messages import ranks_in_words, warn
from ..ranks.collectives import Alike
from ..ranks.masks import members_of


class DesyncDetector(FitListener):
    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._lengths: dict[int, int] = {}  # of this epoch: masks of ranks, by their number of batches
        self._lengths_as_heard: Alike | None = None
        self._is_done_with_lengths = False
        self._compares_steps = True
        self._has_accumulated = False

    @override
    def on_backward_start(self, is_local: bool) -> None:
        self._has_accumulated |= is_local

    @override
    def on_bare_backward(self, slots: list[int], is_local: bool) -> None:
        self._has_accumulated |= is_local

    @override
    def on_gradients_averaged(self, averaged: Averaged) -> None:
        # Ranks that part within an epoch have different lengths on purpose.
        self._is_done_with_lengths |= not averaged.same_step
        if averaged.epoch_length != self._lengths_as_heard:
            coordinator, self._lengths_as_heard = self._fit.coordinator, averaged.epoch_length
            are_alike = averaged.epoch_length.is_unanimous
            self._lengths = {} if are_alike else coordinator.group_ranks(coordinator.epoch_length)
        if self._compares_steps and not averaged.same_step and not averaged.same_gradients:
            self._compares_steps = False
            self._report_steps()

    @override
    def on_batch_start(self, index: int) -> None:
        coordinator = self._fit.coordinator
        if not self._lengths or self._is_done_with_lengths or not 0 < min(self._lengths) <= index:
            return
        self._is_done_with_lengths = True
        if coordinator.rank == members_of(self._lengths[max(self._lengths)])[0]:
            counts = "; ".join(
                f"{ranks_in_words(members_of(ranks))}: {n}" for n, ranks in sorted(self._lengths.items())
            )
            warn(
                f"the ranks' training loaders differ in length ({counts} batches), so step {index} of epoch "
                f"{coordinator.step.epoch} does not exist on every rank. Unless max_steps ends the fit on all ranks "
                "together, give each the same number of batches, with a DistributedSampler or limit_train_batches."
            )

    def _report_steps(self) -> None:
        """One backward has met another of a different step, and with other parameters."""
        coordinator = self._fit.coordinator
        # Ranks that accumulate to a budget of their own, or whose epochs end apart, are meant to drift.
        may_drift = self._has_accumulated or self._fit.is_automatic or bool(self._lengths)
        steps = coordinator.group_ranks((may_drift, coordinator.step))
        if coordinator.rank == 0 and not any(may_drift for may_drift, _ in steps):
            places = "; ".join(
                f"{ranks_in_words(members_of(ranks))}{step}" for (_, step), ranks in sorted(steps.items())
            )
            warn(
                "the ranks seem to be out of step: backwards that reach different parameters were averaged "
                f"({places}). If a rank has no loss for a backward, give it torch.zeros((), requires_grad=True)."
            )
