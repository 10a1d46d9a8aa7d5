"""The start of a fit: learn whether every rank has the package, and connect them, at a barrier of Lightning's."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch.distributed as dist

from ..control.connecting import CannotConnect, connect
from ..control.roll_call import RollCall
from ..patching.messages import complain
from ..patching.wrapping import Wraps
from .fit import Fit
from .listener import FitListener, override

# The tuner, or a fork, may start the loop with no barrier. Ranks that have the package are then moments apart.
_SECONDS_WITHOUT_BARRIER = 30.0
_SECONDS_AFTER_BARRIER = 1.0  # a strategy's barrier may do nothing


class Meeting(FitListener):
    """Until it succeeds, the fit is stock."""

    def __init__(self, fit: Fit, settings: str, listeners: Callable[[], Sequence[FitListener]]) -> None:
        self._fit, self._listeners = fit, listeners
        self._roll_call = RollCall(
            dist.distributed_c10d._get_default_group(), "fit" if fit.trains else "evaluation", settings
        )
        self._at_barrier = Wraps()
        self._is_due = True

    def call(self) -> None:
        fit = self._fit
        # An evaluation may have no barrier at all, and then it leaves nothing in the store.
        if fit.trains:
            self._roll_call.answer()
        self._at_barrier.wrap_method(fit.find(fit.seams.strategy), "barrier", self._barrier)
        fit.cleanup.callback(self._at_barrier.undo)
        fit.add_listeners(self)

    @override
    def on_train_start(self) -> None:
        if self._is_due:
            self._hold(_SECONDS_WITHOUT_BARRIER)

    def _barrier(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_due and not self._fit.trains:
            self._roll_call.answer()
        result = wrapped(*args, **kwargs)
        if self._is_due:
            self._hold(_SECONDS_AFTER_BARRIER)
        return result

    def _hold(self, patience: float) -> None:
        fit, self._is_due = self._fit, False
        fit.has_met = False
        self._at_barrier.undo()
        is_complete, complaint = self._roll_call.attendance(patience)
        if is_complete:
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
        fit.coordinator = connect(fit.group, fit.device)
    except CannotConnect as error:
        return str(error)
    fit.cleanup.callback(fit.coordinator.close)
    return None
