"""Everything in which the supported releases of torch differ."""

from __future__ import annotations

import contextlib
import os
import sys
import weakref
from datetime import timedelta
from typing import Any, Callable, TypeVar, cast
from urllib.parse import urlparse

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..patching.versions import Releases, release_of
from ..patching.wrapping import Wraps

_Function = TypeVar("_Function", bound=Callable[..., Any])


def torch_in(releases: Releases) -> bool:
    release = release_of(torch.__version__)
    return release is not None and releases.holds(release)


# With `find_unused_parameters`, these leave a local gradient alone until a synchronising backward reaches its
# parameter. The others remember it, and raise if it has been set to None since.
STOCK_POSTPONES_LOCAL_GRADIENTS = torch_in(Releases("1.9", "2.4"))
# These fail to sort their buckets on a rank whose order of gradients makes more or fewer buckets than rank 0's.
SORTING_MAY_FAIL = torch_in(Releases("1.10", "1.12"))
MARK_WITHOUT_GRADIENT_IS_NO_USE = torch_in(Releases("1.10"))  # for a reducer that searches for unused parameters
CONSTRUCTION_IS_A_BARRIER = torch_in(Releases("1.12"))  # of DDP, which then gathers the ranks' counts of parameters
BROADCAST_KEEPS_VERSIONS = torch_in(Releases("2.13"))  # of DDP's buffers, so autograd sees no change in them
CAN_VIEW_AS_INTEGERS = torch_in(Releases("1.8"))
# Their tensors are traced and hold no values that could be read in passing.
TRACING_DEVICES = ("meta", "lazy", "xla")


# Tensors and autograd.


def never_compiled(function: _Function) -> _Function:
    """Keep `torch.compile` out of a function that a compiled step may call."""
    if torch_in(Releases("2.1")):
        return cast(_Function, torch.compiler.disable(function))
    if "torch._dynamo" in sys.modules:
        return cast(_Function, torch._dynamo.disable(function))
    return function


# Keeps another tensor from getting this one's address, `_cdata`. From torch 1.9 that need not keep its values alive.
reserve_address: Callable[[torch.Tensor], Any] = getattr(torch._C, "_WeakTensorRef", lambda tensor: tensor)


def copy_as_ddp_would(output: Any, ddp: Any) -> Any:
    """Return the output as the node that DDP puts in for its search does: copied, so it may be changed in place."""
    if not (torch_in(Releases("1.9")) and getattr(ddp, "_ddp_sink_clone", True)):
        return output
    return torch.utils._pytree.tree_map(lambda part: part.clone() if torch.is_tensor(part) else part, output)


def of_accelerator(device: torch.device, name: str) -> Any:
    """Return, say, `torch.cuda.Event` for any kind of device, or None if the device has no such thing."""
    return None if device.type == "cpu" else getattr(getattr(torch, device.type, None), name, None)


def synchronize_stream(device: torch.device) -> None:
    """Wait until an accelerator's current stream has done all that it was given."""
    current_stream, synchronize = of_accelerator(device, "current_stream"), of_accelerator(device, "synchronize")
    if current_stream:
        current_stream(device).synchronize()
    elif synchronize:
        synchronize(device)


def event_after_pending_work(device: torch.device) -> Any:
    """Return an event that ends once an accelerator has done what it has been given, or None. Any thread may ask."""
    default_stream, event_class = of_accelerator(device, "default_stream"), of_accelerator(device, "Event")
    if not event_class:
        return None
    if default_stream:
        getattr(torch, device.type).set_device(device)  # or this thread would open a context on the first GPU
    event = event_class()
    event.record(*([default_stream(device)] if default_stream else []))
    return event


def grad_scaler_class() -> Any:
    return getattr(getattr(torch, "amp", None), "GradScaler", None) or torch.cuda.amp.GradScaler


# Process groups.

_GROUPS_COUNT = torch_in(Releases("1.9"))
_COLLECTIVES = ("all_reduce", "all_gather", "all_to_all", "barrier", "broadcast", "gather", "reduce", "reduce_scatter")
_counted_in_python = 0
# Old stores make a value's `bytes` without the GIL, which can crash if Python's allocator for small objects serves it.
SHORTEST_SAFE_VALUE = 513
STORE_HAS_LOCK = torch_in(Releases("1.11"))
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


def enforced_timeout(group: Any, device: torch.device) -> timedelta | None:
    """Return how long a collective may wait, or None if it waits for ever or torch does not tell."""
    backend = _backend_of(group, device)
    backend = getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL
    if "NCCL" in type(backend).__name__ and not nccl_times_out():
        return None
    return getattr(getattr(backend, "options", None), "_timeout", None) or _timeouts.get(group)


def nccl_times_out() -> bool:
    """Return True if NCCL's watchdog is on. From torch 2.1 that is the default, and from 2.2 it has more switches."""
    prefixes = ("TORCH_", "") if torch_in(Releases("2.2")) else ("",)

    def is_on(switch: str, default: bool) -> bool:
        values = [os.environ[prefix + switch] for prefix in prefixes if prefix + switch in os.environ]
        return values[0].strip().lower() not in ("0", "n", "no", "f", "false") if values else default

    return is_on("NCCL_BLOCKING_WAIT", False) or is_on("NCCL_ASYNC_ERROR_HANDLING", torch_in(Releases("2.1")))


