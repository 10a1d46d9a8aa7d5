"""Wrappers with `static_graph=True`, and buffers that two forwards share."""

import pytest
import torch
from harness import programs
from harness.program import assert_as_on_stock, assert_right, batch, block, fit, weights
from harness.ranks import attempt, launch
from harness.releases import TORCH
from torch.nn.parallel import DistributedDataParallel

from lightning_ddp_patches import patch_ddp

needs_the_argument = pytest.mark.skipif(TORCH < (1, 11), reason="static_graph= came in torch 1.11")


def static(program):
    return type(program.__name__, (program,), {"ddp": (("static_graph", True), ("find_unused_parameters", False))})


@needs_the_argument
@pytest.mark.parametrize("program", [programs.Healthy, programs.Unused, programs.SharedCheckpoint])
def test_what_is_right_on_stock_keeps_its_bits(program):
    assert_as_on_stock(lambda: weights(fit(static(program))))


@needs_the_argument
@pytest.mark.parametrize("program", [programs.Gan, programs.Accumulating, programs.Ppo])
def test_what_is_not_is_repaired(program):
    assert_right(static(program))


@pytest.mark.skipif(TORCH < (1, 9), reason="it has no static graph")
def test_set_after_patch_ddp_and_kept_when_torchs_reducer_returns():
    def gradients():
        torch.manual_seed(0)
        wrapper = patch_ddp(DistributedDataParallel(block()))
        wrapper._set_static_graph()
        for step in range(5):
            if step == 2 and hasattr(wrapper.reducer, "driven"):
                wrapper.reducer.driven.uninstall()
                wrapper.reducer.hand_back("the test asks for it")
            wrapper(batch(step)).sum().backward()
        return [each.grad for each in wrapper.parameters()]

    assert_as_on_stock(gradients)
    assert_as_on_stock(gradients, enable="full_engine")


@pytest.mark.skipif(TORCH < (1, 9), reason="it has no static graph")
def test_set_in_the_middle_of_training_is_refused_as_on_stock():
    def train():
        wrapper = patch_ddp(DistributedDataParallel(block()))
        for step in range(3):
            wrapper(batch(step)).sum().backward()
        wrapper._set_static_graph()

    for mode in ("off", "on"):
        assert "before training loop starts" in attempt(train, mode=mode)[0].error


@needs_the_argument
@pytest.mark.parametrize("base", [programs.Healthy, programs.Unused, programs.SharedCheckpoint])
@pytest.mark.parametrize("first_skip", [0, 1, 3])
def test_a_rank_without_a_loss(base, first_skip):
    class Skips(base):
        steps = 6

        def loss(self, x, run):
            return None if run.rank == 1 and run.index in (first_skip, 4) else super().loss(x, run)

    assert_right(static(Skips))


def test_two_forwards_before_a_backward_with_the_buffers_still_broadcast():
    def gradient(is_distributed):
        torch.manual_seed(0)
        model = torch.nn.Sequential(block(), torch.nn.BatchNorm1d(16).eval())
        wrapper = patch_ddp(DistributedDataParallel(model)) if is_distributed else model
        model[1].running_mean.fill_(1 + torch.distributed.get_rank() * is_distributed)
        (wrapper(batch(0)) * wrapper(batch(1))).sum().backward()
        return model[1].weight.grad, model[1].running_mean[0].item()

    alone = sum(rank.value[0] for rank in launch(lambda: gradient(False))) / 2
    for rank in launch(lambda: gradient(True)):
        assert torch.allclose(rank.value[0], alone, atol=1e-6)
        assert rank.value[1] == 1
    assert TORCH >= (2, 1) or "modified by an inplace operation" in attempt(lambda: gradient(True), mode="off")[0].error
