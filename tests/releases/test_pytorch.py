"""What differs between releases of torch."""

import os

import pytest
import torch

from lightning_ddp_patches.releases import pytorch


@pytest.mark.parametrize(
    ("release", "variables", "times_out"),
    [
        ("1.7.1", {}, False),
        ("2.0.1", {}, False),
        ("2.0.1", {"NCCL_ASYNC_ERROR_HANDLING": "1"}, True),
        ("2.0.1", {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}, False),
        ("1.7.1", {"NCCL_BLOCKING_WAIT": "1"}, True),
        ("2.1.0", {}, True),
        ("2.1.0", {"NCCL_ASYNC_ERROR_HANDLING": "0"}, False),
        ("2.3.1", {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}, False),
        ("2.3.1", {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_BLOCKING_WAIT": "1"}, True),
    ],
)
def test_when_nccl_has_a_time_out(release, variables, times_out, monkeypatch):
    monkeypatch.setattr(torch, "__version__", release)
    for name in [name for name in os.environ if "NCCL" in name]:
        monkeypatch.delenv(name)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert pytorch.nccl_times_out() == times_out
