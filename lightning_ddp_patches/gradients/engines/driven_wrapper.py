"""A DistributedDataParallel whose backwards we drive: its engine, and what its last `forward` decided."""

from __future__ import annotations

import contextlib
import enum
import sys
import threading
import weakref
from typing import Any, Callable, Sequence

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ...patching.wrapping import SharedWraps, Wraps
from ...ranks.coordinator import Coordinator
from ...releases.pytorch import SINK_LEADING_ARGUMENTS, is_in_distributed_autograd, never_compiled
from .admission import Admission
from .comm_hooks import CommHook, follows_reducer
from .construction import Construction, watching_wrappers
from .default.engine import TorchEngine
from .default.torch_reducer import hears_from
from .engine import Engine, Evidence, Parts
from .full.shim import ReducerShim, need_of
from .local_gradients import LocalGradients
from .parameter_index import ParameterIndex

# Whoever calls one of these has plans of their own for torch's reducer.
_TAKING_OVER = (
    *("_set_forward_pass_work_handle", "_install_post_backward_futures", "_set_optimizer_in_backward"),
    *("_remove_autograd_hooks", "_set_sparse_metadata", "_update_process_group"),
)


class LastForward(enum.Enum):
    NONE = enum.auto()  # since the last backward
    LOCAL = enum.auto()  # under `no_sync`
    ARMED = enum.auto()  # stock would average the next backward
    ELSEWHERE = enum.auto()  # another wrapper of the same parameters has since been built or called


class DrivenWrapper:
    def __init__(
        self, ddp: Any, on_conflict: Callable[[str], None], on_full_engine: Callable[[Evidence], None]
    ) -> None:
        """Both hear why: the first before something that needs torch's reducer to itself ends our driving."""
        self.engine: Engine | None = None  # while it is installed
        self.last_forward = LastForward.NONE
        self.thread = threading.get_ident()  # the one that trains it
        self.keeps_graphs = True  # a graph may outlive the next backward
        self.on_uninstall = contextlib.ExitStack()
        self._wrapper, self._on_conflict, self._on_full_engine = weakref.ref(ddp), on_conflict, on_full_engine
        self._parts: Parts | None = None
        self._shim: ReducerShim | None = None
        self._reducer_id = 0
        self._siblings: weakref.WeakSet[DrivenWrapper] = weakref.WeakSet()  # that share parameters with this one

    @property
    def wrapper(self) -> Any:
        return self._wrapper()

    def install(
        self,
        construction: Construction,
        coordinator: Coordinator,
        evidence: Evidence | None,
        optimizers: Callable[[], Sequence[Any]] = tuple,
        admits_parameters: bool = True,
    ) -> None:
        """Communicates nothing. With `evidence`, which all ranks must have alike, it starts on the full engine."""
        ddp, parameters = self.wrapper, list(construction.averaged.values())
        evidence = evidence or (Evidence.EARLIER_FIT if isinstance(ddp.reducer, ReducerShim) else None)
        is_heard = not evidence and hears_from(ddp.reducer, parameters)  # before the index holds the accumulators
        index = ParameterIndex()
        index.add(parameters)
        admission = Admission(ddp, index, construction.names, optimizers, admits_parameters)
        self._parts = Parts(coordinator, index, LocalGradients(index), admission, optimizers)
        siblings = _sharing_parameters_with(ddp)
        if evidence:
            self.use_full_engine(evidence)
        else:
            self._use(TorchEngine(ddp, self._parts, is_heard))
        for wraps in (watching_wrappers, _beside_engines):
            wraps.hold()
            self.on_uninstall.callback(wraps.release)
        for sibling in siblings:
            sibling.last_forward = LastForward.ELSEWHERE
            sibling._siblings.add(self)
            self._siblings.add(sibling)

    def use_full_engine(self, evidence: Evidence) -> None:
        """For good. Every rank has to, between the same two synchronising backwards."""
        if self._shim is None and self._parts:
            self._shim = ReducerShim(self, self._parts)
            self._use(self._shim.engine)
            self._on_full_engine(evidence)

    def uninstall(self) -> None:
        """Free everything."""
        parts, self._parts = self._parts, None
        if parts:
            self.on_uninstall.close()
            if self._shim:
                self._shim.retire()
            self._shim = None
            self._use(None)
            parts.admission.close()
            parts.index.remove(parts.index.parameters)

    def let_go(self, reason: str) -> None:
        if self.engine:
            self._on_conflict(reason)
            self.uninstall()

    def disarm(self) -> None:
        self.last_forward = LastForward.NONE

    def begin_forward(self) -> None:
        if torch.is_grad_enabled() and self.last_forward is not LastForward.ARMED:
            for sibling in self._siblings:
                if sibling.last_forward is not LastForward.ARMED:
                    sibling.last_forward = LastForward.ELSEWHERE
            self.last_forward = LastForward.NONE if self.wrapper.require_backward_grad_sync else LastForward.LOCAL

    def end_forward(self) -> bool:
        """Of one after which stock arms its reducer. Returns whether that is ours to do, when backward starts."""
        if is_in_distributed_autograd():  # which keeps gradients where only torch's reducer finds them
            self.let_go("it uses distributed autograd")
        self.last_forward, self.thread = LastForward.ARMED, threading.get_ident()
        return self.engine is not None

    def _use(self, engine: Engine | None) -> None:
        if self.engine:
            self.engine.close()
            del _by_reducer[self._reducer_id]
        self.engine = engine
        if engine:
            self._reducer_id = id(self.wrapper.reducer)
            _by_reducer[self._reducer_id] = self


