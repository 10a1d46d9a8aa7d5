"""Applies the patches to an imported Lightning package, and takes them off again."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from . import __version__
from .catalogue import PATCHES
from .diagnostics.guard import checks_of
from .diagnostics.verdict import Verdict
from .fit.fit import Fit, hook_call, identity, is_ordinary_ddp, running_fits
from .fit.listener import FitListener
from .fit.meeting import Meeting, at_setup
from .fit.observers import MOMENT_OF_HOOK, BackwardObserver, EpochObserver, ManualStepObserver, StepTracker
from .gate import APPLIED, SWITCHED_OFF, UNABLE, Gate, PatchState
from .gradients.engine_setup import EngineSetup
from .gradients.engines.construction import watching_wrappers
from .patching.messages import complain, warn
from .patching.settings import FULL_ENGINE, read_settings
from .patching.wrapping import Wraps
from .releases.lightning import TESTED_LIGHTNING, TESTED_TORCH, Internals, fit_targets, world_size_of
from .releases.pytorch import torch_in


class Installation:
    def __init__(self, lightning: Any) -> None:
        self.lightning = lightning
        self.settings = read_settings([patch.name for patch in PATCHES])
        self.gate = Gate(lightning)
        self.states = self.gate.judge(self.settings)
        self.repairs = {patch.name: patch.repairs for patch in PATCHES}
        self._applied = [patch for patch in PATCHES if self.states[patch.name].state == APPLIED]
        self._wraps = Wraps()
        self._watches_fits = False
        self._names = [patch.name for patch in self._applied]
        self._settings_in_words = repr(
            (__version__, self.settings.mode, self._names, FULL_ENGINE in self.settings.enabled)
        )

    def apply(self) -> None:
        mode, gate = self.settings.mode, self.gate
        if mode == "off":
            return
        flaw = gate.flaw(fit_targets(gate.internals)) if gate.internals else gate.unsupported
        if flaw and mode == "audit":
            complain(f"cannot audit {gate.package} {gate.version}: {flaw}.", fatal=True)
        self._report()
        for patch in self._applied:
            assert gate.internals, "a patch applies only to a release that has internals"
            patch.install(gate.package, gate.internals, self._wraps)
        all_refused = not self._applied and any(each.state == UNABLE for each in self.states.values())
        if gate.internals and not flaw and not all_refused:
            self._watch_fits(gate.internals)

    def undo(self) -> None:
        self._wraps.undo()
        if self._watches_fits:
            watching_wrappers.release()
        self._watches_fits = False
        for patch in self._applied:
            self.states[patch.name] = PatchState(SWITCHED_OFF, "undo() was called")

    def _report(self) -> None:
        gate = self.gate
        unable: dict[str, list[str]] = {}
        for name, each in self.states.items():
            if each.state == UNABLE:
                unable.setdefault(each.reason, []).append(name)
        if unable:
            reasons = "; ".join(f"{', '.join(names)}: {reason}" for reason, names in unable.items())
            complain(f"unable to apply to {gate.package} {gate.version}: {reasons}.", self.settings.mode == "strict")
        if self._applied and gate.release and not (TESTED_LIGHTNING.holds(gate.release) and torch_in(TESTED_TORCH)):
            warn(
                f"{gate.package} {gate.version} with torch {torch.__version__} is untested. "
                "Every target has the shape that we know, so the patches are applied."
            )

    def _watch_fits(self, internals: Internals) -> None:
        package = self.gate.package
        for run in internals.runs:
            self._wraps.wrap(run.owner(package), run.name, partial(self._run, True))
        for run in internals.loop.evaluations:
            if not run.flaw(package):
                self._wraps.wrap(run.owner(package), run.name, partial(self._run, False))
        if internals.stage and not internals.stage.flaw(package):
            self._wraps.wrap(internals.stage.owner(package), internals.stage.name, self._run_stage)
        self._wraps.wrap_everywhere(internals.hooks.owner(package), internals.hooks.name, self._hook, package)
        watching_wrappers.hold()
        self._watches_fits = True

    def _hook(self, wrapped: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Around the function with which Lightning calls the callbacks."""
        trainer, name, arguments = hook_call(instance, args)
        if name in MOMENT_OF_HOOK:
            fit = running_fits.get(identity(trainer))
            if fit:
                MOMENT_OF_HOOK[name](fit, arguments)
        elif name == "setup" and self._meets_at_setup(trainer):
            at_setup.answer(trainer, self._settings_in_words)
        elif name == "on_fit_start":
            at_setup.attendance(trainer)
        return wrapped(*args, **kwargs)

    def _meets_at_setup(self, trainer: Any) -> bool:
        internals = self.gate.internals
        if not (internals and internals.meets_at_setup and trainer.state.fn == "fit"):
            return False
        return is_ordinary_ddp(trainer, self.gate.package, internals)

    def _run_stage(self, wrapped: Any, trainer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._run(bool(trainer and trainer.training), wrapped, trainer, args, kwargs)

    def _run(self, trains: bool, wrapped: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        trainer = instance if isinstance(instance, self.lightning.Trainer) else getattr(instance, "trainer", None)
        if trainer is None or identity(trainer) in running_fits or self.gate.internals is None:
            return wrapped(*args, **kwargs)
        if not trains and (world_size_of(trainer) <= 1 or not torch.distributed.is_initialized()):
            return wrapped(*args, **kwargs)
        fit = Fit(trainer, self.gate.package, self.gate.internals, self.settings, self._names, trains)
        verdict = Verdict(fit, self.settings.report)
        is_alone = fit.wrapper is None and world_size_of(trainer) <= 1
        if is_alone and fit.mode != "audit":
            return wrapped(*args, **kwargs)
        with fit, verdict:
            reason = "it runs on one device" if is_alone else fit.why_foreign()
            if not reason:
                Meeting(fit, self._settings_in_words, lambda: self._listeners(fit, verdict)).call()
            elif fit.mode == "audit":
                verdict.not_checked["all"] = f"anything, because {reason}"
            elif trains:
                fit.log(f"gradients are left to stock Lightning: {reason}")
            result = wrapped(*args, **kwargs)
            fit.tell.on_fit_end()
            return result

    def _listeners(self, fit: Fit, verdict: Verdict) -> list[FitListener]:
        """In the order in which they hear each moment."""
        if not fit.trains:
            patches = [patch(fit) for patch in self._applied if patch.also_evaluates]
            return [StepTracker(fit), *patches, *checks_of(fit, verdict)]
        return [
            StepTracker(fit),  # first, so that any vote knows the step
            *(patch(fit) for patch in self._applied),
            EngineSetup(fit),
            EpochObserver(fit),
            BackwardObserver(fit),
            ManualStepObserver(fit),
            *checks_of(fit, verdict),
        ]
