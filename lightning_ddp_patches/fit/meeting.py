"""The start of a fit: learn whether every rank has the package, at a barrier of Lightning's."""

from __future__ import annotations

import weakref
from typing import Any, Callable, Sequence

import torch
import torch.distributed as dist

from ..patching.messages import complain
from ..patching.wrapping import Wraps
from ..ranks.coordinator import CannotCoordinate, Coordinator
from ..ranks.roll_call import Attendance, RollCall
from ..ranks.traffic import collectives_started, counting_collectives
from .fit import Fit
from .listener import FitListener, override


class SetupRollCall:
    """The tuner starts the loop with no barrier. But there is one between the hooks `setup` and `on_fit_start`."""

    def __init__(self, settings: str) -> None:
        self._settings = settings
        self._roll_calls: weakref.WeakKeyDictionary[Any, RollCall] = weakref.WeakKeyDictionary()  # by trainer
        self.attendances: weakref.WeakKeyDictionary[Any, Attendance] = weakref.WeakKeyDictionary()

    def before_barrier(self, trainer: Any) -> None:
        self._roll_calls[trainer] = RollCall(dist.distributed_c10d._get_default_group(), "setup", self._settings)
        self._roll_calls[trainer].answer()

    def after_barrier(self, trainer: Any) -> None:
        if trainer in self._roll_calls:
            roll_call = self._roll_calls.pop(trainer)
            self.attendances[trainer] = roll_call.attendance(torch.device("cpu"), follows_barrier=True)


class Meeting(FitListener):
    """Until it succeeds, the fit is stock."""

    def __init__(
        self, fit: Fit, settings: str, at_setup: Attendance | None, listeners: Callable[[], Sequence[FitListener]]
    ) -> None:
        self._fit, self._at_setup, self._listeners = fit, at_setup, listeners
        occasion = "fit" if fit.trains else "evaluation"
        self._roll_call = RollCall(dist.distributed_c10d._get_default_group(), occasion, settings)
        self._at_barrier = Wraps()

    def call(self) -> None:
        fit = self._fit
        self._at_barrier.wrap(fit.find(fit.internals.strategy), "barrier", self._barrier)
        fit.cleanup.callback(self._at_barrier.undo)
        fit.add_listeners(self)

    @override
    def on_train_start(self) -> None:
        if self._fit.has_met is None:
            if self._at_setup is None:
                self._roll_call.answer()
            self._meet(self._at_setup or self._roll_call.attendance(self._fit.device, follows_barrier=False))

    def _barrier(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._roll_call.answer()
        with counting_collectives:
            before = collectives_started()
            result = wrapped(*args, **kwargs)
            has_waited = collectives_started() != before  # a strategy's barrier may do nothing
        if has_waited and self._fit.has_met is None:
            self._meet(self._roll_call.attendance(self._fit.device, follows_barrier=True))
        return result

    def _meet(self, attendance: Attendance) -> None:
        fit, complaint = self._fit, attendance.complaint
        fit.has_met = False
        self._at_barrier.undo()
        if attendance.is_complete:
            complaint = connect_fit(fit)
            if complaint is None:
                fit.has_met = True
                fit.add_listeners(*self._listeners())
                fit.tell.on_fit_start()
                return
            complaint = complaint if fit.group.rank() == 0 else None
        is_fatal = fit.mode != "on"
        if (complaint and fit.trains) or is_fatal:
            complain(f"this fit is left stock on every rank: {complaint or 'another rank says why'}.", is_fatal)


def connect_fit(fit: Fit) -> str | None:
    """Give the fit a coordinator for its wrapper's ranks. Returns why it has none, alike on each of them."""
    try:
        coordinator = fit.coordinator = Coordinator(fit.group, fit.device)
    except CannotCoordinate as error:
        return str(error)
    fit.cleanup.callback(lambda: coordinator.close(is_failing=fit.has_raised))
    return None
