"""Puts a DynamicReducer in the place of a wrapper's own reducer, and gives that place back."""

from __future__ import annotations

import contextlib
import enum
import sys
import weakref
from types import SimpleNamespace
from typing import Any, Callable, Sequence

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..control.coordinator import Coordinator
from ..patching.wrapping import SharedWraps, Wraps
from ..torch_versions import (
    SINK_LEADING_ARGUMENTS,
    build_stock_reducer,
    is_in_distributed_autograd,
    is_static,
    listed_hooks,
    native_buckets,
    never_compiled,
    restart_static_graph,
)
from .buckets import Transport
from .comm_hooks import CommHook, HookBucket, SealedHook, follows_reducer, has_hook, known_hook, remember_hook
from .construction import Construction, watching_wrappers
from .dynamic_reducer import DynamicReducer
from .parameters import can_have_gradient, trainable


class CannotInstall(Exception):
    pass


class LastForward(enum.Enum):
    NONE = enum.auto()  # since the last backward
    LOCAL = enum.auto()  # under `no_sync`
    ARMED = enum.auto()  # torch's reducer would average the next backward
    ELSEWHERE = enum.auto()  # another wrapper of the same parameters has since been built or called


def _nothing(*_: Any) -> None:
    pass


class ReducerShim:
    """Sits in `ddp.reducer`, so `forward` runs unchanged and arms nothing. Pickling a wrapper drops it."""

    def __init__(self, ddp: Any, construction: Construction, on_conflict: Callable[[str], None]) -> None:
        """`on_conflict` hears why, before something that needs torch's reducer brings that back."""
        self.last_forward = LastForward.NONE
        self.reducer: DynamicReducer | None = None  # while it is installed
        self.on_uninstall = contextlib.ExitStack()
        self._wrapper, self._construction, self._on_conflict = weakref.ref(ddp), construction, on_conflict
        self._averaged = list(construction.averaged.values())
        self._logging_data: Any = None
        self._siblings: weakref.WeakSet[ReducerShim] = weakref.WeakSet()  # that share parameters with this one

    @property
    def wrapper(self) -> Any:
        return self._wrapper()

    def install(
        self, coordinator: Coordinator, optimizers: Callable[[], Sequence[Any]] = tuple, admits_parameters: bool = True
    ) -> DynamicReducer:
        """Communicates nothing."""
        ddp = self.wrapper
        hook = known_hook(ddp) or self._sealed_hook()
        transport = Transport(ddp.process_group, hook, ddp.gradient_as_bucket_view)
        # Before torch's goes, so that we inherit its accumulators, which are tied to a CUDA stream.
        reducer = self.reducer = DynamicReducer(
            ddp, self._construction, coordinator, transport, optimizers, admits_parameters
        )
        if hook:
            remember_hook(self, hook)
        for wraps in (watching_wrappers, _beside_shims):
            wraps.hold()
            self.on_uninstall.callback(wraps.release)
        if hasattr(ddp, "get_ddp_logging_data"):
            self._logging_data = ddp.get_ddp_logging_data()

        # These hold the only references to the old reducer, so its buckets and hooks go now.
        # Lightning 1.1 has its experiment logger in `ddp.logger`.
        if isinstance(getattr(ddp, "logger", None), getattr(dist, "Logger", ())):
            ddp.logger = _LoggerShim(self, ddp.logger._get_ddp_logging_data())
        ddp.reducer = self
        for sibling in _sharing_parameters_with(ddp):
            sibling.last_forward = LastForward.ELSEWHERE
            sibling._siblings.add(self)
            self._siblings.add(sibling)
        _installed.add(self)
        return reducer

    def uninstall(self) -> None:
        """Free everything. torch's reducer returns if the wrapper trains again: building it may communicate."""
        reducer, self.reducer = self.reducer, None
        if reducer is not None:
            self._averaged = [] if self.wrapper is None else list(reducer.index.parameters.values())
            self._construction = Construction({}, frozenset())
            self.on_uninstall.close()
            reducer.close()

    def disarm(self) -> None:
        self.last_forward = LastForward.NONE

    def hand_back(self, reason: str) -> Any:
        """Bring torch's reducer back, and return it."""
        ddp = self.wrapper
        if ddp.reducer is not self:
            return ddp.reducer
        if self.reducer:
            self._on_conflict(reason)
        hook = known_hook(ddp)
        self.uninstall()
        # A parameter that is toggled off just now belongs in the reducer too.
        with trainable(list(filter(can_have_gradient, self._averaged))):
            build_stock_reducer(ddp)
        if is_static(ddp):
            restart_static_graph(ddp)
        if hook:
            dist._register_comm_hook(ddp.reducer, *hook)
        return ddp.reducer

    def accept_hook(self, hook: CommHook) -> Any:
        """Returns torch's reducer if the hook has to go there."""
        if not self.reducer or follows_reducer(hook.label):
            listed = listed_hooks(self.wrapper)
            arriving = [listed.pop()] if listed else []  # torch lists the hook before it registers it
            stock = self.hand_back(f"its communication hook ({hook.label}) is tied to torch's reducer")
            listed.extend(arriving)
            return stock
        if self.reducer.transport.hook:
            raise RuntimeError("register_comm_hook or register_builtin_comm_hook can only be called once.")
        self.reducer.transport = self.reducer.transport._replace(hook=hook)
        remember_hook(self, hook)
        return None

    def _sealed_hook(self) -> CommHook | None:
        ddp = self.wrapper
        if isinstance(ddp.reducer, ReducerShim) or not has_hook(ddp.reducer):
            return None
        buckets = native_buckets(ddp.reducer, self._averaged, ddp.process_group)
        if buckets is None:
            raise CannotInstall("before torch 1.10 a communication hook has to be registered after patch_ddp")
        return CommHook(None, SealedHook(ddp.reducer, buckets))

    # What `forward` and Lightning ask of a reducer.

    def _rebuild_buckets(self) -> bool:
        if torch.is_grad_enabled() and self.last_forward is not LastForward.ARMED:
            for sibling in self._siblings:
                if sibling.last_forward is not LastForward.ARMED:
                    sibling.last_forward = LastForward.ELSEWHERE
            self.last_forward = LastForward.NONE if self.wrapper.require_backward_grad_sync else LastForward.LOCAL
        return False

    def prepare_for_backward(self, outputs: Any) -> None:
        # Distributed autograd keeps gradients where only torch's reducer finds them.
        if self.reducer and not is_in_distributed_autograd():
            self.last_forward = LastForward.ARMED
        else:
            self.hand_back("it uses distributed autograd").prepare_for_backward(outputs)

    def __getattr__(self, name: str) -> Any:
        """Any other method of torch's reducer. Looking one up changes nothing, and nor does calling one that reads."""
        if name.startswith("__") or not hasattr(dist.Reducer, name):
            raise AttributeError(name)
        if name in _IDLE_METHODS:
            return _nothing
        if name in _READS:
            return lambda: _READS[name](self)
        return lambda *args, **kwargs: getattr(self.hand_back(_need(name)), name)(*args, **kwargs)


