"""Applies the patches to an imported Lightning package, and takes them off again."""

from __future__ import annotations

from typing import Any

import torch

from .diagnostics.guard import Guard
from .diagnostics.unused import UnusedParameters
from .fit.fit import Fit, identity, running_fits
from .fit.observers import ManualStepObserver, observe_backwards
from .fit.repair import Repair
from .fit.seams import TESTED_LIGHTNING, TESTED_TORCH, Seams, fit_targets
from .gradients.comm_hooks import hook_registration
from .gradients.torch_versions import torch_in
from .patches import PATCHES
from .patches.gate import APPLIED, SWITCHED_OFF, UNABLE, Gate, Verdict
from .patching.messages import complain, warn
from .patching.settings import read_settings
from .patching.wrapping import Wraps


class Installation:
    def __init__(self, lightning: Any) -> None:
        self.lightning = lightning
        self.settings = read_settings([patch.name for patch in PATCHES])
        self.gate = Gate(lightning)
        self.verdicts = self.gate.judge(self.settings)
        self._applied = [patch for patch in PATCHES if self.verdicts[patch.name].state == APPLIED]
        self._wraps = Wraps()
        self._watches_fits = False

    def apply(self) -> None:
        mode, gate = self.settings.mode, self.gate
        if mode == "off":
            return
        flaw = gate.flaw(fit_targets(gate.seams)) if gate.seams else gate.unsupported
        if flaw and mode == "audit":
            complain(f"cannot audit {gate.package} {gate.version}: {flaw}.", fatal=True)
        self._report()
        for patch in self._applied:
            if patch.install:
                patch.install(gate.package, self._wraps)
        all_refused = not self._applied and any(verdict.state == UNABLE for verdict in self.verdicts.values())
        if gate.seams and not flaw and not all_refused:
            self._watch_fits(gate.seams)

    def undo(self) -> None:
        self._wraps.undo()
        if self._watches_fits:
            hook_registration.release()
        self._watches_fits = False
        for patch in self._applied:
            self.verdicts[patch.name] = Verdict(SWITCHED_OFF, "undo() was called")

    def _report(self) -> None:
        gate = self.gate
        unable: dict[str, list[str]] = {}
        for name, verdict in self.verdicts.items():
            if verdict.state == UNABLE:
                unable.setdefault(verdict.reason, []).append(name)
        if unable:
            reasons = "; ".join(f"{', '.join(names)}: {reason}" for reason, names in unable.items())
            complain(f"unable to apply to {gate.package} {gate.version}: {reasons}.", self.settings.mode == "strict")
        if self._applied and gate.release and not (TESTED_LIGHTNING.holds(gate.release) and torch_in(TESTED_TORCH)):
            warn(
                f"{gate.package} {gate.version} with torch {torch.__version__} is untested. "
                "Every target has the shape that we know, so the patches are applied."
            )

    def _watch_fits(self, seams: Seams) -> None:
        package = self.gate.package
        for run in seams.runs:
            self._wraps.wrap(run.owner(package), run.name, self._run)
        self._wraps.wrap_everywhere(seams.hooks.owner(package), seams.hooks.name, _hear_hook, package)
        hook_registration.hold()
        self._watches_fits = True

    def _run(self, wrapped: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        trainer = instance if isinstance(instance, self.lightning.Trainer) else getattr(instance, "trainer", None)
        if trainer is None or identity(trainer) in running_fits or self.gate.seams is None:
            return wrapped(*args, **kwargs)
        names = [patch.name for patch in self._applied]
        fit = Fit(trainer, self.gate.package, self.gate.seams, self.settings.mode, names)
        if fit.wrapper is None and trainer.world_size <= 1:
            return wrapped(*args, **kwargs)
        with fit.cleanup:
            running_fits[identity(trainer)] = fit
            fit.cleanup.callback(running_fits.pop, identity(trainer))
            self._attach(fit)
            return wrapped(*args, **kwargs)

    def _attach(self, fit: Fit) -> None:
        for patch in self._applied:
            if patch.join:
                patch.join(fit)
        Repair(fit)
        if not fit.why_foreign():
            observe_backwards(fit)
            ManualStepObserver(fit)
            UnusedParameters(fit)
            Guard(fit)


def _hear_hook(wrapped: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if running_fits:
        call = args if instance is None else (instance, *args)
        fit = running_fits.get(identity(call[0])) if len(call) > 1 else None
        if fit:
            fit.emit(*call[1:])
    return wrapped(*args, **kwargs)
