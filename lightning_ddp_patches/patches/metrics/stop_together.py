"""A rank that stops by itself leaves the others waiting for its gradients.

Its request travels with the next backward's notice or vote, and is held back until all ranks have read that, or
until the epoch ends, unless every rank makes it at the same point.
"""

from __future__ import annotations

import math
import sys
from typing import Any

from ...control.standings import Operation
from ...fit.fit import Fit, hook_call
from ...fit.listener import override
from ...fit.seams import Seams, fit_targets
from ...patching.targets import Target
from ...patching.versions import Releases
from ...reducer.engine import Averaged
from ..patch import Patch

_STOP, _END_EPOCH = 1, 2
_SECONDS_WITH_TORCHS_REDUCER = 60.0  # on old torch nothing shows that the others wait in its backward
# The loop looks at `should_stop` after these.
_HOOKS = (
    "on_train_start",
    "on_train_epoch_start",
    "on_train_batch_end",
    "on_batch_end",
    "on_validation_end",
    "on_train_epoch_end",
    "on_epoch_end",
)


class StopTogether(Patch):
    name = "stop_together"
    repairs = "a rank that stops alone"
    releases = Releases("1.0")

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._held = 0  # this rank's requests, which the others have yet to hear
        self._agreed = 0
        self._has_settled = False  # a request since the last backward, whose notices may still carry it

    @staticmethod
    @override
    def targets(seams: Seams) -> list[Target]:
        failure = [seams.loop.saves_after_failure.base] if seams.loop.saves_after_failure else []
        return [*fit_targets(seams), seams.loop.module_hooks, seams.loop.epoch_done.base, *failure]

    @override
    def on_fit_start(self) -> None:
        fit = self.fit
        if fit.can_talk:
            fit.wrap_target(fit.seams.loop.module_hooks, self._hook)
            fit.coordinator.flags = self._requests
            fit.cleanup.callback(setattr, fit.coordinator, "flags", int)
            if fit.seams.loop.saves_after_failure:
                fit.wrap(fit.seams.loop.saves_after_failure, self._checkpoint)

    @override
    def on_gradients_averaged(self, averaged: Averaged) -> None:
        is_outdated, self._has_settled = averaged.is_delayed and self._has_settled, False
        if averaged.vote.flags and self.fit.in_lockstep and not is_outdated:
            self._grant(averaged.vote.flags)

    @override
    def on_epoch_done(self) -> None:
        fit = self.fit
        is_last = fit.trainer.max_epochs == fit.coordinator.step.epoch + 1
        is_settled = self._agreed & _STOP and fit.trainer.should_stop
        if self.fit.in_lockstep and fit.can_talk and not is_last and not is_settled:
            self._agreed &= ~_STOP
            requests = self._requests()
            result = fit.coordinator.ask(Operation.EPOCH_END, patience=math.inf if requests else fit.patience).result
            if result:
                self._grant(result.flags)
            elif requests & _STOP:
                self._held, fit.trainer.should_stop = self._held | _STOP, False
        self._held &= ~_END_EPOCH
        self._agreed &= ~_END_EPOCH
        self._has_settled = True

    def _requests(self) -> int:
        return self._held | (_STOP if self.fit.trainer.should_stop and not self._agreed & _STOP else 0)

    def _grant(self, requests: int) -> None:
        self._held &= ~requests
        self._agreed |= requests
        self._has_settled |= bool(requests)
        if requests & _STOP:
            self.fit.trainer.should_stop = True

    def _hook(self, wrapped: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        response = wrapped(*args, **kwargs)
        trainer, name, _ = hook_call(instance, args)
        is_batch_start = name == "on_train_batch_start"
        if not (is_batch_start or name in _HOOKS) or not self.fit.is_mine(trainer):
            return response
        self.fit.coordinator.advance()
        if not self.fit.trainer.should_stop:  # Lightning takes it back while `min_epochs` is not met
            self._agreed &= ~_STOP
        if is_batch_start:
            return self._answer_to_batch_start(response)
        if (self._requests() & ~self._held and not self._all_request(_STOP)) or self._held & _STOP:
            self.fit.trainer.should_stop = False
        return response

    def _answer_to_batch_start(self, response: Any) -> Any:
        if self._agreed & _END_EPOCH:
            return -1
        is_request = isinstance(response, int) and response == -1
        return None if is_request and (self._held & _END_EPOCH or not self._all_request(_END_EPOCH)) else response

    def _all_request(self, request: int) -> bool:
        """If not, it is held."""
        fit, patience = self.fit, math.inf if self.fit.driver else _SECONDS_WITH_TORCHS_REDUCER
        if not fit.in_lockstep or fit.coordinator.ask(Operation.STOP, subject=request, patience=patience).result:
            self._agreed |= request
            self._has_settled = True
            return True
        self._held |= request
        return False

    def _checkpoint(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The last one has collectives, so it can be saved only if every rank is leaving."""
        fit = self.fit
        is_failing = fit.is_interrupted and sys.exc_info()[0] not in (None, KeyboardInterrupt)
        if is_failing and not fit.coordinator.ask(Operation.FAILURE, patience=fit.patience).result:
            return None
        return wrapped(*args, **kwargs)
