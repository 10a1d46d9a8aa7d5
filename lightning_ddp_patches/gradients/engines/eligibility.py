"""Wrappers whose gradients we leave to torch."""

from __future__ import annotations

import sys
from typing import Any, Collection

from torch.nn.parallel import DistributedDataParallel

from ...releases.pytorch import TRACING_DEVICES, is_joining
from ...tensors.parameters import is_ordinary
from .comm_hooks import follows_reducer, hook_label, known_hook
from .construction import construction_of

# Attributes that are absent or false on a wrapper that we understand.
_FEATURES = {
    "mixed_precision": "DDP's own mixed_precision",
    "_delay_all_reduce_params": "delayed all-reduce",
    "_use_python_reducer": "the Python reducer",
    "_use_replicated_tensor_module": "replicated tensors",
    "buffer_hook": "a buffer communication hook",
}


def why_not_understood(ddp: Any, other_forwards: Collection[Any] = ()) -> str | None:
    """These can differ between the ranks of a sound job, so the ranks have to agree on the answer."""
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
    if not all(map(is_ordinary, construction_of(ddp).averaged.values())):
        return "a trainable parameter is a tensor subclass or is not dense"
    return None


def why_tied_to_torch(ddp: Any) -> str | None:
    """Stock needs these alike on every rank, so each can ask by itself, at any time."""
    for attribute, feature in _FEATURES.items():
        if getattr(ddp, attribute, None):
            return f"it uses {feature}"
    if is_joining(ddp):
        return "it is inside Join"
    if any(hasattr(each, "_in_backward_optimizers") for each in construction_of(ddp).averaged.values()):
        return "an optimizer runs inside backward"
    label = hook_label(ddp)
    # Without the hook in hand there is no telling what a wrapper hook wraps.
    if follows_reducer(label) or "Builtin" in label or ("wrapper_hook" in label and not known_hook(ddp)):
        return f"its communication hook ({label}) is tied to torch's reducer"
    return None
