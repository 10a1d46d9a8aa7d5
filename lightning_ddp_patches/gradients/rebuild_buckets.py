"""RuntimeError: Expected to have finished reduction in the prior iteration before starting a new one.

DDP fixes its buckets when it is built. With `find_unused_parameters=False`, a parameter that gets no gradient leaves
its bucket waiting, and `_rebuild_buckets()` raises in the next `forward` or `manual_backward`. Every GAN does that.
A parameter that is unfrozen, added or cast later is in no bucket at all, so the ranks train different models and
nothing raises. Reported in https://github.com/Lightning-AI/pytorch-lightning/issues/20328.

A rank that meets one of these finishes the reduction by marking, and signs it. When all ranks have signed, torch builds
a new reducer that has the right parameters and searches for unused ones. From the next step on, the fault is torch's
own business. If a backward has missed a whole optimizer, each optimizer gets a reducer, so that a GAN sends only the
network that a backward has reached.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from ..fit.listener import override
from ..fit.patch import Patch
from ..patching.messages import warn
from ..patching.versions import Releases
from ..patching.wrapping import SharedWraps, Wraps
from ..ranks.checksum import checksum
from ..releases.pytorch import is_static
from . import wrappers
from .autograd import Backward
from .averager import Averager
from .faults import Fault
from .new_parameters import NewParameters
from .parameters import parameters_of, requires_grad, sparse_tables
from .reducer import Reducer


class RebuildBuckets(Patch):
    name = "rebuild_buckets"
    repairs = "unused, unfrozen and added parameters"
    releases = Releases("1.0")
    needs_one_of = ("manual_backward", "automatic_backward")

    @override
    def on_averager_installed(self, averager: Averager) -> None:
        Rebuilder(averager).start()

    @override
    def on_batch_end(self) -> None:
        if self.fit.averager and self.fit.averager.rebuilder and self.fit.averager.reductions:
            self.fit.averager.rebuilder.looks_at_optimizers = False
            self.fit.stop_telling(self.on_batch_end)


class Rebuilder:
    def __init__(self, averager: Averager) -> None:
        self._averager = averager
        self.new_parameters = NewParameters(averager)
        self.moved: dict[int, torch.Tensor] = {}  # by id, since their reducer was built
        self.looks_at_optimizers = True  # in the first batch: at whether a backward misses one
        self._newcomers: list[torch.Tensor] = []
        self._has_unused = self._misses_an_optimizer = self._has_signed_for_move = self._is_split = False

    def start(self) -> None:
        """All ranks start together, so a tensor that only an optimizer holds is taken in before its first step."""
        averager = self._averager
        averager.rebuilder = self
        averager.cleanup.enter_context(_watching_moves)
        # A hook such as `on_fit_start` runs after the wrapping, and may have cast the model.
        self.note_moved(wrappers.take_moved(averager.ddp, averager.parameters))
        self._newcomers = self.new_parameters.find()
        if averager.ranks.highest([bool(self._newcomers or self.moved)])[0]:
            self._rebuild_if_needed()

    def note_moved(self, parameters: list[torch.Tensor]) -> None:
        """Note that these have a new accumulator, since their type or device has changed."""
        averager = self._averager
        moved = {id(parameter): parameter for parameter in parameters if id(parameter) in averager.reducer_of}
        optimizers = averager.owner.optimizers() if moved else None
        if optimizers and averager.stock_finds_unused:
            # Stock passes over a copy that is not trained, such as a moving average, wherever a rank has put it.
            optimized = {id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)}
            moved = {key: parameter for key, parameter in moved.items() if key in optimized}
        self.moved.update(moved)

    def reaches_new(self, backward: Backward) -> bool:
        """Return True if a backward that all ranks may be running reaches a parameter that no reducer has yet."""
        is_asked_for = self._averager.is_arming_requested or self._averager.owner.optimizers() is not None
        newcomers = self.new_parameters.find() if is_asked_for else []
        return bool(newcomers) and backward.reaches(set(map(id, newcomers)))

    def wants_to_rebuild(self, backward: Backward | None, arrivals: list[torch.Tensor] | None) -> bool:
        """Return True if this rank is to sign for new reducers. After a cast, all ranks rebuild here at once.

        `arrivals` are those of a backward that was held.
        """
        averager = self._averager
        if self.moved and any(averager.reducer_of[key].is_cast(parameter) for key, parameter in self.moved.items()):
            # No gradient of the new type fits the old buckets. A model cannot be cast on only some ranks.
            self.rebuild(averager.parameters)
        self._newcomers = self.new_parameters.find()
        is_move_new = bool(self.moved) and not self._has_signed_for_move
        self._has_signed_for_move = bool(self.moved)
        is_miss_new = bool(self.looks_at_optimizers and backward and self._note_miss(backward, arrivals))
        return bool(self._newcomers) or is_move_new or is_miss_new

    def note_unused(self, parameters: list[torch.Tensor]) -> None:
        """Note that a reducer which does not search had to be told that these got no gradient."""
        self._has_unused = True
        self._averager.owner.note_fault(Fault.UNUSED, parameters)
        unused = set(map(id, parameters))
        self._misses_an_optimizer |= any(unused.issuperset(map(id, part)) for part in self._parts_of_optimizers())

    def after_signing(self, have_all_signed: bool) -> None:
        if not have_all_signed:
            self._decline("only some ranks train them")
        elif self._rebuild_if_needed():
            self._averager.average_now(self._averager.parameters)  # the new parameters' gradients are still local
        self._has_unused = self._misses_an_optimizer = False

    def rebuild(self, parameters: list[torch.Tensor]) -> None:
        """Give the wrapper new reducers for these parameters. All ranks do so together."""
        averager, ddp = self._averager, self._averager.ddp
        hook = wrappers.known_hook(ddp)
        if not hook and wrappers.hook_label(ddp):
            raise RuntimeError(
                "DDP needs a new reducer, but its communication hook cannot be given to one. "
                "Register the hook after calling patch_ddp."
            )
        if self.moved:
            averager.owner.note_fault(Fault.MOVED, self.moved.values())
        sparse = set(map(id, sparse_tables(ddp.module)))
        parts = self._split(parameters) if self._is_split and not hook else [parameters]
        reducers = [Reducer.build(ddp, part, sparse) for part in parts]
        if hook:
            wrappers.register_hook(reducers[0].stock, hook)
        averager.use(reducers)
        averager.may_arm_in_forward = False
        if is_static(ddp):
            ddp.static_graph = False
        self.moved, self._has_signed_for_move = {}, False
        self.new_parameters.forget()

    def restore_one_reducer(self) -> None:
        """Leave the wrapper fit to be used without us. All ranks do so together."""
        averager = self._averager
        if len(averager.reducers) > 1 and dist.is_initialized():
            self._is_split, self.moved = False, {}
            self.rebuild(averager.parameters)
        averager.ddp.find_unused_parameters = averager.reducers[0].finds_unused

    def _rebuild_if_needed(self) -> bool:
        """Compare what the ranks have found, which all are here for. Return True if new parameters were taken in."""
        averager, ddp = self._averager, self._averager.ddp
        self._newcomers = self.new_parameters.find()
        if not averager.ranks.are_equal([(tuple(new.shape), checksum(new)) for new in self._newcomers]):
            self._decline("the ranks' values or lists of them differ")
        admitted, self._newcomers = self._newcomers, []

        if self._has_unused:  # as after `parameter.data = parameter.data.to(device)`, which nothing announces
            self.moved.update(
                (id(one), one) for one in averager.parameters if averager.reducer_of[id(one)].has_lost(one)
            )
        optimized = (parameters_of(optimizer) for optimizer in averager.owner.optimizers() or ())
        in_use = set(map(id, ddp.module.parameters())).union(*(map(id, part) for part in optimized))
        mine = [self._has_unused, bool(self.moved), self._misses_an_optimizer]
        votes = averager.ranks.highest([*mine, *(id(parameter) in in_use for parameter in averager.parameters)])
        has_unused, has_moved, misses_an_optimizer = votes[: len(mine)]
        kept = [parameter for parameter, is_kept in zip(averager.parameters, votes[len(mine) :]) if is_kept]

        has_hook = bool(wrappers.hook_label(ddp))  # what a hook computes can depend on the buckets
        starts_split = bool(misses_an_optimizer) and not has_hook and not self._is_split
        self._is_split |= starts_split
        can_keep_hook = not has_hook or bool(wrappers.known_hook(ddp))  # if not, marking serves in each step
        if admitted:
            averager.owner.note_fault(Fault.NEW, admitted)
        if admitted or has_moved or starts_split or (has_unused and can_keep_hook):
            self.rebuild([*kept, *admitted] or averager.parameters)
        return bool(admitted)

    def _decline(self, reason: str) -> None:
        owner, declined, self._newcomers = self._averager.owner, self._newcomers, []
        self.new_parameters.decline(declined)
        optimized = {id(parameter) for optimizer in owner.optimizers() or () for parameter in parameters_of(optimizer)}
        trained = [parameter for parameter in declined if id(parameter) in optimized]
        if trained:
            warn(
                f"the gradients of {owner.names_of(trained)} stay local on rank {self._averager.ranks.rank}, because "
                f"{reason}. To have them averaged, unfreeze or add them in the same step and with the same values "
                "on every rank."
            )

    def _note_miss(self, backward: Backward, arrivals: list[torch.Tensor] | None) -> bool:
        parts = [] if self._is_split else self._parts_of_optimizers()
        if parts:
            reached = set(map(id, filter(requires_grad, backward.leaves() if arrivals is None else arrivals)))
            self._misses_an_optimizer |= any(reached.isdisjoint(map(id, part)) for part in parts)
        return self._misses_an_optimizer

    def _parts_of_optimizers(self) -> list[list[torch.Tensor]]:
        """Return the averaged parameters of each optimizer, or nothing if there are not several such parts."""
        optimizers = self._averager.owner.optimizers() or []
        if len(optimizers) < 2:
            return []
        optimized = {id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)}
        parts = self._split([parameter for parameter in self._averager.parameters if id(parameter) in optimized])
        return parts if len(parts) > 1 else []

    def _split(self, parameters: list[torch.Tensor]) -> list[list[torch.Tensor]]:
        numbers: dict[int, int] = {}
        for number, optimizer in enumerate(self._averager.owner.optimizers() or ()):
            for parameter in parameters_of(optimizer):
                numbers.setdefault(id(parameter), number)
        parts: dict[int | None, list[torch.Tensor]] = {}
        for parameter in parameters:
            parts.setdefault(numbers.get(id(parameter)), []).append(parameter)
        return list(parts.values())


def _note_moves(wrapped: Any, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Note the parameters whose type or device changes. Each gets a new accumulator, which no reducer listens to."""
    own = [parameter for _, parameter in module._parameters.items() if parameter is not None]
    kinds = [(parameter.dtype, parameter.device) for parameter in own]
    result = wrapped(*args, **kwargs)
    moved = [parameter for parameter, kind in zip(own, kinds) if (parameter.dtype, parameter.device) != kind]
    for averager in list(wrappers.averagers.values()) if moved else ():
        if averager.rebuilder:
            averager.rebuilder.note_moved(moved)
    return result


def _watch_moves(wraps: Wraps) -> None:
    wraps.wrap(torch.nn.Module, "_apply", _note_moves)


_watching_moves = SharedWraps(_watch_moves)
