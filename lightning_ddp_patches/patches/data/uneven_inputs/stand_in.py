"""The `training_step` of a rank that has run out of data."""

from __future__ import annotations

from typing import Any, NoReturn

import torch

from ....control.bits import mask_of, members_of
from ....control.standings import Operation, Row, Standing
from ....fit.fit import Fit, hook_call, lineage
from ....patching.messages import PREFIX
from ....patching.wrapping import Wraps
from ....reducer.engine import Engine
from ....reducer.parameters import parameters_of
from ....torch_versions import never_compiled

_ROUNDS_IN_A_COLLECTIVE = 24  # one a heartbeat
_BACKWARDS = (Operation.BACKWARD_START, Operation.BACKWARD_END, Operation.BACKWARD)
_OWN_COLLECTIVES = "the other ranks' training_step has a collective of its own, such as all_gather"


def cleared_gradients(gradients: dict[int, Any]) -> int:
    """A mask of the slots that hold nothing from an earlier backward."""
    return mask_of([slot for slot, each in gradients.items() if each is None or each.is_sparse or not each.ne(0).any()])


class StandIn:
    def __init__(self, fit: Fit) -> None:
        self.is_idle = False
        self._fit = fit
        self._wraps: Wraps | None = None
        self._last_outputs: list[Any] = []
        self._stepped: dict[int, Any] = {}  # optimizers, since the last backward that this rank answered

    def start(self, is_idle: bool) -> None:
        """From this rank's last real batch on."""
        fit = self._fit
        if is_idle and not self.is_idle:
            self._refuse_what_needs_data()
        self.is_idle = is_idle
        if self._wraps is None:
            self._wraps = Wraps()
            self._wraps.wrap_method(fit.module, "training_step", never_compiled(self._training_step))
            if hasattr(fit.module, "training_step_end"):
                self._wraps.wrap_method(fit.module, "training_step_end", self._training_step_end)
            for target in {fit.seams.hooks, fit.seams.loop.module_hooks}:
                fit.wrap_target(target, self._hook, self._wraps)

    def stop(self) -> None:
        if self._wraps:
            self._wraps.undo()
        self.is_idle, self._wraps, self._last_outputs = False, None, []

    def note_step(self, optimizer: Any) -> None:
        self._stepped[id(optimizer)] = optimizer

    def _hook(self, wrapped: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Hooks that read the step's outputs get those of the last real one."""
        trainer, name, arguments = hook_call(instance, args)
        if name == "on_train_batch_end" and arguments and self._fit.is_mine(trainer):
            at = len(args) - len(arguments)
            if self.is_idle and self._last_outputs:
                args = (*args[:at], *self._last_outputs, *args[at + 1 :])
            self._last_outputs = [args[at]]
        return wrapped(*args, **kwargs)

    def _training_step_end(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return None if self.is_idle else wrapped(*args, **kwargs)

    def _training_step(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Inside DDP's `forward`, which has answered the broadcast of buffers."""
        if not self.is_idle:
            self._stepped.clear()
            return wrapped(*args, **kwargs)
        if self._fit.is_automatic:
            self._wait_for(*_BACKWARDS, Operation.BACKWARD_NOTICE, Operation.SKIPPED_BATCH)
        else:
            self._answer_manual_step()
        return None

    def _answer_manual_step(self) -> None:
        driver, coordinator = self._fit.driver, self._fit.coordinator
        assert driver, "an epoch is evened out only with an engine of ours"
        engine, was_told = driver.engine, False
        while True:
            seen = self._wait_for(*_BACKWARDS, Operation.BACKWARD_NOTICE, Operation.OPTIMIZER_STEP)
            if not seen:
                return
            for each in seen:
                if each.operation is Operation.BACKWARD_NOTICE:
                    self._clear(engine, members_of(each.detail))
                    was_told = True
            operations = {each.operation: each for each in seen}
            if not operations.keys().isdisjoint(_BACKWARDS):
                if not was_told:  # of a bare backward, or of one that began before this rank ran out
                    stepped = [each for optimizer in self._stepped.values() for each in parameters_of(optimizer)]
                    self._clear(engine, engine.index.slots(stepped))
                driver.flush()
                was_told = False
                self._stepped.clear()
            elif Operation.OPTIMIZER_STEP in operations:
                # Its own gradients, which are none, differ from any rank's.
                coordinator.ask(
                    Operation.OPTIMIZER_STEP, 0, 0, -1, subject=operations[Operation.OPTIMIZER_STEP].subject
                )

    @staticmethod
    def _clear(engine: Engine, slots: list[int]) -> None:
        """What this rank has accumulated from its own batches still counts."""
        for slot in set(slots).difference(engine.local.slots()) & engine.index.parameters.keys():
            engine.index.parameters[slot].grad = None

    def _wait_for(self, *operations: Operation) -> list[Standing]:
        """The standings of ranks that are at one of these in this step. Empty when they have left the step."""
        seen: list[Standing] = []
        blocked_rounds = 0

        def is_over(row: Row, mine: Standing) -> bool:
            nonlocal blocked_rounds
            others = [each for each in row if each.operation is not Operation.STAND_BY]
            seen[:] = [each for each in others if each.operation in operations and each.step == mine.step]
            told = [each for each in seen if each.operation is Operation.BACKWARD_NOTICE]
            is_blocked = bool(others) and all(each.is_in_collective for each in others)
            blocked_rounds = blocked_rounds + 1 if is_blocked else 0
            if blocked_rounds > _ROUNDS_IN_A_COLLECTIVE or any(each.collectives != mine.collectives for each in told):
                self._refuse(_OWN_COLLECTIVES)
            return bool(seen) or not others or any(each.step > mine.step for each in row)

        self._fit.coordinator.show(Operation.STAND_BY, is_over)
        return seen

    def _refuse_what_needs_data(self) -> None:
        fit = self._fit
        if any(isinstance(each, torch.nn.SyncBatchNorm) and each.training for each in fit.module.modules()):
            self._refuse("SyncBatchNorm needs a batch on every rank")
        if fit.driver and fit.driver.engine.has_collectives:
            self._refuse("backward has collectives of its own")
        kinds = " ".join(map(lineage, fit.optimizers()))
        if "LBFGS" in kinds or (not fit.is_automatic and ("ZeroRedundancy" in kinds or "OSS" in kinds)):
            self._refuse("this optimizer needs every rank to run the step")
        if not fit.is_automatic and "manual_backward" not in fit.patches:
            self._refuse("manual_backward is not applied")

    def _refuse(self, reason: str) -> NoReturn:
        rank, epoch = self._fit.coordinator.rank, self._fit.trainer.current_epoch
        raise RuntimeError(
            f"{PREFIX}rank {rank} has run out of data in epoch {epoch}, and cannot stand by for the other ranks, "
            f"because {reason}. Give every rank the same number of batches, or set limit_train_batches to the "
            "shortest shard's."
        )
