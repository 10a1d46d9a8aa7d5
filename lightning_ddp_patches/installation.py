"""Applies the patches to an imported Lightning package, and takes them off again."""

from __future__ import annotations

from typing import Any

import torch

from .catalogue import PATCHES
from .fit.fit import Setup
from .gate import APPLIED, SWITCHED_OFF, UNABLE, Gate, PatchState
from .gradients import wrappers
from .patching.messages import announce, complain, warn
from .patching.settings import read_settings
from .patching.wrapping import Wraps
from .releases.lightning import TESTED_LIGHTNING, TESTED_TORCH, Internals, fit_targets
from .releases.pytorch import torch_in
from .runs import Runs


class Installation:
    def __init__(self, lightning: Any) -> None:
        self.lightning = lightning
        self.settings = read_settings([patch.name for patch in PATCHES])
        self.gate = Gate(lightning)
        self.states = self.gate.judge(self.settings)
        self.repairs = {patch.name: patch.repairs for patch in PATCHES}
        self._applied = [patch for patch in PATCHES if self.states[patch.name].state == APPLIED]
        self._wraps = Wraps()

    def apply(self) -> None:
        mode, gate = self.settings.mode, self.gate
        if mode == "off":
            return
        obstacle = gate.why_unusable(fit_targets(gate.internals)) if gate.internals else gate.unsupported
        if obstacle and mode == "audit":
            complain(f"cannot audit {gate.package} {gate.version}: {obstacle}.", fatal=True)
        if obstacle and mode == "watch":
            announce(f"cannot watch {gate.package} {gate.version}: {obstacle}.", may_raise=False)
        self._report()
        for patch in self._applied:
            assert gate.internals, "a patch applies only to a release that has internals"
            patch.install(gate.package, gate.internals, self._wraps)
        all_refused = not self._applied and any(patch_state.state == UNABLE for patch_state in self.states.values())
        if gate.internals and not obstacle and not all_refused:
            self._watch_fits(gate.internals)

    def undo(self) -> None:
        self._wraps.undo()
        for patch in self._applied:
            self.states[patch.name] = PatchState(SWITCHED_OFF, "undo() was called")

    def _report(self) -> None:
        gate = self.gate
        unable: dict[str, list[str]] = {}
        for name, patch_state in self.states.items():
            if patch_state.state == UNABLE:
                unable.setdefault(patch_state.reason, []).append(name)
        if unable:
            reasons = "; ".join(f"{', '.join(names)}: {reason}" for reason, names in unable.items())
            complain(f"unable to apply to {gate.package} {gate.version}: {reasons}.", self.settings.mode == "strict")
        if self._applied and gate.release and not (TESTED_LIGHTNING.holds(gate.release) and torch_in(TESTED_TORCH)):
            warn(
                f"{gate.package} {gate.version} with torch {torch.__version__} is untested. "
                "Every target has the shape that we know, so the patches are applied."
            )

    def _watch_fits(self, internals: Internals) -> None:
        when_on = self.gate.judge(self.settings._replace(mode="on")) if self.settings.mode == "audit" else self.states
        would_apply = [patch for patch in PATCHES if when_on[patch.name].state == APPLIED]
        names = [[patch.name for patch in patches] for patches in (self._applied, would_apply)]
        setup = Setup(self.gate.package, internals, self.settings, *names)
        Runs(self.lightning, setup, self._applied).watch(self._wraps)
        self._wraps.hold(wrappers.watching)