def _blank_buckets(shim: ReducerShim) -> list[HookBucket]:
    buckets = shim.reducer.layout.buckets if shim.reducer else []
    return [bucket.blank_copy(is_last=bucket is buckets[-1]) for bucket in buckets]


def _used_map(shim: ReducerShim) -> torch.Tensor:
    return torch.zeros(len(shim._averaged), dtype=torch.int32)


def _backward_stats(shim: ReducerShim) -> list[Any]:
    stats = [0] * len(shim._averaged)
    return [stats] if hasattr(dist.Reducer, "_get_local_used_maps") else stats  # once a replica, while those existed


_IDLE_METHODS = (
    *("prepare_for_forward", "save_thread_local_state", "set_logger", "_check_reducer_finalized", "_reset_state"),
    *("_set_ddp_runtime_logging_sample_rate", "_push_all_rebuilt_params", "_set_static_graph", "_delay_all_reduce"),
)
_READS: dict[str, Callable[[ReducerShim], Any]] = {
    "get_backward_stats": _backward_stats,
    "get_bucket_tensors": lambda shim: [bucket.get_tensors() for bucket in _blank_buckets(shim)],
    "_get_zeros_like_grad_buckets": _blank_buckets,
    "_get_local_used_map": _used_map,
    "_get_local_used_maps": lambda shim: [_used_map(shim)],
    "_ddp_graph_static": lambda shim: is_static(shim.wrapper),
}


