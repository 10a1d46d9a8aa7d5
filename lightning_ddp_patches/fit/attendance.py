"""The start of a run: learn whether every rank has the package, at a barrier of Lightning's."""

from __future__ import annotations

import weakref
from typing import Any, Callable, Sequence

import torch.distributed as dist

from ..patching.messages import complain
from ..patching.wrapping import Wraps
from ..ranks.collectives import Ranks
from ..ranks.roll_call import Attendance, RollCall
from ..releases.lightning import module_of
from ..releases.pytorch import default_group
from .fit import Fit, identity, running_fits
from .listener import FitListener, override


class SetupRollCall:
    """From Lightning 1.6, which has a barrier right after the hook `setup`. Loaders can be made from there on."""

    def __init__(self) -> None:
        self._roll_calls: weakref.WeakKeyDictionary[Any, RollCall] = weakref.WeakKeyDictionary()  # by trainer
        self._attendances: weakref.WeakKeyDictionary[Any, Attendance] = weakref.WeakKeyDictionary()

    def answer(self, trainer: Any, settings: str) -> None:
        self._attendances.pop(trainer, None)
        self._roll_calls[trainer] = RollCall(default_group(), "setup", settings)
        self._roll_calls[trainer].answer()

    def attendance(self, trainer: Any) -> Attendance | None:
        """Return None before that barrier, or with no such roll call. The first call after it is a collective."""
        if trainer in self._roll_calls:
            if module_of(trainer)._current_fx_name == "setup":
                return None
            roll_call = self._roll_calls.pop(trainer)
            self._attendances[trainer] = roll_call.attendance(trainer.strategy.root_device, follows_barrier=True)
        return self._attendances.get(trainer)

    def forget(self, trainer: Any) -> None:
        self._roll_calls.pop(trainer, None)
        self._attendances.pop(trainer, None)


at_setup = SetupRollCall()


def ranks_at_loader_setup(trainer: Any) -> Ranks | None:
    """Return the ranks if they can meet where Lightning sets a loader up, which can be before a run has begun."""
    fit = running_fits.get(identity(trainer))
    if fit and fit.has_met is not None:
        return fit.ranks if fit.can_meet else None
    attendance = at_setup.attendance(trainer)
    return Ranks(default_group(), trainer.strategy.root_device) if attendance and attendance.is_complete else None


class Attending(FitListener):
    """Until the ranks know that all of them have the package, the run is stock."""

    def __init__(self, fit: Fit, settings: str, listeners: Callable[[], Sequence[FitListener]]) -> None:
        self._fit, self._listeners = fit, listeners
        self._roll_call = RollCall(default_group(), "fit" if fit.trains else "evaluation", settings)
        self._at_barrier = Wraps()

    def start(self) -> None:
        fit = self._fit
        attendance = at_setup.attendance(fit.trainer)
        if attendance:
            self._meet(attendance)
            return
        self._at_barrier.wrap(fit.find(fit.internals.strategy), "barrier", self._barrier)
        fit.cleanup.callback(self._at_barrier.undo)
        fit.add_listeners(self)

    @override
    def on_train_start(self) -> None:
        if self._fit.has_met is None:
            self._roll_call.answer()
            self._meet(self._roll_call.attendance(self._fit.device, follows_barrier=False))
            for listener in self._fit.listeners[self._fit.listeners.index(self) + 1 :]:
                listener.on_train_start()

    def _barrier(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._roll_call.answer()
        barriers: list[Any] = []  # a strategy's own may do nothing

        def count(barrier: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            barriers.append(barrier)
            return barrier(*args, **kwargs)

        with Wraps() as wraps:
            wraps.wrap(dist, "barrier", count)
            result = wrapped(*args, **kwargs)
        if barriers and self._fit.has_met is None:
            self._meet(self._roll_call.attendance(self._fit.device, follows_barrier=True))
        return result

    def _meet(self, attendance: Attendance) -> None:
        fit, complaint = self._fit, attendance.complaint
        fit.has_met = attendance.is_complete
        self._at_barrier.undo()
        if attendance.is_complete:
            fit.connect()
            fit.add_listeners(*self._listeners())
            fit.tell.on_fit_start()
            return
        fit.left_stock = complaint or "the ranks could not meet"
        if (complaint and fit.trains) or fit.may_raise:
            complain(f"this fit is left stock on every rank: {complaint or 'another rank says why'}.", fit.may_raise)
