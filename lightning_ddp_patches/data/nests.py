"""Batches and gathered data, which are tensors in any nest of lists, tuples and dicts."""

from __future__ import annotations

from typing import Any, Callable, Iterator, Mapping

import torch


def tensors_in(nest: Any) -> Iterator[torch.Tensor]:
    if torch.is_tensor(nest):
        yield nest
    elif isinstance(nest, (Mapping, list, tuple)):
        for part in nest.values() if isinstance(nest, Mapping) else nest:
            yield from tensors_in(part)


def shapes_in(nest: Any) -> str:
    words = [f"{list(tensor.shape)} of {str(tensor.dtype).replace('torch.', '')}" for tensor in tensors_in(nest)]
    return " and ".join(words[:8]) or "no tensor"


def copy_of(nest: Any, convert: Callable[[torch.Tensor], Any] = lambda tensor: tensor) -> Any:
    """Return a nest with containers of its own, and each tensor converted."""
    if type(nest) is dict:
        return {key: copy_of(part, convert) for key, part in nest.items()}
    if type(nest) in (list, tuple):
        return type(nest)(copy_of(part, convert) for part in nest)
    return convert(nest) if torch.is_tensor(nest) else nest
