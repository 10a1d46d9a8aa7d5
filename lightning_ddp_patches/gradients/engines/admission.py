"""Parameters that torch's reducer would not average: frozen when the wrapper was built, or made later.

One is admitted when it first has a gradient, if every rank holds it with the same name, shape, type
and values. Otherwise it stays local, as on stock.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from typing import Any, Callable, NamedTuple, Sequence

import torch

from ...patching.messages import first_few, log, warn
from ...ranks.coordinator import Coordinator
from ...ranks.masks import mask_of
from ...ranks.positions import Topic
from ...tensors.checksum import checksum
from ...tensors.parameters import can_have_gradient, ignored_by, parameters_of, unignored_parameters
from .graph import Graph
from .parameter_index import ParameterIndex
from .tripwires import ThawWatch

_DIFFERS = "differs"


class _Outsider(NamedTuple):
    """Found through its module, so that we keep no parameter alive."""

    owner: weakref.ref[torch.nn.Module]
    attribute: str
    had_gradient: bool  # from before we looked

    def parameter(self) -> torch.Tensor | None:
        try:
            return self.owner()._parameters[self.attribute]  # type: ignore[union-attr]
        except (AttributeError, KeyError):  # the module is gone, or the parameter
            return None


class Changes(NamedTuple):
    """Masks of slots."""

    dropped: int
    dense: int  # admitted, with a gradient of this kind on some rank
    sparse: int


class Admission:
    def __init__(
        self,
        ddp: Any,
        index: ParameterIndex,
        original_names: frozenset[str],
        optimizers: Callable[[], Sequence[Any]],
        is_open: bool,
    ) -> None:
        self._module, self._ignored = weakref.proxy(ddp.module), ignored_by(ddp)  # a module may hold its wrapper
        self._index, self._original_names, self._optimizers = index, original_names, optimizers
        self._original_slots = frozenset(index.parameters)  # torch would keep these for good, and so do we
        self._outsiders: dict[str, _Outsider] = {}
        self._kept_local: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self._abandoned: set[int] = set()
        self._groups: list[list[torch.Tensor]] = []  # of the optimizers, at the last survey
        self._watched: list[weakref.ref[torch.Tensor]] = []  # the outsiders that may be admitted
        self._thaw_watch: ThawWatch | None = None  # once there are any
        self._is_stirring = False
        self.has_dormant = False  # outsiders that would train as soon as one rank unfreezes them
        self.original = mask_of(self._original_slots)  # that torch's reducer was built with
        self._is_open, self._has_warned = is_open, False
        if is_open:
            self._survey()

    def is_stirring(self) -> bool:
        """Whether an outsider is trainable, or was in a backward. Cheap, also for a large frozen model."""
        self.note_unfrozen()
        return self._is_open and self._is_stirring

    def note_unfrozen(self) -> None:
        if not self._is_open:
            return
        if self._have_optimizers_changed():
            self._survey()
        if self._thaw_watch and self._thaw_watch.is_tripped:
            watched = map(weakref.ref.__call__, self._watched)
            is_trainable = any(each is not None and each.requires_grad for each in watched)
            self._thaw_watch.is_tripped = is_trainable  # so that we look again
            self._is_stirring |= is_trainable

    def close(self) -> None:
        if self._thaw_watch:
            self._thaw_watch.close()
        self._thaw_watch, self._groups, self._is_open = None, [], False

    def once_frozen(self, applicants: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Those that every rank has held since the wrapper was built."""
        return {name: each for name, each in applicants.items() if name in self._original_names}

    def applicants(self) -> dict[str, torch.Tensor]:
        """The outsiders that have a gradient on this rank."""
        if not self.is_stirring():
            return {}
        applicants = {
            name: each
            for name, each in self._find_outsiders().items()
            if each.grad is not None
            and (each.requires_grad or not self._outsiders[name].had_gradient)
            and self._is_eligible(each)
        }
        self._is_stirring = bool(applicants)
        return applicants

    def trainable_among(self, parameters: Sequence[torch.Tensor]) -> list[str]:
        """The names of those that would apply if they had a gradient."""
        if not self.is_stirring():
            return []
        wanted = {id(each) for each in parameters if each.requires_grad}
        return [name for name, each in self._find_outsiders().items() if id(each) in wanted and self._is_eligible(each)]

    def has_business(self) -> bool:
        return bool(self.applicants() or self._abandoned)

    def is_trained_everywhere(self, graph: Graph, coordinator: Coordinator) -> bool:
        """For a backward that reached only outsiders: all ranks have unfrozen a layer, or this one trains a probe."""
        applicants = list(self.applicants().values())
        if not applicants or not graph.may_reach(applicants):
            return False
        # No rank can step an optimizer alone that also holds an averaged parameter.
        wanted, held = set(map(id, applicants)), map(parameters_of, self._optimizers())
        if any(self._index.slots(each) and not wanted.isdisjoint(map(id, each)) for each in held):
            return True
        answer, place = coordinator.ask(Topic.NEW_PARAMETERS), coordinator.progress.place
        if answer.all_came or any(each.sits_out and each.is_in_backward_after(place) for each in answer.others):
            return True
        self._keep_local(applicants)
        return False

    def agree(self, coordinator: Coordinator) -> Changes:
        """Exchanges what some rank asks for, and what every rank holds under those names. Then changes the index."""
        mine = ({name: self._family(name) for name in self.applicants()}, self._abandoned)
        requests = [each.value for each in coordinator.gather(mine)]
        families = {name: family for asked, _ in requests for name, family in asked.items()}
        dropped = set.intersection(*(abandoned for _, abandoned in requests))
        self._abandoned = set()
        named = unignored_parameters(self._module, self._ignored)
        held = {name: each for name, each in named if name in families and self._is_outside(each)}
        fingerprints = coordinator.gather({name: _fingerprint(each) for name, each in held.items()})
        common = functools.reduce(_in_common, (each.value for each in fingerprints))

        # A shard's bias may well be zero on every rank. It is the weight beside it that tells.
        refused = {family for name, family in families.items() if common.get(name, _DIFFERS) == _DIFFERS}
        admitted = sorted(name for name in held if families[name] not in refused)
        self._keep_local([each for name, each in held.items() if families[name] in refused])
        for name in admitted:
            self._outsiders.pop(name, None)
        log.debug("admitted %s, kept local %s, dropped slots %s", admitted, sorted(refused), sorted(dropped))
        differing = sorted(name for name, fingerprint in common.items() if fingerprint == _DIFFERS)
        if differing and coordinator.rank == 0 and not self._has_warned:
            self._has_warned = True
            warn(
                f"these parameters began to train after DDP was built, and differ between the ranks, so they stay "
                f"local as on stock: {first_few(differing)}. To have them averaged, create them with equal values."
            )
        self._index.remove(sorted(dropped))
        slots = self._index.add(held[name] for name in admitted)
        self._stop_watching([held[name] for name in admitted])
        sparse = mask_of(self._index.with_sparse_gradient(slots))
        return coordinator.vote(Changes(mask_of(dropped), mask_of(self._index.with_gradient(slots)) & ~sparse, sparse))

    def _keep_local(self, parameters: Sequence[torch.Tensor]) -> None:
        self._kept_local.update({id(each): each for each in parameters})
        self._stop_watching(parameters)

    def _stop_watching(self, parameters: Sequence[torch.Tensor]) -> None:
        settled = set(map(id, parameters))
        self._watched = [each for each in self._watched if id(each()) not in settled]

    def _find_outsiders(self) -> dict[str, torch.Tensor]:
        found = {name: each.parameter() for name, each in self._outsiders.items()}
        # One that is gone may have been renamed, as pruning does.
        if any(each is None for each in found.values()):
            self._survey()
            found = {name: each.parameter() for name, each in self._outsiders.items()}
        return {name: each for name, each in found.items() if each is not None}

    def _survey(self) -> None:
        self._groups = list(map(list, self._groups_now()))
        named = dict(unignored_parameters(self._module, self._ignored))
        modules, optimized = dict(self._module.named_modules()), set(map(id, itertools.chain(*self._groups)))
        self._outsiders = {
            name: _Outsider(
                weakref.ref(modules[name.rpartition(".")[0]]), name.rpartition(".")[2], each.grad is not None
            )
            for name, each in named.items()
            # A later one that no optimizer holds may be a rank's private latent.
            if (name in self._original_names or id(each) in optimized) and self._is_outside(each)
        }
        watched = [named[name] for name in self._outsiders if id(named[name]) not in self._kept_local]
        self._watched = list(map(weakref.ref, watched))
        if watched:
            self._thaw_watch = self._thaw_watch or ThawWatch()
            self._thaw_watch.is_tripped = True
        self.has_dormant = any(id(each) in optimized or not optimized for each in watched)
        in_use = optimized.union(map(id, named.values()))
        unused = {slot for slot, each in self._index.parameters.items() if id(each) not in in_use}
        self._abandoned = unused - self._original_slots

    def _groups_now(self) -> list[list[torch.Tensor]]:
        return [group["params"] for optimizer in self._optimizers() for group in optimizer.param_groups]

    def _have_optimizers_changed(self) -> bool:
        # Lists compare by identity first, and so need not touch thousands of tensors. Only two that differ are
        # compared by value, which raises unless they are single numbers.
        try:
            return self._groups_now() != self._groups
        except RuntimeError:
            return True

    def _is_outside(self, parameter: torch.Tensor) -> bool:
        return parameter not in self._index and can_have_gradient(parameter)

    def _is_eligible(self, parameter: torch.Tensor) -> bool:
        return id(parameter) not in self._kept_local and self._is_outside(parameter)

    def _family(self, name: str) -> str:
        """The outermost new module that a parameter came with, or else its own module."""
        parts = name.split(".")
        prefixes = (".".join(parts[:length]) + "." for length in range(1, len(parts)))
        new = (each for each in prefixes if not any(known.startswith(each) for known in self._original_names))
        own = name.rpartition(".")[0] or name
        return own if name in self._original_names else next(new, own).rstrip(".")


def _fingerprint(parameter: torch.Tensor) -> object:
    return tuple(parameter.shape), str(parameter.dtype), parameter.device.type, checksum(parameter)


def _in_common(first: dict[str, object], second: dict[str, object]) -> dict[str, object]:
    return {name: first[name] if first[name] == second[name] else _DIFFERS for name in first.keys() & second.keys()}
