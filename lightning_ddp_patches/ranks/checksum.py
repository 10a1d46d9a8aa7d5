"""A number that changes when any bit of a tensor does, and is the same for all kinds of NaN."""

from __future__ import annotations

import ctypes
import math
import zlib

import torch

from ..releases.pytorch import CAN_VIEW_AS_INTEGERS, TRACING_DEVICES

_CHUNK = 1 << 22  # elements, which bounds the temporary memory
_DTYPES = (
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
)
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def has_checksum(tensor: torch.Tensor) -> bool:
    """Return True if `checksum` can read the tensor. A frozen model or a batch may hold any kind."""
    if "Uninitialized" in type(tensor).__name__ or type(tensor.data) is not torch.Tensor:
        return False
    is_exotic = tensor.is_quantized or getattr(tensor, "is_nested", False) or tensor.device.type in TRACING_DEVICES
    return not is_exotic and tensor.layout == torch.strided and tensor.dtype in _DTYPES and not _is_freed(tensor)


def _is_freed(tensor: torch.Tensor) -> bool:
    """Return True after `storage().resize_(0)`, as offloading does. Reading such a tensor can crash the process."""
    storage = tensor.untyped_storage() if hasattr(tensor, "untyped_storage") else tensor.storage()
    return bool(tensor.numel()) and not storage.size()


def checksum(tensor: torch.Tensor) -> int:
    values = tensor.detach().rename(None) if any(getattr(tensor, "names", ())) else tensor.detach()
    values = values.resolve_conj().resolve_neg() if hasattr(values, "resolve_conj") else values
    values = values.to_dense() if values.is_sparse else values
    values = torch.view_as_real(values) if values.is_complex() else values
    total = 0
    for chunk in values.reshape(-1).split(_CHUNK):
        if chunk.device.type != "cpu" and CAN_VIEW_AS_INTEGERS:
            chunk = fold(chunk)
        elif chunk.numel() and math.isnan(chunk.sum()):
            chunk = _with_one_nan(chunk)
        chunk = chunk.cpu().contiguous()
        memory = (ctypes.c_char * (chunk.numel() * chunk.element_size())).from_address(chunk.data_ptr())
        total = zlib.crc32(memory, total) if chunk.numel() else total
    return total


def fold(chunk: torch.Tensor) -> torch.Tensor:
    """Shrink a chunk where it is, so that a model need not be copied off its GPU. Integer sums are exact."""
    bits = _with_one_nan(chunk).view(_INTEGERS[chunk.element_size()]).long()
    odd_weights = torch.arange(1, 2 * len(bits) + 1, 2, device=chunk.device)
    return torch.stack([bits.sum(), (bits * odd_weights).sum()])


def _with_one_nan(chunk: torch.Tensor) -> torch.Tensor:
    return chunk.masked_fill(chunk != chunk, math.nan) if chunk.is_floating_point() else chunk
