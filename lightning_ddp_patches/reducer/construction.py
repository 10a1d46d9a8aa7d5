"""What torch's reducer was built from. It never tells, so that is noted as a wrapper is constructed."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel

from ..control.coordinator import Coordinator
from ..patching.wrapping import SharedWraps, Wraps
from ..torch_versions import parameters_at_construction, remember_timeouts
from .comm_hooks import watch_registrations
from .parameters import ignored_by, unignored_parameters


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
    """The part of it that every rank has. An exchange."""
    averaged, names = construction_of(ddp)
    shapes = [(tuple(each.shape), str(each.dtype)) for each in averaged.values()]
    mine = (set(enumerate(shapes)), len(shapes), set(zip(averaged, shapes)), names)
    by_position, count, by_name, common_names = coordinator.exchange(
        mine, lambda a, b: (a[0] & b[0], max(a[1], b[1]), a[2] & b[2], a[3] & b[3])
    )
    if len(by_position) < count:  # torch pairs parameters by position, so these were never all its own
        averaged = {name: averaged[name] for name, _ in sorted(by_name)}
    return Construction(averaged, common_names)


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
