"""Finds the moments at which a scheduler or a callback acts on a logged value."""

from __future__ import annotations

import contextlib
import re
from typing import Any, Callable, ContextManager, Iterator

from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..fit.fit import Fit, is_lightnings, lineage, unwrap_optimizer
from ..releases.pytorch import never_compiled
from .logbook import arguments_of

# A subclass may decide in these without asking its base class.
_HOOKS = ("on_validation_end", "on_validation_epoch_end", "on_train_epoch_end")
_IMPLICIT_MONITORS = ["val_loss", "checkpoint_on"]  # of a checkpoint, in early releases


class Decisions:
    def __init__(
        self,
        fit: Fit,
        around: Callable[[str, list[str], list[dict[str, Any]]], ContextManager[Any]],
        by_hand: Callable[[int, Any], Any],
    ) -> None:
        """`around` gets who decides, on which keys, and copies of the metrics that it may read them from.

        `by_hand` gets an optimizer's number and the value that the user gives its scheduler, and returns one.
        """
        self._fit, self._around, self._by_hand = fit, around, by_hand
        self._is_deciding = False

    def watch(self) -> bool:
        """Returns whether anything is known to decide."""
        fit, log = self._fit, self._fit.internals.log
        deciders = {"EarlyStopping": log.stopping_decision.name, "ModelCheckpoint": log.checkpoint_decision.name}
        has_monitor = False
        for callback in fit.trainer.callbacks:
            for kind in deciders.keys() & lineage(callback, fit.package).split():
                has_monitor |= bool(_keys_of(callback))
                own = [name for name in _HOOKS if not is_lightnings(getattr(callback, name, None), fit.package)]
                for name in (deciders[kind], *own):
                    fit.wrap_callback(callback, name, self._callback_of(callback))
        fit.wrap(log.update_rates, self._update_rates)
        plateaus = [each["scheduler"] for each in fit.schedulers() if isinstance(each["scheduler"], ReduceLROnPlateau)]
        fit.wraps.wrap(ReduceLROnPlateau, "step", never_compiled(self._plateau_step))
        for plateau in plateaus:
            if not is_lightnings(type(plateau).step, "torch."):  # an override may never call its base class
                fit.wraps.wrap_stateful(plateau, "step", never_compiled(self._plateau_step))
        return has_monitor or bool(plateaus) or any(each.get("reduce_on_plateau") for each in fit.schedulers())

    @contextlib.contextmanager
    def _deciding(self, who: str, keys: list[str], copies: list[dict[str, Any]]) -> Iterator[None]:
        if self._is_deciding or not self._fit.can_talk:
            yield
            return
        self._is_deciding = True
        try:
            with self._around(who, keys, copies) if keys else contextlib.nullcontext():
                yield
        finally:
            self._is_deciding = False

    def _callback_of(self, callback: Any) -> Any:
        def decide(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            with self._deciding(type(callback).__name__, _keys_of(callback), []):
                return wrapped(*args, **kwargs)

        return decide

    def _update_rates(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        fit = self._fit
        plateaus = [each for each in fit.schedulers() if each.get("reduce_on_plateau") and each.get("monitor")]
        if not plateaus:
            return wrapped(*args, **kwargs)
        given = arguments_of(wrapped, args, kwargs)
        number = 1 + (fit.coordinator.step.batch if given["interval"] == "step" else fit.trainer.current_epoch)
        due = [each for each in plateaus if each["interval"] == given["interval"] and not number % each["frequency"]]
        if not due or not given.get("update_plateau_schedulers", True):
            return wrapped(*args, **kwargs)
        copies = [] if given.get("monitor_metrics") is None else [given["monitor_metrics"]]
        with self._deciding(type(due[0]["scheduler"]).__name__, sorted({each["monitor"] for each in due}), copies):
            return wrapped(*args, **kwargs)

    def _plateau_step(self, wrapped: Any, scheduler: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # The scheduler of an optimizer that the trainer does not have, as in an inner loop, is the rank's own.
        optimizer = unwrap_optimizer(scheduler.optimizer) if scheduler else None
        numbers = [n for n, each in enumerate(self._fit.optimizers()) if each is optimizer]
        if self._is_deciding or not numbers or not self._fit.can_talk:
            return wrapped(*args, **kwargs)
        if args:
            args = (self._by_hand(numbers[0], args[0]), *args[1:])
        elif "metrics" in kwargs:
            kwargs = {**kwargs, "metrics": self._by_hand(numbers[0], kwargs["metrics"])}
        with self._deciding("", [], []):
            return wrapped(*args, **kwargs)


def _keys_of(callback: Any) -> list[str]:
    keys = [callback.monitor] if isinstance(callback.monitor, str) else []
    if not keys and hasattr(callback, "_add_backward_monitor_support"):
        keys = list(_IMPLICIT_MONITORS)
    in_file_name = re.findall(r"\{([^}:!]+)", str(getattr(callback, "filename", None) or ""))
    return list(dict.fromkeys(keys + [key for key in in_file_name if key not in ("epoch", "step")]))
