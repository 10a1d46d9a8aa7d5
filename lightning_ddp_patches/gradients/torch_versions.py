"""Everything in which the supported releases of torch differ."""

from __future__ import annotations

import inspect
import os
import sys
from datetime import timedelta
from typing import Any, Callable, TypeVar, cast

import torch
import torch.distributed as dist

from ..patching.versions import Releases, release_of

_Function = TypeVar("_Function", bound=Callable[..., Any])


def torch_in(releases: Releases) -> bool:
    release = release_of(torch.__version__)
    return release is not None and releases.holds(release)


# Here stock DDP leaves a local gradient alone until a synchronising backward reaches its parameter.
STOCK_POSTPONES_LOCAL_GRADIENTS = torch_in(Releases("1.9", "2.4"))
CAN_VIEW_AS_INTEGERS = torch_in(Releases("1.8"))


def never_compiled(function: _Function) -> _Function:
    """Keep `torch.compile` out of a function that a compiled step may call."""
    if torch_in(Releases("2.1")):
        return cast(_Function, torch.compiler.disable(function))
    if "torch._dynamo" in sys.modules:
        return cast(_Function, torch._dynamo.disable(function))
    return function


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    if targets and hasattr(torch, "_foreach_copy_"):
        torch._foreach_copy_(targets, sources)
    else:
        for target, source in zip(targets, sources):
            target.copy_(source)


def split_by_size(tensors: list[torch.Tensor], limits: list[int]) -> list[list[int]]:
    assignment = dist._compute_bucket_assignment_by_size(tensors, limits)
    return list(assignment[0] if isinstance(assignment, tuple) else assignment)


def bucket_limits(ddp: Any) -> list[int]:
    """Bucket sizes in bytes. The last one repeats."""
    first = min(dist._DEFAULT_FIRST_BUCKET_BYTES, ddp.bucket_bytes_cap)
    if not getattr(ddp, "bucket_bytes_cap_default", True):
        first = ddp.bucket_bytes_cap
    return list(getattr(ddp, "bucket_bytes_cap_list", None) or [first, ddp.bucket_bytes_cap])


def collective_counter(group: Any) -> Callable[[], int] | None:
    """A function that says how many collectives this rank has issued on `group`, from torch 1.9."""
    try:
        group._get_sequence_number_for_group()
    except (AttributeError, RuntimeError):
        return None
    counter: Callable[[], int] = group._get_sequence_number_for_group
    return counter


def enforced_timeout(group: Any, device: torch.device) -> timedelta | None:
    """How long a collective on `group` may wait. None where it waits for ever, or torch does not tell."""
    if dist.get_backend(group) == "nccl" and torch_in(Releases("1.7", "2.0")):
        switches = ("NCCL_BLOCKING_WAIT", "NCCL_ASYNC_ERROR_HANDLING")
        if all(os.environ.get(switch, "0") == "0" for switch in switches):
            return None
    backend = group._get_backend(device) if hasattr(group, "_get_backend") else group
    return getattr(getattr(backend, "options", None), "_timeout", None)


def global_rank_of_first(group: Any) -> int:
    if group is dist.distributed_c10d._get_default_group():
        return 0
    lookup = getattr(dist, "get_global_rank", None) or dist.distributed_c10d._get_global_rank
    return int(lookup(group, 0))


def is_joining(ddp: Any) -> bool:
    return bool(
        getattr(ddp, "ddp_join_enabled", False)
        or getattr(getattr(ddp, "ddp_uneven_inputs_config", None), "ddp_join_enabled", False)
        or getattr(getattr(ddp, "_join_config", None), "enable", False)
    )


def build_stock_reducer(ddp: Any) -> None:
    """Give the wrapper a reducer and a logger as its constructor did."""
    takes = inspect.signature(ddp._ddp_init_helper).parameters
    arguments: list[Any] = [*ddp._build_params_for_reducer(), {}, False] if takes else []
    ddp._ddp_init_helper(*arguments[: len(takes)])
