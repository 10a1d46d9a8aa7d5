"""Which backwards synchronise under Lightning: its own. Any other may be one rank's private business."""

from __future__ import annotations

import threading
from typing import Any

import torch

from ..patching.wrapping import Wraps
from ..reducer.autograd_hook import Driver
from ..reducer.backward_pass import Claim
from ..reducer.dynamic_reducer import Averaged, DynamicReducer
from ..reducer.shim import LastForward, ReducerShim
from ..torch_versions import STOCK_POSTPONES_LOCAL_GRADIENTS, never_compiled
from .fit import Fit
from .listener import override


def claim_of_patches(fit: Fit) -> Claim:
    claims = (listener.claim() for listener in fit.listeners)
    return next((claim for claim in claims if claim is not Claim.NEVER), Claim.NEVER)


class LightningDriver(Driver):
    def __init__(self, fit: Fit, shim: ReducerShim, reducer: DynamicReducer) -> None:
        super().__init__(reducer)
        self._fit, self._shim, self._wrapper = fit, shim, shim.wrapper
        self._wraps = Wraps()
        self._scope: tuple[int, Claim] | None = None  # thread and claim, inside Lightning's backward
        self._awaits_backward = False  # the loop's step has begun, and Lightning's backward is still to come
        self._backwards_settled = 0  # averaged, or found to be empty

    @override
    def start(self) -> None:
        super().start()
        fit = self._fit
        if STOCK_POSTPONES_LOCAL_GRADIENTS:
            self.reducer.local.postpones = self._is_toggled_off
        fit.wrap(fit.seams.training_step, self._training_step, self._wraps)
        # The outer one covers a strategy that goes around its precision plugin.
        for backward in {fit.seams.backward, fit.seams.inner_backward}:
            fit.wrap(backward, never_compiled(self._backward), self._wraps)
        fit.driver = self

    @override
    def stop(self) -> None:
        self._fit.driver = self.reducer.local.postpones = None
        self._wraps.undo()
        super().stop()

    @override
    def claim(self) -> Claim:
        if self._scope is not None:
            thread, claim = self._scope
            return claim if thread == threading.get_ident() else Claim.NEVER
        # A user who calls the wrapper directly, say for a second pass in `optimizer_step`, gets an
        # average from stock, and so must get one from us.
        is_direct = self._shim.last_forward is LastForward.ARMED and not self._awaits_backward
        return Claim.IF_REACHED if is_direct else Claim.NEVER

    @override
    def after_synchronising(self, averaged: Averaged) -> None:
        self._backwards_settled += 1
        self._shim.disarm()
        self._fit.tell.on_gradients_averaged(averaged)

    @override
    def after_local_backward(self, slots: list[int]) -> None:
        if self._scope is None:
            if (slots or self._awaits_backward) and not self._fit.is_automatic:
                self._fit.tell.on_bare_backward(slots, not self._wrapper.require_backward_grad_sync)
        elif self.claim() is not Claim.NEVER:
            self._backwards_settled += 1
            self._fit.tell.on_empty_backward()

    def leave_scope(self) -> None:
        """The hooks between the outer and the inner backward may run a backward of one rank's own."""
        self._scope = None

    def end_batch(self) -> None:
        self._awaits_backward = False
        self._shim.disarm()

    def _training_step(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._fit.module._current_fx_name != "training_step":  # the user's call, not the loop's
            return wrapped(*args, **kwargs)
        self._fit.tell.on_training_step()
        self._awaits_backward, settled = True, self._backwards_settled
        output = wrapped(*args, **kwargs)
        if not self._fit.is_automatic:
            self._awaits_backward = False
            if self._backwards_settled != settled:  # 1.0 and 1.1 arm after a manual step too
                self._shim.disarm()
        return output

    def _backward(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._scope is not None:
            return wrapped(*args, **kwargs)
        claim = Claim.NEVER
        if self._wrapper.require_backward_grad_sync:
            claim = claim_of_patches(self._fit)
            # A module that has switched to the kind of optimization whose patch is skipped has no other reducer.
            claim = Claim.ALWAYS if claim is Claim.NEVER else claim
        self._scope, settled = (threading.get_ident(), claim), self._backwards_settled
        try:
            result = wrapped(*args, **kwargs)
        finally:
            self._scope = None
        # The module's `backward` hook may have run no backward on this rank, or swallowed its error.
        if claim is not Claim.NEVER and (self._backwards_settled == settled or self.reducer.is_suspended):
            self._flush_for_hook()
        self._awaits_backward &= not self._fit.is_automatic
        return result

    def _flush_for_hook(self) -> None:
        # A hook that ran no backward may have left it for later, when stock would still average it.
        last_forward = LastForward.NONE if self.reducer.local.slots() else self._shim.last_forward
        self.flush()
        self._shim.last_forward = last_forward

    def _is_toggled_off(self, parameter: torch.Tensor) -> bool:
        """Its own optimizer's turn will come. Averaging twice would cost traffic, and stock's last bits."""
        return not parameter.requires_grad and parameter in getattr(self._fit.module, "_param_requires_grad_state", ())
