"""Stock DDP raises for a parameter that is never used. We tolerate it, so we owe the user a word."""

from __future__ import annotations

import torch

from ..fit.fit import Fit
from ..fit.listener import FitListener, override
from ..gradients.averager import Averager
from ..patching.messages import first_few, warn
from .parameter_counts import ParameterCounts

_STEPS = 300


class UnusedParameters(FitListener):
    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._unused: list[torch.Tensor] = []  # so far, until the report
        self._steps = 0

    @override
    def on_averager_installed(self, averager: Averager) -> None:
        fit = self._fit
        has_report = any(isinstance(listener, ParameterCounts) for listener in fit.listeners)
        stock_tolerates = averager.stock_finds_unused or averager.was_static
        if not (self._steps or has_report or stock_tolerates) and fit.trainer.is_global_zero:
            self._unused = averager.parameters

    @override
    def on_gradients_averaged(self) -> None:
        self._unused = [parameter for parameter in self._unused if parameter.grad is None]

    on_local_backward = on_gradients_averaged

    @override
    def on_batch_end(self) -> None:
        self._steps += 1
        if self._steps >= _STEPS:
            self.on_epoch_done()
        if not self._unused:
            self._fit.stop_telling(self.on_batch_end, self.on_gradients_averaged)

    @override
    def on_epoch_done(self) -> None:
        averager = self._fit.averager
        # During a long accumulation nothing is known of the other ranks yet.
        if not (self._unused and averager and averager.reductions):
            return
        unused, self._unused = set(map(id, self._unused)), []
        named = self._fit.module.named_parameters()
        names = [name for name, parameter in named if id(parameter) in unused and parameter.requires_grad]
        if names:
            warn(
                f"these trainable parameters got no gradient on any rank in the first {self._steps} steps: "
                f"{first_few(names, 20)}. If that is meant, freeze them or set find_unused_parameters=True."
            )
