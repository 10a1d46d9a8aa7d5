"""Named ranges for `torch.profiler`."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

RANGE_PREFIX = "lightning_ddp_patches::"
_NO_RANGE = contextlib.nullcontext()


def phase(name: str) -> Any:
    # A range costs tens of microseconds even when nothing records it.
    is_recording = torch.autograd._profiler_enabled()
    return torch.autograd.profiler.record_function(RANGE_PREFIX + name) if is_recording else _NO_RANGE
