"""Everything in which the supported releases of torch differ."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
import weakref
from collections import deque
from datetime import timedelta
from typing import Any, Callable, TypeVar, cast
from urllib.parse import urlparse

import torch
import torch.distributed as dist

from ..patching.versions import Releases, release_of
from ..patching.wrapping import Wraps

_Function = TypeVar("_Function", bound=Callable[..., Any])


def torch_in(releases: Releases) -> bool:
    release = release_of(torch.__version__)
    return release is not None and releases.holds(release)


# Here stock DDP leaves a local gradient alone until a synchronising backward reaches its parameter.
STOCK_POSTPONES_LOCAL_GRADIENTS = torch_in(Releases("1.9", "2.4"))
CAN_VIEW_AS_INTEGERS = torch_in(Releases("1.8"))
BUCKETS_TAKE_COMPLEX = torch_in(Releases("2.3"))
# Their tensors are traced and hold no values that could be read in passing.
TRACING_DEVICES = ("meta", "lazy", "xla")
# How many of `_DDPSink.apply`'s arguments come before the outputs. The first leads to the reducer.
SINK_LEADING_ARGUMENTS = 2 if torch_in(Releases("1.10", "2.1")) else 1
# The names that `GradBucket`'s methods had in torch 1.7 to 1.9.
OLD_BUCKET_METHODS = {
    "get_index": "index",
    "get_tensor": "buffer",
    "set_tensor": "set_buffer",
    "get_per_parameter_tensors": "gradients",
    "is_the_last_bucket_to_allreduce": "is_last",
}


# Tensors and autograd.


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
        deque(map(torch.Tensor.copy_, targets, sources), maxlen=0)


def gradient_dtype(parameter: torch.Tensor) -> torch.dtype:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


def is_capturing_cuda_graph() -> bool:
    can_tell = torch.cuda.is_initialized() and hasattr(torch.cuda, "is_current_stream_capturing")
    return can_tell and bool(torch.cuda.is_current_stream_capturing())


def of_accelerator(device: torch.device, name: str) -> Any:
    """`torch.cuda.Event`, say, for any kind of device. None on the CPU, and where the device has no such thing."""
    return None if device.type == "cpu" else getattr(getattr(torch, device.type, None), name, None)


def has_pending_work(device: torch.device) -> bool | None:
    """Whether an accelerator has yet to finish what it was given. None if it cannot tell. For any thread."""
    default_stream, event_class = of_accelerator(device, "default_stream"), of_accelerator(device, "Event")
    if default_stream:
        getattr(torch, device.type).set_device(device)  # or this thread would open a context on the first GPU
        return not default_stream(device).query()
    if not event_class:
        return None
    event = event_class()
    event.record()
    return not event.query()


def grad_scaler_class() -> Any:
    return getattr(getattr(torch, "amp", None), "GradScaler", None) or torch.cuda.amp.GradScaler


# Process groups.

GROUP_METHODS = {
    *("allreduce", "allreduce_coalesced", "reduce", "broadcast", "gather", "scatter", "barrier", "monitored_barrier"),
    *("allgather", "allgather_coalesced", "_allgather_base", "allgather_into_tensor_coalesced", "all_gather_single"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_tensor_coalesced", "reduce_scatter_single"),
    *(
        "all_gather_single_coalesced",
        "reduce_scatter_single_coalesced",
        "alltoall",
        "alltoall_base",
        "all_to_all_single",
    ),
    *("send", "recv", "recv_anysource"),
}
# Old stores make a value's `bytes` without the GIL, which can crash if Python's allocator for small objects serves it.
SHORTEST_SAFE_VALUE = 513
STORE_HAS_LOCK = torch_in(Releases("1.11"))
_UNUSED_TAG = 0x7FDD9A7C
# One lasts as long as its group, as torch's own does. Closing it earlier would wait for every forked loader worker.
_own_clients: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_timeouts: weakref.WeakKeyDictionary[Any, timedelta] = weakref.WeakKeyDictionary()


def remember_timeouts(wraps: Wraps) -> None:
    """Before torch 1.11 a group may not tell its time-out, so it has to be seen on its way in."""

    def new_group(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        group = wrapped(*args, **kwargs)
        if isinstance(group, dist.ProcessGroup) and "timeout" in kwargs:
            _timeouts[group] = kwargs["timeout"]
        return group

    if not torch_in(Releases("1.11")):
        wraps.wrap(dist.distributed_c10d, "_new_process_group_helper", new_group)


def _backend_of(group: Any, device: torch.device) -> Any:
    with contextlib.suppress(AttributeError, RuntimeError):  # before 2.0, and if built directly, it is its own backend
        return group._get_backend(device)
    return group


def raise_if_disconnected(group: Any, device: torch.device, rank: int) -> None:
    """On gloo, as a collective would if that rank has died. A rank that lives never notices this receive."""
    backend = _backend_of(group, device)
    if type(backend).__name__ == "ProcessGroupGloo":
        getattr(backend.recv, "stock", type(backend).recv)(backend, [torch.zeros(1, device="cpu")], rank, _UNUSED_TAG)


def enforced_timeout(group: Any, device: torch.device) -> timedelta | None:
    """How long a collective on `group` may wait. None where it waits for ever, or torch does not tell."""
    backend = _backend_of(group, device)
    backend = getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL
    if "NCCL" in type(backend).__name__ and not nccl_times_out():
        return None
    return getattr(getattr(backend, "options", None), "_timeout", None) or _timeouts.get(group)


def nccl_times_out() -> bool:
    """From torch 2.1 its watchdog is on unless it is switched off, and from 2.2 the switches have a prefix too."""
    prefixes = ("TORCH_", "") if torch_in(Releases("2.2")) else ("",)

    def is_on(switch: str, default: bool) -> bool:
        values = [os.environ[prefix + switch] for prefix in prefixes if prefix + switch in os.environ]
        return values[0].strip().lower() not in ("0", "n", "no", "f", "false") if values else default

    return is_on("NCCL_BLOCKING_WAIT", False) or is_on("NCCL_ASYNC_ERROR_HANDLING", torch_in(Releases("2.1")))


def collectives_issued(group: Any) -> int:
    """A count that also moves for `send`, `recv` and `monitored_barrier`. Before torch 1.9 it never moves."""
    try:
        return int(group._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):
        return 0


def counter_of(group: Any) -> Callable[[], int]:
    """`collectives_issued` with no Python around it, for a group on which that has been seen to move."""
    return cast("Callable[[], int]", group._get_sequence_number_for_group)


def _registry(name: str) -> Any:
    """One of torch's tables of the groups that it has made."""
    c10d = dist.distributed_c10d
    return getattr(c10d._world, name) if hasattr(c10d, "_world") else getattr(c10d, f"_{name}")


