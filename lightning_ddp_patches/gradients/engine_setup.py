"""Installs an engine in each wrapper that a fit trains with, and says so."""

from __future__ import annotations

from typing import Any

from ..fit.fit import Fit
from ..fit.listener import FitListener, override
from ..fit.meeting import connect_fit
from ..patching.messages import complain
from ..releases.lightning import known_forwards
from ..releases.pytorch import is_static
from .driver import LightningDriver, evidence_in
from .engines.construction import Construction, verified_construction
from .engines.driven_wrapper import DrivenWrapper, is_driven
from .engines.eligibility import why_not_understood, why_tied_to_torch
from .engines.engine import Averaged, Evidence, Fault
from .engines.full.shim import CannotInstall
from .stock_backwards import StockBackwards

_STOCK_FAILS = (Evidence.MISFIT, Evidence.NONE_FROM_FUNCTION, Evidence.SKIPS_BUCKETS, Evidence.EXCEPTION)


def _driving_patch(fit: Fit) -> str:
    return "automatic_backward" if fit.is_automatic else "manual_backward"


class EngineSetup(FitListener):
    """The ranks agree at the start. Installing waits for a batch, so that users' set-up hooks meet torch's reducer."""

    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._agreed_wrapper: Any = None
        self._agreement: Construction | str = ""  # or why the wrapper stays stock
        self._served_wrapper: Any = self  # none yet
        self._driver: LightningDriver | None = None
        self._first_step = fit.trainer.global_step
        self._announced: str | None = None
        self._stock_backwards = StockBackwards(fit)

    @override
    def on_fit_start(self) -> None:
        self._fit.cleanup.callback(self._uninstall)
        self._fit.cleanup.callback(self._stock_backwards.count, False)
        self._agree()

    @override
    def on_first_batch_due(self) -> None:
        self.on_batch_start(0)

    @override
    def on_batch_start(self, index: int) -> None:
        wrapper = self._fit.wrapper
        if wrapper is self._served_wrapper:
            return
        self._uninstall()
        self._served_wrapper = wrapper
        if wrapper is not self._agreed_wrapper:  # every rank has just built it, which is a collective too
            self._agree()
        self._announce(self._agreement if isinstance(self._agreement, str) else self._install(self._agreement))

    @override
    def on_backward_start(self, is_local: bool) -> None:
        if self._announced is not None:
            self._fit.stop_telling(self.on_backward_start)
        elif self._fit.trainer.global_step > self._first_step:
            reason = "this training loop does not call on_train_batch_start"
            self._announce(reason)
            complain(f"unable to apply: {reason}.", fatal=self._fit.may_raise)

    @override
    def on_gradients_averaged(self, averaged: Averaged) -> None:
        fault, fit = averaged.fault, self._fit
        if fault and not (fault is Fault.NO_GRADIENT and fit.has_no_loss):
            is_of_buckets = fault in (Fault.UNUSED, Fault.NEW_PARAMETERS) and "rebuild_buckets" in fit.patches
            what = f"on rank {fit.coordinator.rank}{fit.coordinator.step}, {fault.value}"
            fit.changes.note("rebuild_buckets" if is_of_buckets else _driving_patch(fit), what, fault.name)

    @override
    def on_before_backward(self) -> None:
        if self._driver:
            self._driver.leave_scope()

    @override
    def on_batch_end(self) -> None:
        self._fit.has_no_loss = False
        if self._driver:
            self._driver.end_batch()

    @override
    def on_evaluation_start(self) -> None:
        self._check()

    @override
    def on_train_end(self) -> None:
        self._check()

    def _check(self) -> None:
        if self._fit.driver:
            self._fit.driver.engine.check()

    def _agree(self) -> None:
        fit, wrapper, previous = self._fit, self._fit.wrapper, self._agreed_wrapper
        reason = "audit mode repairs nothing" if fit.mode == "audit" else fit.why_foreign()
        if not reason and previous is not None and wrapper.process_group is not previous.process_group:
            reason = connect_fit(fit)
        reason = reason or fit.coordinator.first_objection(why_not_understood(wrapper, known_forwards(fit.package)))
        self._agreed_wrapper = previous if wrapper is None else wrapper
        self._agreement = reason or verified_construction(wrapper, fit.coordinator)

    def _install(self, construction: Construction) -> str | None:
        """Returns why not."""
        fit, wrapper = self._fit, self._fit.wrapper
        lets_parameters_change = "rebuild_buckets" in fit.patches
        driving_patch = _driving_patch(fit)
        reason = why_tied_to_torch(wrapper)
        if reason:
            return reason
        if is_static(wrapper) and "static_graph" not in fit.patches:
            return "it uses static_graph=True, and static_graph is not applied"
        if driving_patch not in fit.patches:
            return f"{driving_patch} is not applied"
        if not lets_parameters_change and not wrapper.find_unused_parameters:
            return "find_unused_parameters is False and rebuild_buckets is not applied"
        if is_driven(wrapper):
            return "patch_ddp drives this wrapper"
        driven = DrivenWrapper(wrapper, self._on_conflict, self._on_full_engine)
        try:
            driven.install(construction, fit.coordinator, evidence_in(fit), fit.optimizers, lets_parameters_change)
        except CannotInstall as error:
            return str(error)
        self._driver = LightningDriver(fit, driven)
        self._driver.start()
        driven.on_uninstall.callback(self._driver.stop)
        fit.tell.on_engine_installed(self._driver.engine)
        return None

    def _announce(self, reason: str | None) -> None:
        self._stock_backwards.count(bool(reason))
        patches = ", ".join(self._fit.patches)
        line = f"gradients are left to stock Lightning: {reason}" if reason else f"active: {patches}"
        if self._fit.mode == "audit":
            line = "auditing stock Lightning. Nothing is repaired, and the verdict comes at the end"
        if line != self._announced:
            self._announced = line
            self._fit.log(line)

    def _uninstall(self) -> None:
        if self._driver:
            self._driver.driven.uninstall()
        self._driver = None

    def _on_full_engine(self, evidence: Evidence) -> None:
        fit = self._fit
        fit.used_full_engine = True
        fit.log(f"the full engine averages the gradients from step {fit.trainer.global_step}: {evidence.value}")
        if is_static(fit.wrapper) and evidence is not Evidence.SETTING:
            fit.changes.note("static_graph", f"gradients that stock fails on were averaged: {evidence.value}")
        elif evidence is Evidence.MANUAL_OPTIMIZATION and not fit.internals.averages_manual_backward:
            fit.changes.note("manual_backward", "the gradients of each manual_backward were averaged")
        elif evidence in _STOCK_FAILS:
            fit.changes.note(
                _driving_patch(fit), f"gradients that stock fails on were averaged: {evidence.value}", evidence.name
            )

    def _on_conflict(self, reason: str) -> None:
        self._stock_backwards.count(True)
        complain(f"from here on gradients are left to stock Lightning: {reason}.", fatal=False)
