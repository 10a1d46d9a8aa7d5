"""Checksums of tensors."""

import math

import pytest
import torch
from harness.releases import TORCH

from lightning_ddp_patches.ranks.checksum import checksum, fold


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_checksums_see_one_element_and_order_but_not_the_kind_of_nan(dtype):
    values = torch.arange(1, 9).to(dtype)
    changed = torch.cat([values[:-1], values[-1:] * (1 + torch.finfo(dtype).eps)])
    nans = [torch.tensor([1, math.copysign(math.nan, sign)]).to(dtype) for sign in (1, -1)]
    # `fold` is the part that only a GPU takes.
    for summary in [checksum, *([lambda tensor: tuple(fold(tensor).tolist())] if TORCH >= (1, 8) else [])]:
        assert len({summary(values), summary(changed), summary(values[list(range(7, -1, -1))])}) == 3
        assert summary(nans[0]) == summary(nans[1])