def known_groups() -> list[Any]:
    return [group for group in _registry("pg_map") if isinstance(group, dist.ProcessGroup)]


def ranks_of(group: Any) -> list[int] | None:
    """Their numbers in the job. None for a group that was built directly."""
    numbers = _registry("pg_group_ranks").get(group)
    return None if numbers is None else sorted(numbers, key=numbers.get)


def store_of(group: Any) -> Any:
    """A part of the job's key-value store for this group's ranks. None for a group that was built directly."""
    store = _registry("pg_map").get(group, (None, None))[1]
    return dist.PrefixStore(str(_registry("pg_names").get(group)), store) if store else None


def store_for_threads(group: Any) -> Any:
    """The job's store, if it has one. Before torch 1.11 a TCPStore's client has no lock, so we need our own."""
    if not dist.is_initialized():
        return None
    store = store_of(group) or store_of(dist.distributed_c10d._get_default_group())
    address = urlparse(dist.distributed_c10d._default_pg_init_method or "")
    if STORE_HAS_LOCK or address.scheme not in ("env", "tcp"):
        return store
    world = dist.distributed_c10d._get_default_group()
    if world not in _own_clients:
        shared = _registry("pg_map")[world][1]
        host = getattr(shared, "host", None) or address.hostname or os.environ.get("MASTER_ADDR")
        port = getattr(shared, "port", None) or address.port or int(os.environ.get("MASTER_PORT", 0))
        _own_clients[world] = dist.TCPStore(host, port, world.size(), False, dist.constants.default_pg_timeout)
    return _own_clients[world]


# DistributedDataParallel.

_HAS_DELAYED = "_static_graph_delay_allreduce_enqueued"  # from torch 2.1, in the place of `num_iterations`


def split_by_size(tensors: list[torch.Tensor], limits: list[int]) -> list[list[int]]:
    assignment = dist._compute_bucket_assignment_by_size(tensors, limits)
    return list(assignment[0] if isinstance(assignment, tuple) else assignment)


