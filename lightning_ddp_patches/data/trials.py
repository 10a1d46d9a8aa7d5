"""Finds out what a sampler would draw, on a copy. Neither the sampler nor any random state moves."""

from __future__ import annotations

import contextlib
import copy
import itertools
import operator
import pickle
from collections import deque
from types import MethodType
from typing import Any, Hashable, Iterator, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from .loaders import fields_of, length_of, samplers_in
from .random_streams import RandomStreams, States

_CONTAINERS = (list, dict, set, deque)


class Pass(NamedTuple):
    keys: list[Hashable]  # of its first items
    length: int | None


def streams_of(sampler: Any) -> RandomStreams:
    return RandomStreams([sampler, *samplers_in(sampler)])


def trial_draws(sampler: Any, states: States, most: int | None, epoch: int | None = None) -> Iterator[Pass]:
    """Its next passes, from these random states, and after `set_epoch(epoch)` if given.

    It ends early if the sampler raises, as one may that is not ready before its epoch, or cannot be copied.
    """
    streams, states = streams_of(sampler), dict(states)
    with contextlib.suppress(Exception):
        twin = spare(sampler)
        if epoch is not None:
            with streams.swapped(states):
                twin.set_epoch(epoch)
        while True:
            with streams.swapped(states):
                items = list(itertools.islice(twin, most))
            yield Pass(list(map(key_of, items)), length_of(twin))


def spare(sampler: Any) -> Any:
    """A copy of whatever a draw may change. Data sets, models and random generators are shared."""
    copies: dict[int, Any] = {}

    def copied(value: Any) -> Any:
        if id(value) in copies:
            return copies[id(value)]
        if isinstance(value, MethodType):
            return MethodType(value.__func__, copied(value.__self__))
        if type(value).__name__ in ("ndarray", "Tensor"):
            return copy.deepcopy(value) if value.ndim == 1 else value
        if not (isinstance(value, _CONTAINERS) or _may_change(value)):
            return value
        twin = copies[id(value)] = _shallow_copy(value)  # which raises for a generator
        if isinstance(value, (list, dict)) and twin:
            keys = list(twin) if isinstance(twin, dict) else range(list.__len__(twin))
            if keys and copied(twin[keys[0]]) is not twin[keys[0]]:  # so that a million indices take no time
                for key in keys:
                    twin[key] = copied(twin[key])
        if not isinstance(value, Dataset):
            for name, field in fields_of(twin).items():
                object.__setattr__(twin, name, copied(field))
        return twin

    return copied(sampler)


def _shallow_copy(original: Any) -> Any:
    twin = copy.copy(original)
    # After `self.__dict__ = state` in `__setstate__`, a change to the copy would change the original.
    if twin is not original and hasattr(twin, "__dict__") and vars(twin) is vars(original):
        object.__setattr__(twin, "__dict__", dict(vars(original)))
    return twin


def _may_change(value: Any) -> bool:
    if isinstance(value, (str, bytes, tuple, range, type, DataLoader, torch.Tensor, torch.nn.Module)):
        return False
    is_data = isinstance(value, Dataset) or hasattr(type(value), "__getitem__")
    return hasattr(type(value), "set_epoch") or (hasattr(type(value), "__iter__") and not is_data)


def key_of(index: Any) -> Hashable:
    """An index is any key that a data set takes. Equal ones get equal keys on every rank."""
    if type(index) in (int, str, bytes):
        return index  # type: ignore[no-any-return]
    if hasattr(index, "tolist"):
        return key_of(index.tolist())
    if isinstance(index, (list, tuple)):
        return tuple(map(key_of, index))
    with contextlib.suppress(TypeError):
        return operator.index(index)
    with contextlib.suppress(Exception):
        return pickle.dumps(index)
    return repr(index)
