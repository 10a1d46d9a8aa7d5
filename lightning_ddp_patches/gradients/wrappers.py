"""What we have to see of every DDP wrapper, because torch's reducer never tells: what it was built from, its
communication hook, and each request to arm it."""

from __future__ import annotations

import inspect
import weakref
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..patching.wrapping import SharedWraps, Wraps
from ..ranks.collectives import Ranks
from ..releases.pytorch import (
    count_collectives_in_python,
    listed_hooks,
    logged_hook_name,
    never_compiled,
    parameters_at_construction,
    remember_timeouts,
)
from .parameters import ignored_by, unignored_parameters
from .reducer import stock_prepare_for_backward

if TYPE_CHECKING:
    from .averager import Averager


class CommHook(NamedTuple):
    state: Any
    function: Callable[[Any, Any], Any]


averagers: dict[int, Averager] = {}  # by the id of each of their reducers
_trainable_at_first: weakref.WeakKeyDictionary[Any, dict[str, torch.Tensor]] = weakref.WeakKeyDictionary()
_kinds_at_first: weakref.WeakKeyDictionary[Any, dict[int, Any]] = weakref.WeakKeyDictionary()  # by reducer
_hooks: weakref.WeakKeyDictionary[Any, CommHook] = weakref.WeakKeyDictionary()  # by reducer


def parameters_in_reducer(ddp: Any) -> dict[str, torch.Tensor]:
    """Return the parameters that the wrapper was built with. If we did not see that, go by what it shows now."""
    if ddp in _trainable_at_first:
        return _trainable_at_first[ddp]
    listed = parameters_at_construction(ddp)
    original = set(map(id, ddp.module.parameters() if listed is None else listed))
    return {name: parameter for name, parameter in _trainable_in(ddp).items() if id(parameter) in original}


def take_parameters(ddp: Any, ranks: Ranks) -> list[torch.Tensor]:
    """Return those of `parameters_in_reducer` that every rank has, and forget them. A collective."""
    named = parameters_in_reducer(ddp)
    _trainable_at_first.pop(ddp, None)
    shapes = [(tuple(parameter.shape), str(parameter.dtype)) for parameter in named.values()]
    if ranks.are_equal(shapes):  # torch pairs them by position
        return list(named.values())
    common = set.intersection(*map(set, ranks.gather(list(zip(named, shapes)))))
    return [parameter for (name, parameter), shape in zip(named.items(), shapes) if (name, shape) in common]


def take_moved(ddp: Any, parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return those that have another type or device than when the wrapper was built. Only the first call knows."""
    kinds = _kinds_at_first.pop(ddp.reducer, {})
    return [one for one in parameters if id(one) in kinds and kinds[id(one)] != (one.dtype, one.device)]


def known_hook(ddp: Any) -> CommHook | None:
    """Return the wrapper's communication hook. Before torch 2.1 we know it only if we saw it being registered."""
    for function, state in listed_hooks(ddp):
        return CommHook(state, function)
    return _hooks.get(ddp.reducer)


def hook_label(ddp: Any) -> str:
    """Return the name of the wrapper's communication hook, or an empty string."""
    hook = known_hook(ddp)
    if hook:
        return f"{getattr(hook.function, '__qualname__', '')} with a {type(hook.state).__name__}"
    return logged_hook_name(ddp)


def register_hook(reducer: Any, hook: CommHook) -> None:
    inspect.unwrap(dist._register_comm_hook)(reducer, *hook)
    _hooks[reducer] = hook


def _trainable_in(ddp: Any) -> dict[str, torch.Tensor]:
    named = unignored_parameters(ddp.module, ignored_by(ddp))
    return {name: parameter for name, parameter in named if parameter.requires_grad}


def _note_construction(wrapped: Any, ddp: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result = wrapped(*args, **kwargs)
    trainable = _trainable_at_first[ddp] = _trainable_in(ddp)
    _kinds_at_first[ddp.reducer] = {id(one): (one.dtype, one.device) for one in trainable.values()}
    return result


def _note_hook(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    reducer, state, function = (*args, *(kwargs[key] for key in ("reducer", "state", "comm_hook")[len(args) :]))
    averager = averagers.get(id(reducer))
    for target in [one.stock for one in averager.reducers] if averager else [reducer]:
        wrapped(target, state, function)
        _hooks[target] = CommHook(state, function)


@never_compiled
def _prepare_for_backward(reducer: Any, outputs: Any) -> None:
    averager = averagers.get(id(reducer))
    if averager:
        averager.on_request_to_arm(outputs)
    else:
        stock_prepare_for_backward(reducer, outputs)


def _watch(wraps: Wraps) -> None:
    wraps.replace(dist.Reducer, "prepare_for_backward", _prepare_for_backward)
    wraps.wrap(DistributedDataParallel, "_ddp_init_helper", _note_construction)
    wraps.wrap(dist, "_register_comm_hook", _note_hook)
    remember_timeouts(wraps)
    count_collectives_in_python(wraps)


watching = SharedWraps(_watch)
