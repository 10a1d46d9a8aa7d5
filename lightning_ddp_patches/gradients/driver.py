"""Which backwards synchronise under Lightning: its own. Any other may be one rank's private business."""

from __future__ import annotations

import threading
from typing import Any

import torch

from ..fit.fit import Fit, is_lightnings
from ..fit.listener import override
from ..patching.wrapping import Wraps
from ..releases.pytorch import STOCK_POSTPONES_LOCAL_GRADIENTS, never_compiled
from .engines.autograd_hook import Driver
from .engines.driven_wrapper import DrivenWrapper, LastForward
from .engines.engine import Averaged, Evidence, SyncRule


def evidence_in(fit: Fit) -> Evidence | None:
    """For the full engine, in what all ranks see alike."""
    if fit.wants_full_engine:
        return Evidence.SETTING
    if not fit.is_automatic:
        return Evidence.MANUAL_OPTIMIZATION
    return Evidence.SEVERAL_NETWORKS if len(fit.trainer.optimizers) > 1 else None


class LightningDriver(Driver):
    def __init__(self, fit: Fit, driven: DrivenWrapper) -> None:
        super().__init__(driven)
        self._fit, self._wrapper = fit, driven.wrapper
        self._wraps = Wraps()
        self._is_automatic = fit.is_automatic  # in this step
        # Lightning's own hook runs one backward, so even one that shows no parameter has its partners.
        has_own_hook = not is_lightnings(fit.module.backward, fit.package)
        self._automatic_rule = SyncRule.IF_REACHED_AND_DUE if has_own_hook else SyncRule.ALWAYS
        self._scope: tuple[int, SyncRule] | None = None  # thread and rule, inside Lightning's backward
        self._awaits_backward = False  # the loop's step has begun, and Lightning's backward is still to come
        self._backwards_settled = 0  # averaged, or under manual optimization found to be empty
        self._has_run_backward = False  # in this scope

    @override
    def start(self) -> None:
        super().start()
        fit = self._fit
        if STOCK_POSTPONES_LOCAL_GRADIENTS:
            self.engine.local.postpones = self._is_toggled_off
        fit.wrap(fit.internals.training_step, self._training_step, self._wraps)
        # The outer one covers a strategy that goes around its precision plugin.
        for backward in {fit.internals.backward, fit.internals.inner_backward}:
            fit.wrap(backward, never_compiled(self._backward), self._wraps)
        self._wraps.wrap(fit.trainer, "save_checkpoint", self._save_checkpoint)
        fit.driver = self

    @override
    def stop(self) -> None:
        self._fit.driver = self.engine.local.postpones = None
        self._wraps.undo()
        super().stop()

    @override
    def sync_rule(self) -> SyncRule:
        if self._scope is not None:
            thread, rule = self._scope
            return rule if thread == threading.get_ident() else SyncRule.NEVER
        # A user who calls the wrapper directly, say for a second pass in `optimizer_step`, gets an
        # average from stock, and so must get one from us.
        is_direct = self.driven.last_forward is LastForward.ARMED and not self._awaits_backward
        return SyncRule.IF_REACHED if is_direct else SyncRule.NEVER

    @override
    def after_synchronising(self, averaged: Averaged) -> None:
        self._backwards_settled += 1
        if self._scope and self._is_automatic:  # any further one in the module's hook may be this rank's own
            self._scope = (self._scope[0], SyncRule.IF_REACHED)
        self.driven.disarm()
        self._fit.tell.on_gradients_averaged(averaged)

    @override
    def after_local_backward(self, slots: list[int]) -> None:
        self._has_run_backward = True
        if self._is_automatic:
            return
        if self._scope is None:
            if slots or self._awaits_backward:
                self._fit.tell.on_bare_backward(slots, not self._wrapper.require_backward_grad_sync)
        elif self.sync_rule() is not SyncRule.NEVER:
            self._backwards_settled += 1
            self._fit.tell.on_empty_backward()

    def _choose_engine(self) -> None:
        """A module may change its kind of optimization, and a trainer its optimizers."""
        evidence, self._is_automatic = evidence_in(self._fit), self._fit.is_automatic
        self.driven.keeps_graphs = evidence is not None
        if evidence:
            self.driven.use_full_engine(evidence)

    def leave_scope(self) -> None:
        """The hooks between the outer and the inner backward may run a backward of one rank's own."""
        self._scope = None

    def end_batch(self) -> None:
        self._awaits_backward = False
        self.driven.disarm()

    def _training_step(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._fit.module._current_fx_name != "training_step":  # the user's call, not the loop's
            return wrapped(*args, **kwargs)
        self._choose_engine()
        self._fit.tell.on_training_step()
        self._awaits_backward, settled = True, self._backwards_settled
        progress = self._fit.coordinator.progress
        progress.is_before_step, progress.is_in_step = False, True
        try:
            output = wrapped(*args, **kwargs)
        finally:
            progress.is_in_step = False
        if not self._is_automatic:
            self._awaits_backward = False
            if self._backwards_settled != settled:  # 1.0 and 1.1 arm after a manual step too
                self.driven.disarm()
        return output

    def _backward(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._scope is not None:
            return wrapped(*args, **kwargs)
        if self._is_automatic:  # as on stock, `forward` has decided
            rule = self._automatic_rule if self.driven.last_forward is LastForward.ARMED else SyncRule.NEVER
        else:
            rule = SyncRule.IF_REACHED_OR_PLACEHOLDER if self._wrapper.require_backward_grad_sync else SyncRule.NEVER
        settled = self._backwards_settled
        self._scope, self._has_run_backward = (threading.get_ident(), rule), False
        try:
            result = wrapped(*args, **kwargs)
        finally:
            self._scope = None
        # The loss may have reached no parameter on this rank, or the module's `backward` hook swallowed an error.
        engine = self.driven.engine
        if rule is not SyncRule.NEVER and engine and (self._backwards_settled == settled or engine.is_suspended):
            self._flush_for_hook()
        self._awaits_backward &= not self._is_automatic
        return result

    def _flush_for_hook(self) -> None:
        # A hook that ran no backward may have left it for later, when stock would still average it.
        was_put_off = not self._has_run_backward and not self.engine.local.slots()
        last_forward = self.driven.last_forward if was_put_off else LastForward.NONE
        self.flush()
        self.driven.last_forward = last_forward

    def _save_checkpoint(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._fit.is_interrupted:  # then the other ranks may be gone
            self.engine.check()
        return wrapped(*args, **kwargs)

    def _is_toggled_off(self, parameter: torch.Tensor) -> bool:
        """Its own optimizer's turn will come. Averaging twice would cost traffic, and stock's last bits."""
        return not parameter.requires_grad and parameter in getattr(self._fit.module, "_param_requires_grad_state", ())
