"""Stock DDP raises for a parameter that is never used. We tolerate it, so we owe the user a word."""

from __future__ import annotations

from ..fit.fit import Fit
from ..fit.listener import FitListener, override
from ..gradients.engines.engine import Engine
from ..patching.messages import first_few, warn
from ..ranks.masks import mask_of, members_of
from ..releases.pytorch import is_static
from .parameter_counts import ParameterCounts

_STEPS = 300


class UnusedParameters(FitListener):
    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._watched = 0  # a mask of slots, until the report
        self._steps = 0

    @override
    def on_engine_installed(self, engine: Engine) -> None:
        fit = self._fit
        has_report = any(isinstance(listener, ParameterCounts) for listener in fit.listeners)
        stock_tolerates = fit.wrapper.find_unused_parameters or is_static(fit.wrapper)
        is_wanted = not (self._steps or has_report or stock_tolerates) and fit.trainer.is_global_zero
        self._watched = mask_of(engine.index.parameters) if is_wanted else 0

    @override
    def on_batch_end(self) -> None:
        self._steps += 1
        if self._steps >= _STEPS:
            self._report()
        if not self._watched:
            self._fit.stop_telling(self.on_batch_end)

    @override
    def on_epoch_end(self) -> None:
        self._report()

    @override
    def on_epoch_start(self) -> None:
        self._report()

    @override
    def on_train_end(self) -> None:
        self._report()

    def _report(self) -> None:
        driver = self._fit.driver
        # During a long accumulation nothing is known of the other ranks yet.
        if not self._watched or not driver or not driver.engine.index.ever_averaged:
            return
        engine, watched, self._watched = driver.engine, self._watched, 0
        slots = members_of(watched & ~engine.index.ever_averaged & ~mask_of(engine.local.slots()))
        unused = {id(engine.index.parameters[slot]) for slot in slots}
        named = self._fit.module.named_parameters()
        names = [name for name, each in named if id(each) in unused and each.requires_grad and each.grad is None]
        if names:
            warn(
                f"these trainable parameters got no gradient on any rank in the first {self._steps} steps: "
                f"{first_few(names, 20)}. If that is meant, freeze them or set find_unused_parameters=True."
            )
