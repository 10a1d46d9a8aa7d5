"""A rank that stops by itself leaves the others waiting for its gradients.

Its request travels with the next backward's notice or vote, and is held back until all ranks have read that, or
until the epoch ends, unless every rank makes it at the same point.
"""

from __future__ import annotations

import enum
import sys
from typing import TYPE_CHECKING, Any

from ..fit.fit import Fit, hook_call
from ..fit.listener import override
from ..fit.patch import Patch
from ..patching.targets import Target
from ..patching.versions import Releases
from ..ranks.positions import Topic
from ..ranks.tallies import tallies_of
from ..releases.lightning import Internals, fit_targets

if TYPE_CHECKING:
    from ..gradients.engines.engine import Averaged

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


class _Request(enum.Enum):
    STOP = enum.auto()
    END_EPOCH = enum.auto()


class StopTogether(Patch):
    name = "stop_together"
    repairs = "a rank that stops alone"
    releases = Releases("1.0")

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._held: set[_Request] = set()  # this rank's, which the others have yet to hear
        self._agreed: set[_Request] = set()
        self._has_settled = False  # a request since the last backward, whose notices may still carry it

    @staticmethod
    @override
    def targets(internals: Internals) -> list[Target]:
        failure = [internals.loop.saves_after_failure.base] if internals.loop.saves_after_failure else []
        return [*fit_targets(internals), internals.loop.module_hooks, internals.loop.epoch_done.base, *failure]

    @override
    def on_fit_start(self) -> None:
        fit = self.fit
        if fit.can_talk:
            fit.wrap_target(fit.internals.loop.module_hooks, self._hook)
            if fit.internals.loop.saves_after_failure:
                fit.wrap(fit.internals.loop.saves_after_failure, self._checkpoint)

    @override
    def on_backward_start(self, is_local: bool) -> None:
        if self.fit.trainer.should_stop:
            self._post()

    @override
    def on_gradients_due(self, optimizer: Any, closure_to_come: bool) -> None:
        self._post()

    @override
    def on_gradients_averaged(self, averaged: Averaged) -> None:
        is_outdated, self._has_settled = averaged.is_delayed and self._has_settled, False
        if self.fit.in_lockstep and not is_outdated:
            if averaged.bulletin.wants_to_stop:
                if not (self.fit.trainer.should_stop or self._held):
                    self.note_change(f"rank {self.fit.coordinator.rank} stopped with a rank that had asked to", "stop")
                self._grant(_Request.STOP)
            if averaged.bulletin.wants_to_end_epoch:
                self._grant(_Request.END_EPOCH)

    @override
    def on_epoch_done(self) -> None:
        fit = self.fit
        if fit.in_lockstep and fit.can_talk and self._another_epoch_follows():
            self._agreed.discard(_Request.STOP)
            wants_to_stop = self._wants_to_stop()
            answer = fit.coordinator.ask(Topic.EPOCH_END, tallies=tallies_of(wants_to_stop=wants_to_stop))
            if answer.all_came and answer.tallies["wants_to_stop"].highest:
                if wants_to_stop and not answer.tallies["wants_to_stop"].is_unanimous:
                    self._note_lone(_Request.STOP)
                self._grant(_Request.STOP)
            elif wants_to_stop:
                self._hold(_Request.STOP)
                fit.trainer.should_stop = False
        self._held.discard(_Request.END_EPOCH)
        self._agreed.discard(_Request.END_EPOCH)
        self._has_settled = True
        self._post()

    def _another_epoch_follows(self) -> bool:
        trainer = self.fit.trainer
        is_out_of_steps = trainer.max_steps not in (None, -1) and trainer.global_step >= trainer.max_steps
        is_out_of_epochs = trainer.max_epochs == self.fit.coordinator.step.epoch + 1
        return not (is_out_of_steps or is_out_of_epochs or (_Request.STOP in self._agreed and trainer.should_stop))

    def _wants_to_stop(self) -> bool:
        is_new = self.fit.trainer.should_stop and _Request.STOP not in self._agreed
        return bool(is_new) or _Request.STOP in self._held

    def _post(self) -> None:
        bulletin = self.fit.coordinator.bulletin
        bulletin.wants_to_stop, bulletin.wants_to_end_epoch = self._wants_to_stop(), _Request.END_EPOCH in self._held

    def _hold(self, request: _Request) -> None:
        if request not in self._held:
            self._held.add(request)
            self._note_lone(request)

    def _note_lone(self, request: _Request) -> None:
        coordinator, wish = self.fit.coordinator, "stop" if request is _Request.STOP else "end the epoch"
        self.note_change(f"rank {coordinator.rank} asked to {wish}{coordinator.step}, and all did so together", wish)

    def _grant(self, request: _Request) -> None:
        self._held.discard(request)
        self._agreed.add(request)
        self._has_settled = True
        if request is _Request.STOP:
            self.fit.trainer.should_stop = True
        self._post()

    def _hook(self, wrapped: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        response = wrapped(*args, **kwargs)
        if response is None and not (self.fit.trainer.should_stop or self._agreed):
            return None
        trainer, name, _ = hook_call(instance, args)
        is_batch_start = name == "on_train_batch_start"
        if not (is_batch_start or name in _HOOKS) or not self.fit.is_mine(trainer):
            return response
        if not trainer.should_stop:  # Lightning takes it back while `min_epochs` is not met
            self._agreed.discard(_Request.STOP)
        if is_batch_start:
            is_request = isinstance(response, int) and response == -1
            if _Request.END_EPOCH in self._agreed:
                return -1
            return None if is_request and not self._is_granted(_Request.END_EPOCH) else response
        if self._wants_to_stop() and not self._is_granted(_Request.STOP):
            self.fit.trainer.should_stop = False
        return response

    def _is_granted(self, request: _Request) -> bool:
        """It is if every rank makes it here. If not, it is held."""
        if request in self._held:
            return False
        if not self.fit.in_lockstep or self._is_made_by_all(request):
            self._grant(request)
            return True
        self._hold(request)
        self._post()
        return False

    def _is_made_by_all(self, request: _Request) -> bool:
        answer = self.fit.coordinator.ask(Topic.STOP, request.name, within_stage=True)
        have_left = all(each.data_reach and each.data_reach.has_left_epoch for each in answer.others)
        return answer.all_came or (request is _Request.END_EPOCH and bool(answer.others) and have_left)

    def _checkpoint(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The last one has collectives, so it can be saved only if every rank is leaving."""
        fit = self.fit
        is_failing = fit.is_interrupted and sys.exc_info()[0] not in (None, KeyboardInterrupt)
        if is_failing and not fit.coordinator.ask(Topic.FAILURE).all_came:
            self.note_change("the last checkpoint was left out, since one rank had raised", "checkpoint")
            return None
        return wrapped(*args, **kwargs)
