"""Wrappers whose gradients we leave to torch."""

from __future__ import annotations

import sys
from typing import Any, Collection

from torch.nn.parallel import DistributedDataParallel

from ..releases.pytorch import TRACING_DEVICES, is_joining
from .parameters import is_ordinary
from .wrappers import hook_label, known_hook, parameters_in_reducer

# Attributes that are absent or false on a wrapper that we understand.
_FEATURES = {
    "mixed_precision": "DDP's own mixed_precision",
    "_delay_all_reduce_params": "delayed all-reduce",
    "_use_python_reducer": "the Python reducer",
    "_use_replicated_tensor_module": "replicated tensors",
    "buffer_hook": "a buffer communication hook",
    "require_manual_backward_finalization": "manual finalization of backward",
}
# Communication hooks that count the reducer's iterations, run the optimizer, or cannot be given to another reducer.
_TIED_HOOKS = ("powersgd", "localsgd", "hook_with_zero", "_hook_then_optimizer", "optim_in_backward", "builtin")


def why_not_understood(ddp: Any, other_forwards: Collection[Any] = ()) -> str | None:
    """Return why we cannot tell what the wrapper does. Ranks of a sound job can differ in this, so they must agree."""
    if "forward" in vars(ddp) or type(ddp).forward not in (DistributedDataParallel.forward, *other_forwards):
        return f"{type(ddp).__name__} overrides forward"
    if getattr(ddp, "is_multi_device_module", False):
        return "it uses a module spread over several devices"
    if len(ddp.device_ids or ()) > 1:
        return "it drives several devices from one process"
    if ddp.device_type in TRACING_DEVICES:
        return f"its parameters are on a {ddp.device_type} device"
    if getattr(getattr(sys.modules.get("torch._dynamo"), "config", None), "compiled_autograd", False):
        return "compiled autograd is on"
    if not all(map(is_ordinary, parameters_in_reducer(ddp).values())):
        return "a trainable parameter is a tensor subclass or is not dense"
    return None


def why_tied_to_torch(ddp: Any) -> str | None:
    """Return why the wrapper needs its reducer just as torch drives it. Stock needs this alike on every rank."""
    for attribute, feature in _FEATURES.items():
        if getattr(ddp, attribute, None):
            return f"it uses {feature}"
    if is_joining(ddp):
        return "it is inside Join"
    if any(hasattr(parameter, "_in_backward_optimizers") for parameter in parameters_in_reducer(ddp).values()):
        return "an optimizer runs inside backward"
    label = hook_label(ddp)
    # Without the hook in hand there is no telling what a wrapper hook wraps.
    if any(mark in label.lower() for mark in _TIED_HOOKS) or ("wrapper_hook" in label and not known_hook(ddp)):
        return f"its communication hook ({label}) is tied to torch's reducer"
    return None
