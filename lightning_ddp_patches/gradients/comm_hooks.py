"""DDP communication hooks: finding a wrapper's hook, and calling it as torch's reducer would."""

from __future__ import annotations

import itertools
import weakref
from typing import Any, Callable, NamedTuple

import torch
import torch.distributed as dist

from ..patching.wrapping import SharedWraps, Wraps

# These count the reducer's iterations, or run the optimizer.
_LIFE_CYCLE_MARKS = ("powersgd", "localsgd", "hook_with_zero", "_hook_then_optimizer", "optim_in_backward")


class HookBucket:
    """The interface of `torch.distributed.GradBucket`, which Python cannot construct."""

    def __init__(
        self, index: int, flat: torch.Tensor, views: list[torch.Tensor], parameters: list[torch.Tensor], last: bool
    ) -> None:
        self._index, self._flat, self._views, self._parameters, self._last = index, flat, views, parameters, last

    def index(self) -> int:
        return self._index

    def buffer(self) -> torch.Tensor:
        return self._flat

    def set_buffer(self, buffer: torch.Tensor) -> None:
        self._flat = buffer

    def parameters(self) -> list[torch.Tensor]:
        return list(self._parameters)

    def gradients(self) -> list[torch.Tensor]:
        return [self._flat.as_strided(view.shape, view.stride(), view.storage_offset()) for view in self._views]

    def is_last(self) -> bool:
        return self._last

    # The names in torch 1.7 to 1.9.
    get_index, get_tensor, set_tensor = index, buffer, set_buffer
    get_per_parameter_tensors, is_the_last_bucket_to_allreduce = gradients, is_last

    def get_tensors(self) -> list[torch.Tensor]:
        return [self._flat]

    def get_sizes_list(self) -> list[list[int]]:
        return [list(view.shape) for view in self._views]

    def get_lengths(self) -> list[int]:
        return [view.numel() for view in self._views]

    def get_offsets(self) -> list[int]:
        return [0, *itertools.accumulate(self.get_lengths())][:-1]


class _Flight(NamedTuple):
    future: Any

    def wait(self) -> torch.Tensor:
        result = self.future.wait()
        return result[0] if isinstance(result, (list, tuple)) else result


class CommHook(NamedTuple):
    state: Any
    function: Callable[[Any, Any], Any]

    def run(self, bucket: HookBucket) -> _Flight:
        return _Flight(self.function(self.state, bucket))

    @property
    def label(self) -> str:
        return f"{getattr(self.function, '__qualname__', '')} with a {type(self.state).__name__}"


def follows_reducer(label: str) -> bool:
    return any(mark in label.lower() for mark in _LIFE_CYCLE_MARKS)


_registered: weakref.WeakKeyDictionary[Any, CommHook] = weakref.WeakKeyDictionary()


def known_hook(ddp: Any) -> CommHook | None:
    for function, state in getattr(ddp, "_comm_hooks", ()):
        return CommHook(state, function)
    return _registered.get(ddp.reducer)


def remember_hook(reducer: Any, hook: CommHook) -> None:
    _registered[reducer] = hook


def _install(wraps: Wraps) -> None:
    def register(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        reducer, state, function = (*args, *(kwargs[key] for key in ("reducer", "state", "comm_hook")[len(args) :]))
        hook = CommHook(state, function)
        if hasattr(reducer, "accept_hook"):
            reducer = reducer.accept_hook(hook)
        if reducer is not None:
            wrapped(reducer, state, function)
            remember_hook(reducer, hook)

    def register_builtin(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if args and hasattr(args[0], "accept_hook"):
            args = (args[0].give_up("it has a built-in communication hook"), *args[1:])
        wrapped(*args, **kwargs)

    for name, wrapper in (("_register_comm_hook", register), ("_register_builtin_comm_hook", register_builtin)):
        if hasattr(dist, name):
            wraps.wrap(dist, name, wrapper)


# torch's reducer never gives a hook back, so it has to be seen on its way in.
hook_registration = SharedWraps(_install)


def has_hook(reducer: Any) -> bool:
    """Ask a reducer that is about to be discarded: the only way is to register another hook."""
    register = dist._register_comm_hook
    try:
        getattr(register, "__wrapped__", register)(reducer, None, print)
    except RuntimeError as error:
        return "once" in str(error)
    return False


class SealedHook:
    """A hook that we did not see registered. Only the old reducer can call it, on that reducer's buckets."""

    def __init__(self, reducer: Any, group: Any) -> None:
        self.reducer, self._group = reducer, group
        self.buckets = reducer._get_zeros_like_grad_buckets()

    def __call__(self, _: Any, bucket: HookBucket) -> Any:
        if bucket.index() < len(self.buckets):
            native = self.buckets[bucket.index()]
            native.set_buffer(bucket.buffer())
            return self.reducer._run_comm_hook(native)
        # Parameters that the old reducer never had.
        return dist.all_reduce(bucket.buffer().div_(self._group.size()), group=self._group, async_op=True).get_future()
