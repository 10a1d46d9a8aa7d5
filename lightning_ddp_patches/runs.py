"""Takes part in each run of a Trainer: gives it a watchdog, a `Fit`, and the patches and checks that hear it."""

from __future__ import annotations

import contextlib
from functools import partial
from typing import Any, Iterator

import torch.distributed as dist

from . import __version__
from .diagnostics.change_log import ChangeLog
from .diagnostics.hangs.watchdog import Watchdog
from .diagnostics.selection import checks_of, posted_checks_of
from .diagnostics.verdict import Verdict
from .fit.fit import Fit, Setup, hook_call, identity, is_ordinary_ddp, running_fits
from .fit.listener import FitListener
from .fit.meeting import Meeting, at_setup
from .fit.observers import MOMENT_OF_HOOK, BackwardObserver, EpochObserver, ManualStepObserver, StepTracker
from .fit.patch import Patch
from .gradients.engine_setup import EngineSetup
from .patching.settings import FULL_ENGINE
from .patching.targets import Target
from .patching.wrapping import Wrapper, Wraps
from .releases.lightning import world_size_of


class Runs:
    def __init__(self, lightning: Any, setup: Setup, patches: list[type[Patch]]) -> None:
        self._trainer_class, self._setup, self._patches = lightning.Trainer, setup, patches
        settings = setup.settings
        self._settings_in_words = repr((__version__, settings.mode, setup.patches, FULL_ENGINE in settings.enabled))
        self._watchdog: Watchdog | None = None

    def watch(self, wraps: Wraps) -> None:
        package, internals = self._setup.package, self._setup.internals
        wrappers: dict[Target | None, Wrapper] = {
            **dict.fromkeys(internals.runs, partial(self._run, True)),
            **dict.fromkeys(internals.loop.evaluations, partial(self._run, False)),
            internals.stage: self._run_stage,
            internals.whole_run: self._whole_run,
        }
        for target, wrapper in wrappers.items():
            if target and not target.flaw(package):
                wraps.wrap(target.owner(package), target.name, wrapper)
        wraps.wrap_everywhere(internals.hooks.owner(package), internals.hooks.name, self._hook, package)

    def _hook(self, wrapped: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Around the function with which Lightning calls the callbacks."""
        trainer, name, arguments = hook_call(instance, args)
        if name in MOMENT_OF_HOOK:
            if self._watchdog:
                self._watchdog.moves += 1
            fit = running_fits.get(identity(trainer))
            if fit:
                MOMENT_OF_HOOK[name](fit, arguments)
        elif name == "setup":
            if self._watchdog:
                self._watchdog.connect()
            if self._meets_at_setup(trainer):
                at_setup.answer(trainer, self._settings_in_words)
        elif name == "on_fit_start":
            at_setup.attendance(trainer)
        return wrapped(*args, **kwargs)

    def _meets_at_setup(self, trainer: Any) -> bool:
        setup = self._setup
        if not (setup.internals.meets_at_setup and trainer.state.fn == "fit" and setup.settings.mode != "watch"):
            return False
        return is_ordinary_ddp(trainer, setup.package, setup.internals)

    @contextlib.contextmanager
    def _watched(self, trainer: Any) -> Iterator[Watchdog | None]:
        if self._watchdog is not None and self._watchdog.is_at_home:
            yield self._watchdog
        elif world_size_of(trainer) <= 1:
            yield None
        else:
            with Watchdog(trainer) as self._watchdog:
                try:
                    yield self._watchdog
                finally:
                    self._watchdog = None

    def _whole_run(self, wrapped: Any, trainer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if trainer is None or (self._watchdog is None and world_size_of(trainer) <= 1):
            return wrapped(*args, **kwargs)
        with self._watched(trainer):
            return wrapped(*args, **kwargs)

    def _run_stage(self, wrapped: Any, trainer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._run(bool(trainer and trainer.training), wrapped, trainer, args, kwargs)

    def _run(self, trains: bool, wrapped: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        trainer = instance if isinstance(instance, self._trainer_class) else getattr(instance, "trainer", None)
        if trainer is None or identity(trainer) in running_fits:
            return wrapped(*args, **kwargs)
        if not trains and (world_size_of(trainer) <= 1 or not dist.is_initialized()):
            return wrapped(*args, **kwargs)
        fit = Fit(trainer, self._setup, trains)
        verdict = Verdict(fit, self._setup.settings.report)
        if fit.wrapper is None and world_size_of(trainer) <= 1:
            if fit.mode != "audit":
                return wrapped(*args, **kwargs)
            fit.left_stock = "it runs on one device"
        fit.left_stock = fit.left_stock or fit.why_foreign()
        with self._watched(trainer) as watchdog, fit, verdict, ChangeLog(fit, verdict) as change_log:
            if watchdog and world_size_of(trainer) > 1:
                watchdog.connect()
                watchdog.verdict = verdict
            self._begin(fit, verdict, change_log)
            result = wrapped(*args, **kwargs)
            fit.tell.on_fit_end(result)
            return result

    def _begin(self, fit: Fit, verdict: Verdict, change_log: ChangeLog) -> None:
        if fit.left_stock and fit.trains and fit.mode != "audit":
            fit.log(f"all patches are off, and the whole job is left to stock Lightning: {fit.left_stock}")
        if fit.left_stock and not fit.is_sharded:
            verdict.not_checked["all"] = f"anything, because {fit.left_stock}"
        elif fit.mode == "audit" or not (fit.left_stock or fit.mode == "watch"):
            Meeting(fit, self._settings_in_words, lambda: self._listeners(fit, verdict, change_log)).call()
        elif fit.trains:
            if not fit.left_stock:
                fit.log("watching stock Lightning. Nothing is repaired")
            observers = [] if fit.is_automatic else [BackwardObserver(fit), ManualStepObserver(fit)]
            fit.add_listeners(*observers, *posted_checks_of(fit, verdict))
            fit.tell.on_fit_start()

    def _listeners(self, fit: Fit, verdict: Verdict, change_log: ChangeLog) -> list[FitListener]:
        """Of ranks that have met, in the order in which they hear each moment."""
        patches = [patch(fit) for patch in self._patches if fit.trains or patch.also_evaluates]
        observers = [EpochObserver(fit), BackwardObserver(fit), ManualStepObserver(fit)] if fit.trains else []
        return [
            StepTracker(fit),  # first, so that any question knows the step
            *patches,
            *([EngineSetup(fit)] if fit.trains and not fit.is_sharded else []),
            *observers,
            *([change_log] if self._patches else []),
            *checks_of(fit, verdict),
        ]