def bucket_limits(ddp: Any) -> list[int]:
    """Bucket sizes in bytes. The last one repeats."""
    config = getattr(ddp, "_bucket_config", None)
    if config:
        return list(config.per_bucket_bytes_caps or [config.first_bucket_bytes_cap, config.bucket_bytes_cap])
    first = min(dist._DEFAULT_FIRST_BUCKET_BYTES, ddp.bucket_bytes_cap)
    if not getattr(ddp, "bucket_bytes_cap_default", True):
        first = ddp.bucket_bytes_cap
    return list(getattr(ddp, "bucket_bytes_cap_list", None) or [first, ddp.bucket_bytes_cap])


def first_bucket_limits(ddp: Any) -> list[int]:
    """The sizes that torch's reducer starts with, before it has seen a backward."""
    custom = getattr(getattr(ddp, "_bucket_config", None), "per_bucket_bytes_caps", None)
    is_one_bucket = torch_in(Releases("1.12")) and not ddp.find_unused_parameters and not custom
    return [sys.maxsize] if is_one_bucket else bucket_limits(ddp)


def parameters_at_construction(ddp: Any) -> list[torch.Tensor] | None:
    """Frozen ones too. None on torch 1.10 to 1.13, which keep no such list."""
    return ddp.modules_params[0] if hasattr(ddp, "modules_params") else getattr(ddp, "_module_parameters", None)


def listed_hooks(ddp: Any) -> list[tuple[Any, Any]]:
    """The wrapper's own list of (communication hook, state). Before torch 2.1 it has none."""
    return cast("list[tuple[Any, Any]]", getattr(ddp, "_comm_hooks", []))


def logged_hook_name(ddp: Any) -> str:
    return str(ddp._get_ddp_logging_data().get("comm_hook", "")) if hasattr(ddp, "_get_ddp_logging_data") else ""


def native_buckets(reducer: Any, dense: list[torch.Tensor], group: Any) -> list[Any] | None:
    """`GradBucket`s with which `reducer` can run its hook. None before torch 1.10, where it cannot."""
    if not hasattr(reducer, "_run_comm_hook"):
        return None
    try:
        return list(reducer._get_zeros_like_grad_buckets())
    except RuntimeError:  # torch 1.12 and 1.13 trip over a sparse bucket, so borrow from a reducer that has none
        lender = dist.Reducer(dense, [list(range(len(dense)))], [sys.maxsize], group)
        return list(lender._get_zeros_like_grad_buckets())


def name_of_buffer_broadcast(ddp: Any) -> str:
    return "_sync_buffers" if hasattr(ddp, "_sync_buffers") else "_sync_params"


def is_static(ddp: Any) -> bool:
    return bool(vars(ddp).get("static_graph"))


def has_trained_statically(ddp: Any) -> bool:
    """Whether a static graph's first backward, which only counts gradients, is behind it."""
    return is_static(ddp) and bool(vars(ddp).get("num_iterations") or vars(ddp).get(_HAS_DELAYED))


def end_first_static_backward(ddp: Any) -> None:
    if _HAS_DELAYED in vars(ddp):
        setattr(ddp, _HAS_DELAYED, True)


def restart_static_graph(ddp: Any) -> None:
    """For a new reducer, to which the next backward is the first."""
    ddp.reducer._set_static_graph()
    vars(ddp).update({"num_iterations": 0} if "num_iterations" in vars(ddp) else {_HAS_DELAYED: False})


def is_joining(ddp: Any) -> bool:
    return bool(
        getattr(ddp, "ddp_join_enabled", False)
        or getattr(getattr(ddp, "ddp_uneven_inputs_config", None), "ddp_join_enabled", False)
        or getattr(getattr(ddp, "_join_config", None), "enable", False)
    )


def is_in_distributed_autograd() -> bool:
    try:
        return bool(dist.rpc._is_current_rpc_agent_set() and dist.autograd._current_context())
    except (AttributeError, RuntimeError):  # it is not built in, or this thread has no context
        return False


def build_stock_reducer(ddp: Any) -> None:
    """Give the wrapper a reducer and a logger as its constructor did."""
    takes = inspect.signature(ddp._ddp_init_helper).parameters
    arguments: list[Any] = [*ddp._build_params_for_reducer(), {}, False] if takes else []
    ddp._ddp_init_helper(*arguments[: len(takes)])
