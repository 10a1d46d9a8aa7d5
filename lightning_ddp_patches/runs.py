"""Takes part in each run of a Trainer: gives it a watchdog, a `Fit`, and the patches and checks that hear it."""

from __future__ import annotations

import contextlib
from functools import partial
from typing import Any, Iterator

import torch.distributed as dist

from . import __version__
from .diagnostics.change_log import ChangeLog
from .diagnostics.hangs.watchdog import Watchdog
from .diagnostics.selection import checks_of
from .diagnostics.verdict import Verdict
from .fit.attendance import Attending, at_setup
from .fit.fit import Fit, Setup, hook_call, identity, is_ordinary_ddp, running_fits
from .fit.listener import FitListener
from .fit.lockstep import Lockstep
from .fit.meetings import Meetings
from .fit.observers import MOMENT_OF_HOOK, BackwardObserver, BatchesObserver, EpochObserver, StepObserver
from .fit.patch import Patch
from .gradients.averager_setup import AveragerSetup, keep_sanity_check_from_arming
from .gradients.bare_gradients import BareGradients
from .patching.settings import FULL_ENGINE
from .patching.targets import Target
from .patching.wrapping import Wrapper, Wraps
from .releases.lightning import world_size_of

_HOOKS = {"setup", "on_fit_start", *MOMENT_OF_HOOK}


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
            if target and not target.why_unusable(package):
                wraps.wrap(target.owner(package), target.name, wrapper)
        wraps.wrap_everywhere(internals.hooks.owner(package), internals.hooks.name, self._hook, package)

    def _hook(self, wrapped: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Tell the fit of a hook before Lightning calls the callbacks for it."""
        position = 1 if instance is None else 0  # of the hook's name. Lightning's caller is a function or a method
        if len(args) <= position or args[position] not in _HOOKS:
            return wrapped(*args, **kwargs)
        trainer, name, arguments = hook_call(instance, args)
        if name == "setup":
            self._before_setup(trainer)
        elif name == "on_fit_start":
            at_setup.attendance(trainer)
        fit = running_fits.get(id(vars(trainer))) if name in MOMENT_OF_HOOK else None
        if fit is None:
            return wrapped(*args, **kwargs)
        if self._watchdog:
            self._watchdog.moves += 1
        MOMENT_OF_HOOK[name](fit, arguments)
        enclosing, fit.calling_hook = fit.calling_hook, name
        try:
            return wrapped(*args, **kwargs)
        finally:
            fit.calling_hook = enclosing

    def _before_setup(self, trainer: Any) -> None:
        setup = self._setup
        if self._watchdog:
            self._watchdog.connect()
        at_setup.forget(trainer)
        can_meet = setup.internals.meets_at_setup and setup.settings.mode != "watch"
        if can_meet and is_ordinary_ddp(trainer, setup.package, setup.internals):
            at_setup.answer(trainer, self._settings_in_words)

    @contextlib.contextmanager
    def _watched(self, trainer: Any) -> Iterator[Watchdog | None]:
        if self._watchdog is not None and self._watchdog.is_in_this_process:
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
            keep_sanity_check_from_arming(fit)
            Attending(fit, self._settings_in_words, lambda: self._listeners(fit, verdict, change_log)).start()
        elif fit.trains:
            if not fit.left_stock:
                fit.log("watching stock Lightning. Nothing is repaired")
            fit.add_listeners(BackwardObserver(fit), StepObserver(fit), *checks_of(fit, verdict))
            fit.tell.on_fit_start()

    def _listeners(self, fit: Fit, verdict: Verdict, change_log: ChangeLog) -> list[FitListener]:
        """Return those of ranks that have met, in the order in which they hear each moment."""
        patches = [patch(fit) for patch in self._patches if fit.trains or patch.also_evaluates]
        log = [change_log] if self._patches else []
        if not fit.trains:
            return [*patches, *log, BatchesObserver(fit), *checks_of(fit, verdict)]
        gradients = [] if fit.is_sharded else [AveragerSetup(fit)]
        repairs = [Lockstep(fit), BareGradients(fit), *patches, *log, Meetings(fit)] if self._patches else []
        observers = [EpochObserver(fit), BatchesObserver(fit), BackwardObserver(fit), StepObserver(fit)]
        return [*gradients, *repairs, *observers, *checks_of(fit, verdict)]
