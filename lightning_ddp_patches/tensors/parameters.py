"""Small facts about parameters."""

from __future__ import annotations

import contextlib
import itertools
from operator import itemgetter
from typing import Any, Collection, Iterator

import torch


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return list(itertools.chain.from_iterable(map(itemgetter("params"), optimizer.param_groups)))


def unignored_parameters(module: torch.nn.Module, ignored: Collection[str]) -> Iterator[tuple[str, torch.Tensor]]:
    """In the order of torch's reducer."""
    seen = set()
    for module_name, submodule in module.named_modules():
        for name, parameter in submodule.named_parameters(recurse=False):
            # torch's own spelling, in which a top-level parameter's name starts with a dot.
            full_name = f"{module_name}.{name}"
            if full_name not in ignored and id(parameter) not in seen:
                seen.add(id(parameter))
                yield full_name.lstrip("."), parameter


def ignored_by(ddp: Any) -> Collection[str]:
    return getattr(ddp, "parameters_to_ignore", ())


def is_ordinary(parameter: torch.Tensor) -> bool:
    is_lazy = "Uninitialized" in type(parameter).__name__
    return not is_lazy and type(parameter.data) is torch.Tensor and parameter.layout == torch.strided


def can_have_gradient(parameter: torch.Tensor) -> bool:
    """One that we can average, that is. A frozen model may hold weights of any other kind."""
    if not parameter.is_leaf or not is_ordinary(parameter):
        return False
    try:
        with trainable([parameter]):
            return True
    except RuntimeError:  # integers, and tensors made in inference mode
        return False


def is_in_shared_memory(tensor: torch.Tensor) -> bool:
    return bool(tensor.device.type == "cpu" and tensor.layout == torch.strided and tensor.is_shared())


def separate_gradients(parameters: Collection[torch.Tensor]) -> None:
    """`torch.autograd.grad` returns one tensor for both terms of a sum, whose averages may yet differ."""
    seen = set()
    for parameter in parameters:
        if not parameter.grad.is_sparse and parameter.grad.data_ptr() in seen:
            parameter.grad = parameter.grad.clone()
        elif not parameter.grad.is_sparse:
            seen.add(parameter.grad.data_ptr())


def sparse_tables(module: torch.nn.Module) -> list[torch.Tensor]:
    """The parameters for which torch's reducer expects a sparse gradient."""
    tables = (torch.nn.Embedding, torch.nn.EmbeddingBag)
    return [each.weight for each in module.modules() if isinstance(each, tables) and each.sparse]


def empty_sparse_gradient(parameter: torch.Tensor, sparse_dim: int) -> torch.Tensor:
    """Zeroing a sparse tensor changes its sparse dimensions, and gloo needs the same on every rank."""
    indices = parameter.new_empty((sparse_dim, 0), dtype=torch.int64)
    return torch.sparse_coo_tensor(indices, parameter.new_empty((0, *parameter.shape[sparse_dim:])), parameter.shape)


def accumulator_of(parameter: torch.Tensor) -> Any:
    """The node that writes `parameter.grad`. It stays the same while someone holds it, frozen or not."""
    with trainable([parameter]), torch.enable_grad():
        return parameter.expand_as(parameter).grad_fn.next_functions[0][0]


@contextlib.contextmanager
def trainable(parameters: Collection[torch.Tensor]) -> Iterator[None]:
    frozen = [parameter.requires_grad_(True) for parameter in parameters if not parameter.requires_grad]
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)
