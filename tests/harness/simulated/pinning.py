"""Pinned memory in name only. torch's reducer needs some to look for unused parameters."""

import functools
import warnings

import torch

from .memory import ON_THE_CPU

_libraries = []  # a library's kernels last as long as it does


def register():
    """The allocator for it can only be written in C++, so requests are answered before they reach one."""
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that kernels are overridden
        for name in ("empty.memory_format", "empty_strided"):
            stock = torch.library.get_kernel(f"aten::{name}", "CPU")
            library.impl(name, functools.partial(_allocate, stock), "CPU")
        library.impl("_pin_memory", lambda tensor, device=None: _as_pinned(tensor.clone()), "CPU")
        library.impl("is_pinned", lambda tensor, device=None: hasattr(tensor.untyped_storage(), "pinned"), "CPU")


def _allocate(stock, *args, pin_memory=False, **kwargs):
    tensor = stock.call_boxed(ON_THE_CPU, *args, **kwargs)
    return _as_pinned(tensor) if pin_memory else tensor


def _as_pinned(tensor):
    tensor.untyped_storage().pinned = True
    return tensor
