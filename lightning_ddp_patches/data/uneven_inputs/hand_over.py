"""At a batch's end, gives the ranks that stood by what `training_step` changed on the others."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import torch

from ...fit.fit import Fit
from ...ranks.broadcast import broadcast
from ...ranks.masks import mask_of, members_of
from ...ranks.positions import Topic
from ...ranks.tallies import tallies_of
from ...tensors.checksum import checksum, has_checksum
from ...tensors.parameters import ignored_by, parameters_of, unignored_parameters
from .stand_in import cleared_gradients

_FIRST_SEARCHES = 2


class HandOver:
    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._stepped: list[int] = []  # optimizers, in this batch
        self._frozen_sums: dict[str, int] | None = None  # when the first rank ran out
        self._moving: set[str] = set()
        self._searches = 0

    def note_step(self, optimizer: Any) -> None:
        self._stepped += [n for n, each in enumerate(self._fit.optimizers()) if each is optimizer]

    def forget_steps(self) -> None:
        self._stepped = []

    def reset(self) -> None:
        self._frozen_sums, self._searches = None, 0

    def watch(self) -> None:
        """From when it is known that some rank runs out."""
        if self._frozen_sums is None:
            self._frozen_sums = {name: checksum(each) for name, each in self._frozen().items()}

    def run(self, is_idle: bool, is_last: bool) -> None:
        fit, coordinator = self._fit, self._fit.coordinator
        mine = tallies_of(is_idle=is_idle, is_last=is_last, source=math.inf if is_idle else coordinator.rank)
        answer = coordinator.ask(Topic.HAND_OVER, tallies=mine, within_stage=True)
        if not answer.all_came or answer.tallies["is_idle"].is_unanimous:
            return
        source, is_last = int(answer.tallies["source"].lowest), bool(answer.tallies["is_last"].highest)
        # DDP takes the buffers from rank 0, which would undo what the ranks with data put in them.
        with_buffers = source != 0 and fit.wrapper.broadcast_buffers
        state = self._collect(with_buffers, is_last) if coordinator.rank == source else {}
        state = broadcast(state, source, coordinator, self._tensors_by_place(), is_wanted=is_idle)
        if is_idle:
            with torch.no_grad():
                self._adopt(state)

    def _collect(self, with_buffers: bool, is_last: bool) -> dict[str, Any]:
        fit, frozen = self._fit, self._frozen()
        state: dict[str, Any] = {"tensors": dict(self._buffers()) if with_buffers else {}}
        # The step may move frozen weights, as in a moving average. A frozen model is too large to search each time.
        self._searches += 1
        if is_last or self._searches <= _FIRST_SEARCHES:
            sums = self._frozen_sums or {}
            self._moving.update(name for name, each in frozen.items() if sums.get(name) != checksum(each))
        state["tensors"].update({name: each for name, each in frozen.items() if name in self._moving})
        if not fit.is_automatic and self._stepped:
            slots = {id(each): slot for slot, each in self._averaged().items()}
            state["stepped"], state["weights"] = self._stepped, self._averaged()
            state["optimizers"] = [
                {slots[id(each)]: dict(values) for each, values in optimizer.state.items() if id(each) in slots}
                for optimizer in fit.optimizers()
            ]
        if not fit.is_automatic:
            gradients = {slot: each.grad for slot, each in self._averaged().items()}
            state["cleared"] = cleared_gradients(gradients)
            state["absent"] = mask_of([slot for slot, each in gradients.items() if each is None or each.is_sparse])
            state["parts"] = [part.state_dict() for part in self._stateful_parts()]
            state["groups"] = [
                {key: each for key, each in group.items() if key != "params"} for group in self._groups()
            ]
        return state

    def _adopt(self, state: dict[str, Any]) -> None:
        fit, averaged = self._fit, self._averaged()
        own = {**self._frozen(), **self._buffers()}
        for name in state["tensors"].keys() & own.keys():
            own[name].copy_(state["tensors"][name])
        for slot, weight in state.get("weights", {}).items():
            averaged[slot].copy_(weight)
        for optimizer, states in zip(fit.optimizers(), state.get("optimizers", ())):
            optimizer.state.update({averaged[slot]: values for slot, values in states.items()})
        for part, values in zip(self._stateful_parts(), state.get("parts", ())):
            part.load_state_dict(values)
        for group, settings in zip(self._groups(), state.get("groups", ())):
            group.update(settings)
        for number in state.get("stepped", ()):
            optimizer = fit.optimizers()[number]
            assert fit.driver, "an epoch is evened out only with an engine of ours"
            fit.driver.engine.local.forget(fit.driver.engine.index.slots(parameters_of(optimizer)))
            fit.tell.on_optimizer_stepped(optimizer)
        if "cleared" in state and fit.driver:
            # As `zero_grad` left them on the others, for this rank's next real step.
            cleared, absent = set(members_of(state["cleared"])), set(members_of(state["absent"]))
            for slot in averaged.keys() - fit.driver.engine.local.slots():
                if slot in cleared or averaged[slot].grad is None:
                    averaged[slot].grad = None if slot in absent else torch.zeros_like(averaged[slot])

    def _tensors_by_place(self) -> dict[Any, torch.Tensor]:
        places: dict[Any, Any] = {**self._frozen(), **self._buffers(), **self._averaged()}
        for number, optimizer in enumerate(self._fit.optimizers()):
            for slot, parameter in self._averaged().items():
                places.update({(number, slot, key): each for key, each in optimizer.state.get(parameter, {}).items()})
        return {place: each for place, each in places.items() if torch.is_tensor(each)}

    def _averaged(self) -> dict[int, torch.Tensor]:
        return dict(self._fit.driver.engine.index.parameters) if self._fit.driver else {}

    def _frozen(self) -> dict[str, torch.Tensor]:
        wrapper = self._fit.wrapper
        named = unignored_parameters(wrapper.module, ignored_by(wrapper))
        return {name: each for name, each in named if not each.requires_grad and has_checksum(each)}

    def _buffers(self) -> dict[str, torch.Tensor]:
        wrapper = self._fit.wrapper
        return {name: each for name, each in wrapper.module.named_buffers() if name not in ignored_by(wrapper)}

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._fit.optimizers() for group in optimizer.param_groups]

    def _stateful_parts(self) -> list[Any]:
        fit = self._fit
        parts = [each["scheduler"] for each in fit.schedulers()]
        for path in filter(None, (fit.internals.loop.scaler, fit.internals.loop.manual_steps)):
            with contextlib.suppress(AttributeError):  # only some precisions have a scaler
                parts.append(fit.find(path))
        return [each for each in parts if hasattr(each, "state_dict")]
