"""Which backwards synchronise under Lightning: its own. Any other may be one rank's private business."""

from __future__ import annotations

import threading
from typing import Any, Collection

import torch

from ..gradients.interception import Claim, Driver
from ..gradients.takeover import Takeover
from ..gradients.torch_versions import STOCK_POSTPONES_LOCAL_GRADIENTS, never_compiled
from ..patching.wrapping import Wraps
from .fit import Fit


class LightningDriver(Driver):
    """Emits "training_step", "averaged" (driver, parameters), and "bare_backward" (whether under `no_sync`)."""

    def __init__(self, fit: Fit, takeover: Takeover) -> None:
        super().__init__(takeover.averager)
        self.takeover, self.wrapper = takeover, takeover.wrapper
        self.wraps = Wraps()  # undone when the takeover ends
        self.bare: set[int] = set()  # pending, though the user never asked for them to be local
        self._fit = fit
        self._scope: tuple[int, Claim] | None = None  # thread and claim, inside Lightning's backward
        self._awaits_backward = False
        self._averages = 0

        self.averager.optimizers = fit.optimizers
        self.averager.on_averaged = self._on_averaged
        if STOCK_POSTPONES_LOCAL_GRADIENTS:
            self.averager.postpones = self._is_toggled_off
        fit.wrap(fit.seams.training_step, self._training_step, self.wraps)
        # The outer one covers a strategy that goes around its precision plugin. The hooks
        # between the two may run a backward of one rank's own, so they end the outer scope.
        for backward in {fit.seams.backward, fit.seams.inner_backward}:
            fit.wrap(backward, never_compiled(self._backward), self.wraps)
        fit.on("on_before_backward", lambda *_: setattr(self, "_scope", None))
        fit.on("on_train_batch_end", self._on_batch_end)
        takeover.when_retired(self.close)

    def claim(self) -> Claim:
        if self._scope is not None:
            thread, claim = self._scope
            return claim if thread == threading.get_ident() else Claim.NONE
        # A user who calls the wrapper directly, say for a second pass in `optimizer_step`, gets an
        # average from stock, and so must get one from us.
        return Claim.IF_REACHED if self.takeover.is_armed and not self._awaits_backward else Claim.NONE

    def after_backward(self, synchronised: bool) -> None:
        if synchronised:
            self.takeover.is_armed = False

    def after_unclaimed_backward(self) -> None:
        if self._scope is None and self._awaits_backward and not self._fit.is_automatic:
            self._fit.emit("bare_backward", not self.wrapper.require_backward_grad_sync)

    def on_local_gradient(self, index: int) -> None:
        if self._scope is None:
            super().on_local_gradient(index)
            if self.wrapper.require_backward_grad_sync:
                self.bare.add(index)

    def close(self) -> None:
        self.wraps.undo()
        super().close()

    def _training_step(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._fit.module._current_fx_name != "training_step":  # the user's call, not the loop's
            return wrapped(*args, **kwargs)
        self._fit.emit("training_step")
        self._awaits_backward, averages = True, self._averages
        output = wrapped(*args, **kwargs)
        if self.takeover.is_active and not self._fit.is_automatic:
            self._awaits_backward = False
            self.takeover.is_armed &= self._averages == averages  # 1.0 and 1.1 arm after a manual step too
        return output

    def _backward(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._scope is not None:
            return wrapped(*args, **kwargs)
        synchronises = self.wrapper.require_backward_grad_sync
        self._scope = (threading.get_ident(), Claim.ALWAYS if synchronises else Claim.NONE)
        averages = self._averages
        try:
            result = wrapped(*args, **kwargs)
        finally:
            self._scope = None
        # The module's `backward` hook may have run no backward on this rank, or swallowed its error.
        if synchronises and (self._averages == averages or self.averager.is_unfinished):
            had_gradients = bool(self.averager.pending)
            self.averager.flush()
            self.after_backward(had_gradients)
        self._awaits_backward &= not self._fit.is_automatic
        return result

    def _on_batch_end(self, *_: Any) -> None:
        self._awaits_backward = self.takeover.is_armed = False

    def _on_averaged(self, indices: Collection[int]) -> None:
        self._averages += 1
        self.bare.difference_update(indices)
        self._fit.emit("averaged", self, indices)

    def _is_toggled_off(self, parameter: torch.Tensor) -> bool:
        """Its own optimizer's turn will come. Averaging twice would cost traffic, and stock's last bits."""
        return not parameter.requires_grad and parameter in getattr(self._fit.module, "_param_requires_grad_state", ())
