"""Stock DDP raises for a parameter that is never used. We tolerate it, so we owe the user a word."""

from __future__ import annotations

from typing import Any

from ..fit.driver import LightningDriver
from ..fit.fit import Fit
from ..patching.messages import first_few, warn
from .report import ParameterReport

_STEPS = 300


class UnusedParameters:
    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._driver: LightningDriver | None = None
        self._trainable: set[int] = set()
        self._steps = 0
        fit.on("takeover", self._on_takeover)
        fit.on("on_train_batch_end", self._on_batch_end)
        fit.on("on_train_epoch_end", self._report)
        fit.on("on_train_epoch_start", self._report)  # 1.3 and 1.4 do not tell us of an epoch's end
        fit.on("on_train_end", self._report)

    def _on_takeover(self, driver: LightningDriver) -> None:
        trainer = self._fit.trainer
        has_report = any(isinstance(callback, ParameterReport) for callback in trainer.callbacks)
        if not self._steps and trainer.is_global_zero and not has_report and not driver.takeover.stock_finds_unused:
            self._driver = driver
            self._trainable = {id(each) for each in driver.averager.roster.parameters if each.requires_grad}

    def _on_batch_end(self, *_: Any) -> None:
        self._steps += 1
        if self._steps >= _STEPS:
            self._report()

    def _report(self, *_: Any) -> None:
        # During a long accumulation nothing is known of the other ranks yet.
        if not self._driver or not self._driver.averager.ever_averaged:
            return
        averager, self._driver = self._driver.averager, None
        used = {id(averager.roster.parameters[index]) for index in (*averager.ever_averaged, *averager.pending)}
        unused = self._trainable - used
        names = [
            name for name, each in self._fit.module.named_parameters() if id(each) in unused and each.requires_grad
        ]
        if names:
            warn(
                f"these trainable parameters got no gradient on any rank in the first {self._steps} steps: "
                f"{first_few(names, 20)}. If that is meant, freeze them or set find_unused_parameters=True."
            )