_by_reducer: dict[int, DrivenWrapper] = {}  # by the id of what is in `ddp.reducer`


def _driven(ddp: Any) -> DrivenWrapper | None:
    return _by_reducer.get(id(vars(ddp).get("reducer")))


def is_driven(ddp: Any) -> bool:
    return _driven(ddp) is not None


def _sharing_parameters_with(ddp: Any) -> list[DrivenWrapper]:
    return [each for each in _by_reducer.values() if each.engine and each.engine.index.slots(ddp.module.parameters())]


# In the place of methods of torch's reducer, for a wrapper on the default engine.


def _prepare_for_backward(driven: DrivenWrapper, engine: TorchEngine, stock: Callable[[], Any]) -> None:
    if driven.end_forward():
        engine.note_forward()
    else:
        stock()


def _rebuild_buckets(driven: DrivenWrapper, engine: TorchEngine, stock: Callable[[], Any]) -> bool:
    driven.begin_forward()
    return engine.rebuild_for_forward()


def _taking_over(name: str) -> Callable[..., Any]:
    def let_go(driven: DrivenWrapper, _: TorchEngine, stock: Callable[[], Any]) -> Any:
        driven.let_go(need_of(name))
        return stock()

    return let_go


def _replace_method(wraps: Wraps, name: str, ours: Callable[..., Any]) -> None:
    stock = getattr(dist.Reducer, name)

    @never_compiled
    def method(reducer: Any, *args: Any, **kwargs: Any) -> Any:
        driven = _by_reducer.get(id(reducer))
        if driven is None:
            return stock(reducer, *args, **kwargs)
        return ours(driven, driven.engine, lambda: stock(reducer, *args, **kwargs))

    method.stock = stock  # type: ignore[attr-defined]
    wraps.replace(dist.Reducer, name, method)


# Around functions of DDP, on either engine.


def _sink(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`find_unused_parameters` joins all outputs in one node, so a backward of one would use up the others' graphs."""
    owner = args[0]() if isinstance(args[0], weakref.ref) else args[0]  # a reducer, or from torch 2.1 a wrapper
    if not (is_driven(owner) if isinstance(owner, torch.nn.Module) else id(owner) in _by_reducer):
        return wrapped(*args, **kwargs)
    # Users count on the copy that the node makes, and change outputs in place.
    outputs, copies = args[SINK_LEADING_ARGUMENTS:], getattr(owner, "_ddp_sink_clone", True)
    return tuple(each.clone() if copies and getattr(each, "grad_fn", None) else each for each in outputs)


def _broadcast(wrapped: Any, ddp: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Through aliases, or a second `forward` would count as changing the buffers that the first has saved."""
    driven = _driven(ddp)
    if args and driven and (driven.keeps_graphs or driven.last_forward is not LastForward.NONE):
        args = ([each.data for each in args[0]], *args[1:])
    return wrapped(*args, **kwargs)


def _building_reducer(wrapped: Any, ddp: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    driven = _driven(ddp)
    if driven:  # whoever builds torch's reducer anew has no more use for us
        driven.uninstall()
    for other in _sharing_parameters_with(ddp):
        other.last_forward = LastForward.ELSEWHERE
    return wrapped(*args, **kwargs)


def _registering_hook(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The full engine, which the wrapper may yet need, could not serve a hook that is tied to torch's reducer."""
    driven = _by_reducer.get(id(args[0])) if args else None
    if driven and isinstance(driven.engine, TorchEngine):
        label = CommHook(*args[1:]).label if len(args) == 3 else "a built-in one"
        if len(args) == 2 or follows_reducer(label):
            driven.let_go(f"its communication hook ({label}) is tied to torch's reducer")
    return wrapped(*args, **kwargs)


def _logging_data(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0].logging_data if isinstance(args[0], ReducerShim) else wrapped(*args, **kwargs)


def _install(wraps: Wraps) -> None:
    _replace_method(wraps, "prepare_for_backward", _prepare_for_backward)
    _replace_method(wraps, "_rebuild_buckets", _rebuild_buckets)
    for name in _TAKING_OVER:
        if hasattr(dist.Reducer, name):
            _replace_method(wraps, name, _taking_over(name))
    wraps.wrap(DistributedDataParallel, "_ddp_init_helper", _building_reducer)
    wraps.wrap(DistributedDataParallel, "_distributed_broadcast_coalesced", never_compiled(_broadcast))
    sink = getattr(sys.modules["torch.nn.parallel.distributed"], "_DDPSink", None)
    if sink:
        wraps.wrap(sink, "apply", never_compiled(_sink))
    for name, wrapper in (
        ("_register_comm_hook", _registering_hook),
        ("_register_builtin_comm_hook", _registering_hook),
        ("_get_ddp_logging_data", _logging_data),
    ):
        if hasattr(dist, name):
            wraps.wrap(dist, name, wrapper)


_beside_engines = SharedWraps(_install)