class _LoggerShim:
    """Sits in `ddp.logger`, because torch's logger keeps the old reducer alive."""

    def __init__(self, shim: ReducerShim, data: Any) -> None:
        self._shim = shim
        self._data = SimpleNamespace(strs_map=dict(data.strs_map), ints_map=dict(data.ints_map))

    set_runtime_stats_and_log = _set_static_graph = _nothing

    def set_error_and_log(self, error: str) -> None:
        self._data.strs_map["error"], self._data.ints_map["has_error"] = error, 1
        self._data.ints_map.setdefault("iteration", 0)

    def _get_ddp_logging_data(self) -> Any:
        return self._data

    def _set_comm_hook_name(self, name: str) -> None:
        self._data.strs_map["comm_hook"] = name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(dist.Logger, name):
            raise AttributeError(name)

        def on_torchs_logger(*args: Any, **kwargs: Any) -> Any:
            self._shim.hand_back(_need(name))
            return getattr(self._shim.wrapper.logger, name)(*args, **kwargs)

        return on_torchs_logger


def _need(method: str) -> str:
    if method in ("_set_forward_pass_work_handle", "_set_uneven_input_join"):
        return "it is inside Join"
    return f"{method} needs torch's reducer"


def is_driven(ddp: Any) -> bool:
    reducer = getattr(ddp, "reducer", None)
    return isinstance(reducer, ReducerShim) and reducer.reducer is not None


def _sink(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`find_unused_parameters` joins all outputs in one node, so a backward of one would use up the others' graphs."""
    owner = args[0]() if isinstance(args[0], weakref.ref) else args[0]
    is_ours = bool(owner.reducer) if isinstance(owner, ReducerShim) else is_driven(owner)
    if not is_ours:
        return wrapped(*args, **kwargs)
    # Users count on the copy that the node makes, and change outputs in place.
    outputs, copies = args[SINK_LEADING_ARGUMENTS:], getattr(owner, "_ddp_sink_clone", True)
    return tuple(each.clone() if copies and getattr(each, "grad_fn", None) else each for each in outputs)


def _broadcast(wrapped: Any, ddp: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Through aliases, or a second `forward` would count as changing the buffers that the first has saved."""
    if args and is_driven(ddp):
        args = ([each.data for each in args[0]], *args[1:])
    return wrapped(*args, **kwargs)


def _building_reducer(wrapped: Any, ddp: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if is_driven(ddp):  # whoever builds torch's reducer anew has no more use for ours
        ddp.reducer.uninstall()
    for shim in _sharing_parameters_with(ddp):
        shim.last_forward = LastForward.ELSEWHERE
    return wrapped(*args, **kwargs)


def _sharing_parameters_with(ddp: Any) -> list[ReducerShim]:
    return [each for each in _installed if each.reducer and each.reducer.index.slots(ddp.module.parameters())]


def _logging_data(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0]._logging_data if isinstance(args[0], ReducerShim) else wrapped(*args, **kwargs)


def _install(wraps: Wraps) -> None:
    wraps.wrap(DistributedDataParallel, "_ddp_init_helper", _building_reducer)
    wraps.wrap(DistributedDataParallel, "_distributed_broadcast_coalesced", never_compiled(_broadcast))
    sink = getattr(sys.modules["torch.nn.parallel.distributed"], "_DDPSink", None)
    if sink:
        wraps.wrap(sink, "apply", never_compiled(_sink))
    if hasattr(dist, "_get_ddp_logging_data"):
        wraps.wrap(dist, "_get_ddp_logging_data", _logging_data)


_installed: weakref.WeakSet[ReducerShim] = weakref.WeakSet()
_beside_shims = SharedWraps(_install)
