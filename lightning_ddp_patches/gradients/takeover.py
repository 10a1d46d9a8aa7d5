"""Taking a wrapper's gradients over from torch's reducer, and giving them back."""

from __future__ import annotations

import weakref
from typing import Any, Callable

import torch
import torch.distributed as dist

from .averager import Averager
from .buckets import Transport
from .comm_hooks import CommHook, SealedHook, follows_reducer, has_hook, hook_registration, known_hook, remember_hook
from .torch_versions import build_stock_reducer


class CannotTakeOver(Exception):
    pass


def _nothing(*_: Any) -> None:
    pass


class Takeover:
    """Sits in `ddp.reducer`, so `forward` runs unchanged and arms nothing. Pickling a wrapper drops it."""

    def __init__(self, ddp: Any, on_conflict: Callable[[str], None], fixed_set: bool = False) -> None:
        """`on_conflict` hears why, before something that needs torch's reducer brings that back."""
        hook = known_hook(ddp) or _sealed_hook(ddp)
        self.is_armed = False  # torch's reducer would average the next backward
        self.forward_was_local = False
        self.stock_finds_unused = ddp.find_unused_parameters
        self._wrapper, self._on_conflict = weakref.ref(ddp), on_conflict
        self._trainable = [parameter for parameter in ddp.module.parameters() if parameter.requires_grad]
        self._on_retire: list[Callable[[], None]] = [hook_registration.release]
        hook_registration.hold()
        if hook:
            remember_hook(self, hook)

        # These hold the only references to the old reducer, so its buckets and hooks go now.
        ddp.reducer = self
        if getattr(ddp, "logger", None) is not None:
            ddp.logger = _Logger(self, ddp.logger._get_ddp_logging_data())
        ddp.find_unused_parameters = False  # or `forward` joins its outputs in one autograd node

        self.averager = Averager(ddp, Transport(ddp.process_group, hook, ddp.gradient_as_bucket_view), fixed_set)
        self.is_active = True
        if hook and isinstance(hook.function, SealedHook):
            for bucket in hook.function.buckets:
                self.averager.layout.add([self.averager.roster.index_of[id(each)] for each in bucket.parameters()])

    @property
    def wrapper(self) -> Any:
        return self._wrapper()

    def when_retired(self, action: Callable[[], None]) -> None:
        self._on_retire.append(action)

    def retire(self) -> None:
        """Free everything. torch's reducer returns if the wrapper trains again: building it may communicate."""
        if not self.is_active:
            return
        self.is_active = False
        self._trainable += [self.averager.roster.parameters[index] for index in self.averager.ever_averaged]
        self.averager.close()
        del self.averager
        while self._on_retire:
            self._on_retire.pop()()
        if self.wrapper is None:
            self._trainable = []
        else:
            self.wrapper.find_unused_parameters = self.stock_finds_unused

    def give_up(self, reason: str) -> Any:
        """Bring torch's reducer back, and return it."""
        ddp = self.wrapper
        if ddp.reducer is not self:
            return ddp.reducer
        if self.is_active:
            self._on_conflict(reason)
        hook = known_hook(ddp)
        self.retire()
        # A parameter that is toggled off just now belongs in the reducer too.
        frozen = [parameter for parameter in self._trainable if not parameter.requires_grad]
        for parameter in frozen:
            parameter.requires_grad_(True)
        build_stock_reducer(ddp)
        for parameter in frozen:
            parameter.requires_grad_(False)
        if hook:
            dist._register_comm_hook(ddp.reducer, *hook)
        return ddp.reducer

    def accept_hook(self, hook: CommHook) -> Any:
        """Returns torch's reducer if the hook has to go there."""
        if not self.is_active or follows_reducer(hook.label):
            remembered = getattr(self.wrapper, "_comm_hooks", [])
            pending = [remembered.pop()] if remembered else []  # torch lists the hook before it registers it
            reducer = self.give_up(f"its communication hook ({hook.label}) is tied to torch's reducer")
            remembered.extend(pending)
            return reducer
        if self.averager.transport.hook:
            raise RuntimeError("A DistributedDataParallel wrapper takes only one communication hook.")
        self.averager.transport = self.averager.transport._replace(hook=hook)
        remember_hook(self, hook)
        return None

    # What `forward` and Lightning ask of a reducer.

    prepare_for_forward = save_thread_local_state = _nothing
    _check_reducer_finalized = _set_ddp_runtime_logging_sample_rate = _nothing

    def _rebuild_buckets(self) -> bool:
        if torch.is_grad_enabled():
            self.forward_was_local = not self.wrapper.require_backward_grad_sync
        return False

    def prepare_for_backward(self, outputs: Any) -> None:
        if self.is_active:
            self.is_armed = True
        else:
            self.give_up("").prepare_for_backward(outputs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(dist.Reducer, name):
            raise AttributeError(name)
        return getattr(self.give_up(_need(name)), name)


class _Logger:
    """Sits in `ddp.logger`, because torch's logger keeps the old reducer alive."""

    def __init__(self, takeover: Takeover, data: Any) -> None:
        self._takeover, self._data = takeover, data

    set_runtime_stats_and_log = set_error_and_log = _set_comm_hook_name = _nothing

    def _get_ddp_logging_data(self) -> Any:
        return self._data

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(dist.Logger, name):
            raise AttributeError(name)
        self._takeover.give_up(_need(name))
        return getattr(self._takeover.wrapper.logger, name)


def _need(method: str) -> str:
    if method in ("_set_forward_pass_work_handle", "_set_uneven_input_join"):
        return "it is inside Join"
    return "it uses static_graph=True" if method == "_set_static_graph" else f"{method} needs torch's reducer"


def _sealed_hook(ddp: Any) -> CommHook | None:
    if isinstance(ddp.reducer, Takeover) or not has_hook(ddp.reducer):
        return None
    if not hasattr(ddp.reducer, "_run_comm_hook"):
        raise CannotTakeOver("before torch 1.10 a communication hook has to be registered after patch_ddp")
    return CommHook(None, SealedHook(ddp.reducer, ddp.process_group))
