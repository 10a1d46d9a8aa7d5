"""What torch's reducer was built from. It never tells, so that is noted as a wrapper is constructed."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel

from ...patching.wrapping import SharedWraps, Wraps
from ...ranks.coordinator import Coordinator
from ...releases.pytorch import parameters_at_construction, remember_timeouts
from ...tensors.parameters import ignored_by, unignored_parameters
from .comm_hooks import watch_registrations


class Construction(NamedTuple):
    averaged: dict[str, torch.Tensor]  # by torch's reducer, in its order
    names: frozenset[str]  # of those, and of the frozen ones


_noted: weakref.WeakKeyDictionary[Any, Construction] = weakref.WeakKeyDictionary()


def construction_of(ddp: Any) -> Construction:
    """If the constructor was not seen, as with `patch_ddp`, the nearest that the wrapper shows now."""
    if ddp in _noted:
        return _noted[ddp]
    listed = parameters_at_construction(ddp)
    original = {id(each) for each in (ddp.module.parameters() if listed is None else listed)}
    return _of({name: each for name, each in unignored_parameters(ddp.module, ignored_by(ddp)) if id(each) in original})


def verified_construction(ddp: Any, coordinator: Coordinator) -> Construction:
    """The part of it that every rank has. A collective."""
    averaged, names = construction_of(ddp)
    shapes = [(tuple(each.shape), str(each.dtype)) for each in averaged.values()]
    everyone = [each.value for each in coordinator.gather((list(averaged), shapes, sorted(names)))]
    if any(
        theirs != shapes for _, theirs, _ in everyone
    ):  # torch pairs parameters by position, so not all were its own
        common = set.intersection(*(set(zip(their_names, theirs)) for their_names, theirs, _ in everyone))
        averaged = {name: averaged[name] for name, _ in sorted(common)}
    return Construction(averaged, names.intersection(*(their_names for _, _, their_names in everyone)))


def _of(parameters: dict[str, torch.Tensor]) -> Construction:
    return Construction({name: each for name, each in parameters.items() if each.requires_grad}, frozenset(parameters))


def _note(wrapped: Any, ddp: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result = wrapped(*args, **kwargs)
    _noted[ddp] = _of(dict(unignored_parameters(ddp.module, ignored_by(ddp))))
    return result


def _install(wraps: Wraps) -> None:
    if hasattr(DistributedDataParallel, "_ddp_init_helper"):
        wraps.wrap(DistributedDataParallel, "_ddp_init_helper", _note)
    watch_registrations(wraps)
    remember_timeouts(wraps)


watching_wrappers = SharedWraps(_install)