def takes_cpu_tensors(group: Any) -> bool:
    backend = str(dist.get_backend() if group is None else dist.get_backend(group)).lower()
    return any(name in backend for name in ("gloo", "mpi", "ucc", "cpu:", "undefined"))


def count_collectives_in_python(wraps: Wraps) -> None:
    """Before torch 1.9 a group does not count its collectives, so count the calls of `torch.distributed`."""

    def counted(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        global _counted_in_python
        _counted_in_python += 1
        return wrapped(*args, **kwargs)

    for name in () if _GROUPS_COUNT else _COLLECTIVES:
        wraps.wrap(dist, name, counted)


def collectives_issued(group: Any = None) -> int:
    """Return a count that moves with each collective of this group, or of any group. Ranks' counts can differ."""
    if not _GROUPS_COUNT:
        return _counted_in_python
    count = 0
    for counting in list(_registry("pg_map")) if group is None else [group]:
        with contextlib.suppress(AttributeError, RuntimeError):  # its back end does not count
            count += counting._get_sequence_number_for_group()
    return count


def _registry(name: str) -> Any:
    """Return one of torch's tables of the groups that it has made."""
    c10d = dist.distributed_c10d
    return getattr(c10d._world, name) if hasattr(c10d, "_world") else getattr(c10d, f"_{name}")


def store_of(group: Any) -> Any:
    """Return a part of the job's store for this group's ranks, or None for a group that was built directly."""
    store = _registry("pg_map").get(group, (None, None))[1]
    return dist.PrefixStore(str(_registry("pg_names").get(group)), store) if store else None


def default_group() -> Any:
    return dist.distributed_c10d._get_default_group()


def is_gloo(group: Any) -> bool:
    """Return True for a group of gloo alone. From torch 2.0 all groups have one class, and a name."""
    return type(group).__name__ == "ProcessGroupGloo" or (torch_in(Releases("2.0")) and group.name() == "gloo")


def store_for_threads() -> Any:
    """Return the job's store, or None. Before torch 1.11 a TCPStore's client has no lock, so we open our own."""
    if not dist.is_initialized():
        return None
    world = default_group()
    store = store_of(world)
    address = urlparse(dist.distributed_c10d._default_pg_init_method or "")
    if STORE_HAS_LOCK or address.scheme not in ("env", "tcp"):
        return store
    if world not in _own_clients:
        shared = _registry("pg_map")[world][1]
        host = getattr(shared, "host", None) or address.hostname or os.environ.get("MASTER_ADDR")
        port = getattr(shared, "port", None) or address.port or int(os.environ.get("MASTER_PORT", 0))
        _own_clients[world] = dist.TCPStore(host, port, world.size(), False, dist.constants.default_pg_timeout)
    return _own_clients[world]


# DistributedDataParallel.


def parameters_at_construction(ddp: Any) -> list[torch.Tensor] | None:
    """Return the wrapper's list of parameters, frozen ones too. torch 1.10 to 1.13 keep none."""
    return ddp.modules_params[0] if hasattr(ddp, "modules_params") else getattr(ddp, "_module_parameters", None)


def listed_hooks(ddp: Any) -> list[tuple[Any, Any]]:
    """Return the wrapper's own list of (communication hook, state). Before torch 2.1 it has none."""
    return cast("list[tuple[Any, Any]]", getattr(ddp, "_comm_hooks", []))


def logged_hook_name(ddp: Any) -> str:
    return str(ddp._get_ddp_logging_data().get("comm_hook", "")) if hasattr(ddp, "_get_ddp_logging_data") else ""


def name_of_buffer_broadcast(ddp: Any) -> str:
    return "_sync_buffers" if hasattr(ddp, "_sync_buffers") else "_sync_params"


def name_of_buffer_switch(ddp: Any) -> str:
    """Return the attribute that says whether `forward` broadcasts the buffers."""
    return "forward_sync_buffers" if hasattr(ddp, "forward_sync_buffers") else "broadcast_buffers"


def broadcasts_buffers(ddp: Any) -> bool:
    return bool(getattr(ddp, name_of_buffer_switch(ddp)))


def is_static(ddp: Any) -> bool:
    return bool(vars(ddp).get("static_graph"))


def is_joining(ddp: Any) -> bool:
    return bool(
        getattr(ddp, "ddp_join_enabled", False)
        or getattr(getattr(ddp, "ddp_uneven_inputs_config", None), "ddp_join_enabled", False)
        or getattr(getattr(ddp, "_join_config", None), "enable", False)
    )


def build_reducer(ddp: Any, module: torch.nn.Module) -> Any:
    """Return a twin of the wrapper around `module`, whose new reducer searches for unused parameters.

    It is made as unpickling makes one. The constructor would also broadcast the weights, which a graph that is still in
    use would take for a change. Before torch 1.9 this is a collective all the same.
    """
    state = {**vars(ddp), "_modules": {"module": module}, "_module_copies": [module]}
    state.update(find_unused_parameters=True, static_graph=False, parameters_to_ignore=(), _comm_hooks=[])
    twin = object.__new__(DistributedDataParallel)
    twin.__setstate__(state)
    return twin
