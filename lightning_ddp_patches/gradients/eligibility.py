"""Wrappers whose gradients we leave to torch."""

from __future__ import annotations

import sys
from typing import Any, Collection

from torch.nn.parallel import DistributedDataParallel

from .comm_hooks import follows_reducer, known_hook
from .graph import is_ordinary
from .torch_versions import is_joining

# Attributes that are absent or false on a wrapper that we understand.
_FEATURES = {
    "static_graph": "static_graph=True",
    "mixed_precision": "DDP's own mixed_precision",
    "_delay_all_reduce_params": "delayed all-reduce",
    "_use_python_reducer": "the Python reducer",
    "_use_replicated_tensor_module": "replicated tensors",
    "buffer_hook": "a buffer communication hook",
    "is_multi_device_module": "a module spread over several devices",
}


def hook_label(ddp: Any) -> str:
    """The name of the wrapper's communication hook, or nothing."""
    hook = known_hook(ddp)
    if hook:
        return hook.label
    return str(ddp._get_ddp_logging_data().get("comm_hook", "")) if hasattr(ddp, "_get_ddp_logging_data") else ""


def why_left_stock(ddp: Any, other_forwards: Collection[Any] = ()) -> str | None:
    if "forward" in vars(ddp) or type(ddp).forward not in (DistributedDataParallel.forward, *other_forwards):
        return f"{type(ddp).__name__} overrides forward"
    for attribute, feature in _FEATURES.items():
        if getattr(ddp, attribute, None):
            return f"it uses {feature}"
    if is_joining(ddp):
        return "it is inside Join"
    if len(ddp.device_ids or ()) > 1:
        return "it drives several devices from one process"
    if ddp.device_type not in ("cpu", "cuda"):
        return f"its parameters are on a {ddp.device_type} device"
    if getattr(getattr(sys.modules.get("torch._dynamo"), "config", None), "compiled_autograd", False):
        return "compiled autograd is on"
    for parameter in ddp.module.parameters():
        if hasattr(parameter, "_in_backward_optimizers"):
            return "an optimizer runs inside backward"
        if parameter.requires_grad and not is_ordinary(parameter):
            return "a trainable parameter is a tensor subclass or is not dense"
    label = hook_label(ddp)
    # Without the hook in hand there is no telling what a wrapper hook wraps.
    if follows_reducer(label) or "Builtin" in label or ("wrapper_hook" in label and not known_hook(ddp)):
        return f"its communication hook ({label}) is tied to torch's reducer"
    return None
