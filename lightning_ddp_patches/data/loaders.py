"""Small facts about loaders and samplers."""

from __future__ import annotations

import contextlib
import copy
import operator
import pickle
from collections.abc import Hashable, Iterator, Mapping
from types import MemberDescriptorType
from typing import Any

from torch.utils import data
from torch.utils.data import DataLoader, DistributedSampler

_TORCHS_RANDOM = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


class Dealer:
    """A sampler of ours that shards, and is no DistributedSampler."""

    num_replicas: int


def loaders_in(value: Any) -> list[Any]:
    """Return the loaders in any nest of lists, dicts and Lightning's combined and cycling loaders."""
    if isinstance(value, DataLoader):
        return [value]
    if isinstance(value, (Mapping, list, tuple)):
        parts = list(value.values() if isinstance(value, Mapping) else value)
        # A list of batches is a loader too, and may be long.
        is_nest = any(_may_hold_loaders(part) for part in parts[:8])
        return [loader for part in parts for loader in loaders_in(part)] if is_nest else []
    inner = [
        vars(value)[name] for name in ("_flattened", "loaders", "loader") if name in getattr(value, "__dict__", ())
    ]
    return loaders_in(inner[0]) if inner else []


def _may_hold_loaders(value: Any) -> bool:
    return isinstance(value, (Mapping, list, tuple)) or bool(loaders_in(value))


def fields_of(holder: Any) -> dict[str, Any]:
    """Return an object's attributes, whether they are in its `__dict__` or in slots."""
    fields = dict(getattr(holder, "__dict__", {}))
    with_slots = [base for base in type(holder).__mro__ if vars(base).get("__slots__")]
    for base in with_slots:
        for name, member in vars(base).items():
            if isinstance(member, MemberDescriptorType) and hasattr(holder, name):
                fields[name] = getattr(holder, name)
    return fields


def inner_samplers(holder: Any) -> list[Any]:
    """Return the samplers that a loader or a sampler draws from directly."""
    fields = fields_of(holder)
    found = [fields.get(name) for name in ("batch_sampler", "sampler", "_batch_sampler", "_sampler")]
    return [sampler for sampler in (*found, wrapped_sampler(holder)) if sampler is not None and sampler is not holder]


def samplers_in(holder: Any) -> list[Any]:
    """Return the samplers inside a loader or a sampler, at any depth and the outermost first."""
    found, seen = [holder], {id(holder)}
    for outer in found:
        new = {id(inner): inner for inner in inner_samplers(outer) if id(inner) not in seen}
        seen.update(new)
        found += new.values()
    return found[1:]


def wrapped_sampler(sampler: Any) -> Any:
    """Return the user's sampler, if this is the DistributedSampler in which Lightning 1.7 and later wrap one."""
    is_distributed = isinstance(sampler, DistributedSampler)
    return getattr(vars(sampler).get("dataset"), "__dict__", {}).get("_sampler") if is_distributed else None


def iterates_as(sampler: Any, *classes: type) -> bool:
    return any(getattr(type(sampler), "__iter__", None) is vars(kind)["__iter__"] for kind in classes)


def is_torchs_random(sampler: Any) -> bool:
    """Return True for one of torch's random samplers, whose order may be shuffled once more."""
    return iterates_as(sampler, *_TORCHS_RANDOM)


def is_plain(sampler: Any, dataset: Any) -> bool:
    """Return True if the sampler gives each sample once, as `shuffle=True` or `shuffle=False` does."""
    if not iterates_as(sampler, data.SequentialSampler, data.RandomSampler) or getattr(sampler, "replacement", False):
        return False
    return length_of(sampler) == length_of(dataset)


def is_stream(loader: Any) -> bool:
    return isinstance(loader.dataset, data.IterableDataset)


def is_sharded(loader: Any, ranks: int) -> bool:
    """Return True if a sampler of torch's, Lightning's or ours shards the loader over so many ranks."""
    dealers = [sampler for sampler in samplers_in(loader) if isinstance(sampler, (DistributedSampler, Dealer))]
    return any(sampler.num_replicas == ranks for sampler in dealers)


def has_own_batches(loader: Any) -> bool:
    """Return True if the loader was given `batch_sampler=`."""
    return loader.batch_size is None and loader.batch_sampler is not None


def order_of(loader: Any) -> Any:
    """Return the sampler that decides the order of the loader's samples."""
    return getattr(loader.batch_sampler, "sampler", loader.batch_sampler) if has_own_batches(loader) else loader.sampler


def length_of(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError, OverflowError):
        return None


def keeps_an_iterator(loader: Any) -> bool:
    """Return True if the loader holds an iterator already. A copy of it would go on with the old sampler."""
    usual = ("_iterator", "sampler", "batch_sampler")  # a sampler may be its own iterator
    return any(isinstance(value, Iterator) for name, value in vars(loader).items() if name not in usual)


def twin_of(original: Any, **changes: Any) -> Any:
    """Return a shallow copy with these changes. A DataLoader refuses most, and the user's must stay as it is."""
    twin = copy.copy(original)
    for name, value in changes.items():
        object.__setattr__(twin, name, value)
    if isinstance(twin, DataLoader):
        vars(twin)["_iterator"] = None  # its persistent workers
    return twin


def with_replaced(holder: Any, old: Any, new: Any) -> Any:
    """Return a twin of a loader or a sampler that draws from `new` wherever it drew from `old`."""
    if holder is old:
        return new
    inner = {id(sampler) for sampler in inner_samplers(holder)}
    fields = {name: value for name, value in fields_of(holder).items() if id(value) in inner and value is not holder}
    changes = {name: with_replaced(value, old, new) for name, value in fields.items()}
    return holder if all(changes[name] is fields[name] for name in fields) else twin_of(holder, **changes)


def numbers_in(sampler: Any) -> dict[tuple[int, str], int]:
    """Return the whole numbers among the attributes of a sampler and of those inside it, by depth and name."""
    return {
        (depth, name): value
        for depth, holder in enumerate([sampler, *samplers_in(sampler)])
        for name, value in fields_of(holder).items()
        if type(value) is int
    }


def key_of(index: Any) -> Hashable:
    """Return something that is equal on every rank for equal indices, which can be any key that a data set takes."""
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


def repeats_of(sampler: Any) -> int:
    """Return how many samples a DistributedSampler gives twice over all ranks, or 0 for an unknown subclass."""
    is_ours = type(sampler).__module__.startswith(("torch.", "pytorch_lightning.", "lightning"))
    if not (is_ours or iterates_as(sampler, DistributedSampler)) or "Unrepeated" in type(sampler).__name__:
        return 0
    count = length_of(sampler.dataset)
    return -count % sampler.num_replicas if count and not getattr(sampler, "drop_last", False) else 0
