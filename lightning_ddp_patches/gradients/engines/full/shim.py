"""Stands in `ddp.reducer` while the full engine averages, and brings torch's reducer back when that is needed."""

from __future__ import annotations

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Callable

import torch
import torch.distributed as dist

from ....releases.pytorch import build_stock_reducer, is_static, listed_hooks, native_buckets, restart_static_graph
from ....tensors.parameters import can_have_gradient, trainable
from ..comm_hooks import CommHook, HookBucket, SealedHook, follows_reducer, has_hook, known_hook, remember_hook
from ..engine import Parts
from .buckets import Transport
from .engine import FullEngine

if TYPE_CHECKING:
    from ..driven_wrapper import DrivenWrapper


class CannotInstall(RuntimeError):
    pass


def _nothing(*_: Any) -> None:
    pass


class ReducerShim:
    """With it `forward` runs unchanged and arms nothing. Pickling a wrapper drops it."""

    def __init__(self, driven: DrivenWrapper, parts: Parts) -> None:
        """Takes the place of torch's reducer, and communicates nothing."""
        ddp = driven.wrapper
        self.driven, self._averaged = driven, list(parts.index.parameters.values())
        hook = known_hook(ddp) or self._sealed_hook()
        transport = Transport(ddp.process_group, hook, ddp.gradient_as_bucket_view)
        # Before torch's goes, so that we inherit its accumulators, which are tied to a CUDA stream.
        self.engine: FullEngine | None = FullEngine(ddp, parts, transport)
        if hook:
            remember_hook(self, hook)
        self.logging_data = ddp.get_ddp_logging_data() if hasattr(ddp, "get_ddp_logging_data") else None

        # These hold the only references to the old reducer, so its buckets and hooks go now.
        # Lightning 1.1 has its experiment logger in `ddp.logger`.
        if isinstance(getattr(ddp, "logger", None), getattr(dist, "Logger", ())):
            ddp.logger = _LoggerShim(self, ddp.logger._get_ddp_logging_data())
        ddp.reducer = self

    def retire(self) -> None:
        """The engine is about to go. torch's reducer returns if the wrapper trains again: that may communicate."""
        if self.engine:
            self._averaged = [] if self.driven.wrapper is None else list(self.engine.index.parameters.values())
        self.engine = None

    def hand_back(self, reason: str) -> Any:
        """Bring torch's reducer back, and return it."""
        ddp = self.driven.wrapper
        if ddp.reducer is not self:
            return ddp.reducer
        self.driven.let_go(reason)
        hook = known_hook(ddp)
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
        if not self.engine or follows_reducer(hook.label):
            listed = listed_hooks(self.driven.wrapper)
            arriving = [listed.pop()] if listed else []  # torch lists the hook before it registers it
            stock = self.hand_back(f"its communication hook ({hook.label}) is tied to torch's reducer")
            listed.extend(arriving)
            return stock
        if self.engine.transport.hook:
            raise RuntimeError("register_comm_hook or register_builtin_comm_hook can only be called once.")
        self.engine.transport = self.engine.transport._replace(hook=hook)
        remember_hook(self, hook)
        return None

    def _sealed_hook(self) -> CommHook | None:
        ddp = self.driven.wrapper
        if isinstance(ddp.reducer, ReducerShim) or not has_hook(ddp.reducer):
            return None
        buckets = native_buckets(ddp.reducer, self._averaged, ddp.process_group)
        if buckets is None:
            raise CannotInstall("before torch 1.10 a communication hook has to be registered after patch_ddp")
        return CommHook(None, SealedHook(ddp.reducer, buckets))

    # What `forward` and Lightning ask of a reducer.

    def _rebuild_buckets(self) -> bool:
        self.driven.begin_forward()
        return False

    def prepare_for_backward(self, outputs: Any) -> None:
        if not self.driven.end_forward():
            self.hand_back("it is no longer driven").prepare_for_backward(outputs)

    def __getattr__(self, name: str) -> Any:
        """Any other method of torch's reducer. Looking one up changes nothing, and nor does calling one that reads."""
        if name.startswith("__") or not hasattr(dist.Reducer, name):
            raise AttributeError(name)
        if name in _IDLE_METHODS:
            return _nothing
        if name in _READS:
            return lambda: _READS[name](self)
        return lambda *args, **kwargs: getattr(self.hand_back(need_of(name)), name)(*args, **kwargs)


def _blank_buckets(shim: ReducerShim) -> list[HookBucket]:
    buckets = shim.engine.layout.buckets if shim.engine else []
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
    "_ddp_graph_static": lambda shim: is_static(shim.driven.wrapper),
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
            self._shim.hand_back(need_of(name))
            return getattr(self._shim.driven.wrapper.logger, name)(*args, **kwargs)

        return on_torchs_logger


def need_of(method: str) -> str:
    if method in ("_set_forward_pass_work_handle", "_set_uneven_input_join"):
        return "it is inside Join"
    return f"{method} needs torch's reducer"
