"""Takes over each DDP wrapper that a fit trains with, and says so."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from ..gradients.eligibility import why_left_stock
from ..gradients.takeover import CannotTakeOver, Takeover
from ..patching.messages import PREFIX, complain
from .driver import LightningDriver
from .fit import Fit
from .lockstep import Lockstep


class Repair:
    """Emits "takeover" with the driver. It waits for a batch, so that users' set-up hooks have run."""

    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._wrapper: Any = self  # not yet seen
        self._takeover: Takeover | None = None
        self._first_step = fit.trainer.global_step
        self._announced: str | None = None
        fit.on("on_train_batch_start", self._follow_wrapper)
        fit.on("synchronising_backward", self._check_that_batches_are_heard)
        fit.cleanup.callback(self._retire)
        Lockstep(fit)

    def _follow_wrapper(self, *_: Any) -> None:
        wrapper = self._fit.wrapper
        if wrapper is self._wrapper:
            return
        self._retire()
        self._wrapper = wrapper
        reason = self._obstacle()
        if reason is None:
            try:
                self._takeover = Takeover(wrapper, self._on_conflict, fixed_set=not self._fit.tolerates_unused)
            except CannotTakeOver as error:
                reason = str(error)
            else:
                self._fit.emit("takeover", LightningDriver(self._fit, self._takeover))
        self._announce(reason)

    def _check_that_batches_are_heard(self) -> None:
        if self._announced is None and self._fit.trainer.global_step > self._first_step:
            reason = "this training loop does not call on_train_batch_start"
            self._announce(reason)
            complain(f"unable to apply: {reason}.", fatal=self._fit.mode != "on")

    def _obstacle(self) -> str | None:
        fit, wrapper = self._fit, self._wrapper
        if fit.mode == "audit":
            return "audit mode repairs nothing"
        # Lightning 1.0 and 1.1 have a `forward` of their own, which we know.
        legacy = getattr(
            sys.modules.get(f"{fit.package}.overrides.data_parallel"), "LightningDistributedDataParallel", None
        )
        reason = fit.why_foreign() or why_left_stock(wrapper, [legacy.forward] if legacy else [])
        if reason:
            return reason
        if not (fit.repairs_automatic if fit.is_automatic else fit.repairs_manual):
            return f"{'automatic' if fit.is_automatic else 'manual'}_backward is not applied"
        if not fit.tolerates_unused and not wrapper.find_unused_parameters:
            return "find_unused_parameters is False and rebuild_buckets is not applied"
        if isinstance(wrapper.reducer, Takeover) and wrapper.reducer.is_active:
            return "patch_ddp drives this wrapper"
        return None

    def _announce(self, reason: str | None) -> None:
        line = (
            f"gradients are left to stock Lightning: {reason}" if reason else f"active: {', '.join(self._fit.patches)}"
        )
        if line != self._announced:
            self._announced = line
            importlib.import_module(f"{self._fit.package}.utilities").rank_zero_info(PREFIX + line)

    def _on_conflict(self, reason: str) -> None:
        complain(f"from here on gradients are left to stock Lightning: {reason}.", fatal=False)

    def _retire(self) -> None:
        if self._takeover:
            self._takeover.retire()
        self._takeover = None
