"""Finds the places at which Lightning has a callback or a scheduler act on a logged value. Every rank passes them."""

from __future__ import annotations

import contextlib
import re
from typing import Any, Callable, ContextManager, Iterator, NamedTuple

from ..fit.fit import Fit, is_lightnings, lineage
from .logbook import arguments_of

# A subclass may decide in these without asking its base class.
_HOOKS = ("on_validation_end", "on_validation_epoch_end", "on_train_epoch_end")
_IMPLICIT_MONITORS = ["val_loss", "checkpoint_on"]  # of a checkpoint, in early releases


class Decision(NamedTuple):
    who: str
    keys: list[str]
    copies: list[dict[str, Any]]  # of `callback_metrics`, that it may read them from
    is_users_hook: bool = False


class Decisions:
    def __init__(self, fit: Fit, around: Callable[[Decision], ContextManager[Any]]) -> None:
        self._fit, self._around = fit, around
        self.is_deciding = self._watches_schedulers = False

    def watch(self) -> bool:
        """Return True if anything is known to decide."""
        fit, log = self._fit, self._fit.internals.log
        deciders = {"EarlyStopping": log.stopping_decision.name, "ModelCheckpoint": log.checkpoint_decision.name}
        has_monitor = self.watch_schedulers()
        for callback in fit.trainer.callbacks:
            kinds = deciders.keys() & lineage(callback, fit.package).split()
            for kind in kinds if type(callback).__name__ in fit.shared_callbacks else ():
                has_monitor |= bool(_keys_of(callback))
                fit.wrap_callback(callback, deciders[kind], self._callback_of(callback, is_users_hook=False))
                for name in _HOOKS:
                    if not is_lightnings(getattr(callback, name, None), fit.package):
                        fit.wrap_callback(callback, name, self._callback_of(callback, is_users_hook=True))
        return has_monitor

    def watch_schedulers(self) -> bool:
        """Return True if Lightning has a plateau scheduler to step. Ask again later, since a hook may add one."""
        fit = self._fit
        if not self._watches_schedulers and any(config.get("reduce_on_plateau") for config in fit.schedulers()):
            self._watches_schedulers = True
            fit.wrap(fit.internals.log.update_rates, self._update_rates)
        return self._watches_schedulers

    @contextlib.contextmanager
    def _deciding(self, decision: Decision) -> Iterator[None]:
        if self.is_deciding:
            yield
            return
        self.is_deciding = True
        try:
            with self._around(decision) if decision.keys and self._fit.can_meet else contextlib.nullcontext():
                yield
        finally:
            self.is_deciding = False

    def _callback_of(self, callback: Any, is_users_hook: bool) -> Any:
        def decide(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            # The user may call a callback's method too, and on one rank.
            fit, hook = self._fit, self._fit.calling_hook
            is_in_lightnings_hook = hook and (is_users_hook or not fit.is_own_hook(callback, hook))
            is_lightnings_call = is_in_lightnings_hook or not fit.internals.log.decides_in_hooks
            keys = _keys_of(callback) if is_lightnings_call else []
            with self._deciding(Decision(type(callback).__name__, keys, [], is_users_hook)):
                return wrapped(*args, **kwargs)

        return decide

    def _update_rates(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        fit = self._fit
        plateaus = [config for config in fit.schedulers() if config.get("reduce_on_plateau") and config.get("monitor")]
        if not plateaus:
            return wrapped(*args, **kwargs)
        given = arguments_of(wrapped, args, kwargs)
        number = 1 + ((fit.batch_index or 0) if given["interval"] == "step" else fit.trainer.current_epoch)
        due = [one for one in plateaus if one["interval"] == given["interval"] and not number % one["frequency"]]
        if not due or not given.get("update_plateau_schedulers", True):
            return wrapped(*args, **kwargs)
        copies = [] if given.get("monitor_metrics") is None else [given["monitor_metrics"]]
        keys = sorted({config["monitor"] for config in due})
        with self._deciding(Decision(type(due[0]["scheduler"]).__name__, keys, copies)):
            return wrapped(*args, **kwargs)


def _keys_of(callback: Any) -> list[str]:
    keys = [callback.monitor] if isinstance(callback.monitor, str) else []
    if not keys and hasattr(callback, "_add_backward_monitor_support"):
        keys = list(_IMPLICIT_MONITORS)
    in_file_name = re.findall(r"\{([^}:!]+)", str(getattr(callback, "filename", None) or ""))
    return list(dict.fromkeys(keys + [key for key in in_file_name if key not in ("epoch", "step")]))
