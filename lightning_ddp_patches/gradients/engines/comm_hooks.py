"""DDP communication hooks: finding a wrapper's hook, and calling it as torch's reducer would."""

from __future__ import annotations

import inspect
import itertools
import weakref
from typing import Any, Callable, NamedTuple

import torch
import torch.distributed as dist

from ...patching.wrapping import Wraps
from ...releases.pytorch import OLD_BUCKET_METHODS, listed_hooks, logged_hook_name

# These count the reducer's iterations, or run the optimizer.
_LIFE_CYCLE_MARKS = ("powersgd", "localsgd", "hook_with_zero", "_hook_then_optimizer", "optim_in_backward")


class HookBucket:
    """The interface of `torch.distributed.GradBucket`, which Python cannot construct."""

    def __init__(self, index: int, flat: torch.Tensor, parameters: list[torch.Tensor], last: bool) -> None:
        self._index, self._flat, self._parameters, self._last = index, flat, parameters, last

    def index(self) -> int:
        return self._index

    def buffer(self) -> torch.Tensor:
        return self._flat

    def set_buffer(self, buffer: torch.Tensor) -> None:
        self._flat = buffer

    def parameters(self) -> list[torch.Tensor]:
        return list(self._parameters)

    def gradients(self) -> list[torch.Tensor]:
        if self._flat.is_sparse:
            return [self._flat]
        return [piece.view(shape) for piece, shape in zip(self._flat.split(self.get_lengths()), self.get_sizes_list())]

    def is_last(self) -> bool:
        return self._last

    def get_tensors(self) -> list[torch.Tensor]:
        return [self._flat]

    def get_sizes_list(self) -> list[list[int]]:
        return [[*each.shape, *[2] * each.is_complex()] for each in self._parameters]

    def get_lengths(self) -> list[int]:
        return [each.numel() * (1 + each.is_complex()) for each in self._parameters]

    def get_offsets(self) -> list[int]:
        return [0, *itertools.accumulate(self.get_lengths())][:-1]


for _old_name, _name in OLD_BUCKET_METHODS.items():
    setattr(HookBucket, _old_name, getattr(HookBucket, _name))


class CommHook(NamedTuple):
    state: Any
    function: Callable[[Any, Any], Any]

    def run(self, bucket: HookBucket) -> Any:
        future = self.function(self.state, bucket)
        if not hasattr(future, "wait"):
            raise RuntimeError(
                f"DDP communication hook's callback must return a torch.futures.Future object, but got {type(future)}"
            )
        return future

    @property
    def label(self) -> str:
        return f"{getattr(self.function, '__qualname__', '')} with a {type(self.state).__name__}"


class SealedHook:
    """A hook that we did not see registered. Only the old reducer can call it, on a bucket of torch's own."""

    def __init__(self, reducer: Any, buckets: list[Any]) -> None:
        self._reducer, self.buckets = reducer, buckets

    def __call__(self, _: Any, bucket: HookBucket) -> Any:
        native = self.buckets[min(bucket.index(), len(self.buckets) - 1)]
        native.set_buffer(bucket.buffer())
        return self._reducer._run_comm_hook(native)


_registered: weakref.WeakKeyDictionary[Any, CommHook] = weakref.WeakKeyDictionary()  # by reducer


def known_hook(ddp: Any) -> CommHook | None:
    for function, state in listed_hooks(ddp):
        return CommHook(state, function)
    return _registered.get(ddp.reducer)


def remember_hook(reducer: Any, hook: CommHook) -> None:
    _registered[reducer] = hook


def hook_label(ddp: Any) -> str:
    """The name of the wrapper's communication hook, or nothing."""
    hook = known_hook(ddp)
    return hook.label if hook and not isinstance(hook.function, SealedHook) else logged_hook_name(ddp)


def follows_reducer(label: str) -> bool:
    return any(mark in label.lower() for mark in _LIFE_CYCLE_MARKS)


def has_hook(reducer: Any) -> bool:
    """Ask a reducer that is about to be discarded: the only way is to register another hook."""
    register = dist._register_comm_hook
    try:
        inspect.unwrap(register)(reducer, None, print)
    except RuntimeError as error:
        return "once" in str(error)
    return False


def watch_registrations(wraps: Wraps) -> None:
    """torch's reducer never gives a hook back, so it has to be seen on its way in."""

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
            args = (args[0].hand_back("it has a built-in communication hook"), *args[1:])
        wrapped(*args, **kwargs)

    for name, wrapper in (("_register_comm_hook", register), ("_register_builtin_comm_hook", register_builtin)):
        if hasattr(dist, name):
            wraps.wrap(dist, name, wrapper)
