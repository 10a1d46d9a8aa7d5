"""The `training_step` of a rank that has run out of data."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch

from ...fit.fit import Fit, hook_call, lineage
from ...patching.messages import PREFIX
from ...patching.wrapping import Wraps
from ...ranks.masks import mask_of, members_of
from ...ranks.positions import Position, Topic
from ...ranks.tallies import tallies_of
from ...releases.pytorch import never_compiled
from ...tensors.parameters import parameters_of

if TYPE_CHECKING:
    from ...gradients.engines.engine import Engine


class DataReach(NamedTuple):
    """What a rank that has data lets the others see."""

    epoch: int
    goes_on_after: int  # the index of a batch that was not its last
    has_left_epoch: bool = False  # at the end of its own data, where the others have more
    cleared: int | None = None  # `cleared_gradients`, before its manual backwards since the last that synchronised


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
            self._wraps.wrap(fit.module, "training_step", never_compiled(self._training_step))
            if hasattr(fit.module, "training_step_end"):
                self._wraps.wrap(fit.module, "training_step_end", self._training_step_end)
            for target in {fit.internals.hooks, fit.internals.loop.module_hooks}:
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
        fit, self._fit.has_no_loss = self._fit, True
        fit.changes.note(
            "uneven_inputs", f"rank {fit.coordinator.rank} had no data{fit.coordinator.step}, and stood by"
        )
        if self._fit.is_automatic:
            self._wait_for_others(Topic.SKIPPED_BATCH)  # `skipped_batch` then puts a loss in the place of None
        else:
            self._answer_manual_step()
        return None

    def _answer_manual_step(self) -> None:
        driver, coordinator = self._fit.driver, self._fit.coordinator
        assert driver, "an epoch is evened out only with an engine of ours"
        while True:
            position = self._wait_for_others(Topic.OPTIMIZER_STEP)
            if position is None:
                return
            if position.question:
                # Its own gradients, which are none, differ from any rank's.
                mine = tallies_of(has_bare=False, is_due=False, gradients=-1)
                within_stage = position.question.stage is not None
                coordinator.ask(Topic.OPTIMIZER_STEP, position.question.subject, mine, within_stage)
                continue
            if position.data_reach and position.data_reach.cleared is not None:
                self._clear(driver.engine, members_of(position.data_reach.cleared))
            else:  # it is a bare backward, or that rank has yet to hear that this one has run out
                stepped = [each for optimizer in self._stepped.values() for each in parameters_of(optimizer)]
                self._clear(driver.engine, driver.engine.index.slots(stepped))
            driver.flush()
            self._stepped.clear()

    @staticmethod
    def _clear(engine: Engine, slots: list[int]) -> None:
        """What this rank has accumulated from its own batches still counts."""
        for slot in set(slots).difference(engine.local.slots()) & engine.index.parameters.keys():
            engine.index.parameters[slot].grad = None

    def _wait_for_others(self, topic: Topic) -> Position | None:
        """That of a rank that needs this one, in a backward or at `topic`. None when they have left the step."""
        progress = self._fit.coordinator.progress
        while True:
            others = self._fit.coordinator.ask(Topic.STAND_BY, within_stage=True).others
            mine = progress.report().position
            for each in others:
                if each.collectives_in_steps > mine.collectives_in_steps or (each.waits_elsewhere and each.is_in_step):
                    self._refuse("the other ranks' training_step has a collective of its own, such as all_gather")
            for each in others:
                if each.is_in_backward_after(mine.place) and each.backward_began_at.is_in_stage_of(mine.place):
                    return each
            askers = [each for each in others if each.question and each.place.is_in_stage_of(mine.place)]
            for each in askers:
                if each.question and each.question.topic is topic:
                    return each
            furthest = max((each.place for each in askers), default=mine.place)
            if furthest <= mine.place:
                return None
            progress.place = furthest  # so that what they ask there is given up before this question is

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
