"""Small facts about parameters and their gradients."""

from __future__ import annotations

import contextlib
import itertools
from operator import attrgetter, itemgetter
from typing import Any, Collection, Iterable, Iterator

import torch

requires_grad = attrgetter("requires_grad")
gradient_of = attrgetter("grad")


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return list(itertools.chain.from_iterable(map(itemgetter("params"), optimizer.param_groups)))


def unignored_parameters(module: torch.nn.Module, ignored: Collection[str]) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the named parameters that DDP does not ignore, in the order of torch's reducer."""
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
    """Return True for a dense tensor that has its values, and is of no special class."""
    is_lazy = "Uninitialized" in type(parameter).__name__
    return not is_lazy and type(parameter.data) is torch.Tensor and parameter.layout == torch.strided


def can_have_gradient(parameter: torch.Tensor) -> bool:
    """Return True if it could get a gradient that we can average. A frozen model may hold weights of any kind."""
    if not parameter.is_leaf or not is_ordinary(parameter):
        return False
    try:
        with trainable([parameter]):
            return True
    except RuntimeError:  # integers, and tensors made in inference mode
        return False


def is_in_shared_memory(tensor: torch.Tensor) -> bool:
    return bool(tensor.device.type == "cpu" and tensor.layout == torch.strided and tensor.is_shared())


def gradient_versions(parameters: Iterable[torch.Tensor]) -> list[tuple[int, int] | None]:
    """Return something for each parameter that changes whenever a backward adds to its gradient."""
    return [
        None if gradient is None else (gradient._cdata, gradient._version) for gradient in map(gradient_of, parameters)
    ]


def sparse_tables(module: torch.nn.Module) -> list[torch.Tensor]:
    """Return the parameters for which torch's reducer expects a sparse gradient."""
    tables = (torch.nn.Embedding, torch.nn.EmbeddingBag)
    return [table.weight for table in module.modules() if isinstance(table, tables) and table.sparse]


def accumulator_of(parameter: torch.Tensor) -> Any:
    """Return the node that writes `parameter.grad`. It stays the same while someone holds it, frozen or not."""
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
