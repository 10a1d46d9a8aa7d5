"""The start of a fit: learn whether every rank has the package, at a barrier of Lightning's."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, Callable, Iterator, Sequence

import torch
import torch.distributed as dist

from ..patching.messages import complain
from ..patching.wrapping import Wraps
from ..ranks.coordinator import CannotCoordinate, Coordinator
from ..ranks.roll_call import Attendance, RollCall
from ..ranks.traffic import collectives_started, counting_collectives
from ..releases.lightning import module_of
from .fit import Fit, identity, running_fits, talking_coordinator
from .listener import FitListener, override


class SetupRollCall:
    """For what comes before a fit's own barrier: the tuner's loops, and a loader for `estimated_stepping_batches`.

    Lightning has a barrier right after the hook `setup`.
    """

    def __init__(self) -> None:
        self._roll_calls: weakref.WeakKeyDictionary[Any, RollCall] = weakref.WeakKeyDictionary()  # by trainer
        self._attendances: weakref.WeakKeyDictionary[Any, Attendance] = weakref.WeakKeyDictionary()

    def answer(self, trainer: Any, settings: str) -> None:
        self._roll_calls[trainer] = RollCall(dist.distributed_c10d._get_default_group(), "setup", settings)
        self._roll_calls[trainer].answer()

    def attendance(self, trainer: Any) -> Attendance | None:
        """None before that barrier, and if there was no such roll call."""
        if trainer in self._roll_calls:
            if module_of(trainer)._current_fx_name == "setup":
                return None
            roll_call = self._roll_calls.pop(trainer)
            self._attendances[trainer] = roll_call.attendance(torch.device("cpu"), follows_barrier=True)
        return self._attendances.get(trainer)


at_setup = SetupRollCall()


@contextlib.contextmanager
def coordinator_for(trainer: Any) -> Iterator[Coordinator | None]:
    """Where Lightning makes a loader, whose length all ranks then compare. Before a fit it lasts only so long."""
    attendance = None if identity(trainer) in running_fits else at_setup.attendance(trainer)
    with contextlib.ExitStack() as cleanup:
        coordinator = talking_coordinator()
        if attendance and attendance.is_complete:
            with contextlib.suppress(CannotCoordinate):
                coordinator = Coordinator(dist.distributed_c10d._get_default_group(), trainer.strategy.root_device)
                cleanup.callback(coordinator.close)
        yield coordinator


class Meeting(FitListener):
    """Until it succeeds, the fit is stock."""

    def __init__(self, fit: Fit, settings: str, listeners: Callable[[], Sequence[FitListener]]) -> None:
        self._fit, self._at_setup, self._listeners = fit, at_setup.attendance(fit.trainer), listeners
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
        fit.left_stock, is_fatal = complaint or "the ranks could not meet", fit.may_raise
        if (complaint and fit.trains) or is_fatal:
            complain(f"this fit is left stock on every rank: {complaint or 'another rank says why'}.", is_fatal)


def connect_fit(fit: Fit) -> str | None:
    """Give the fit a coordinator for its wrapper's ranks. Returns why it has none, alike on each of them."""
    try:
        coordinator = fit.coordinator = Coordinator(fit.group, fit.device)
    except CannotCoordinate as error:
        return str(error)
    coordinator.progress.hears_every_thread = fit.is_sharded
    fit.cleanup.callback(lambda: coordinator.close(is_failing=fit.has_raised))
    return None
