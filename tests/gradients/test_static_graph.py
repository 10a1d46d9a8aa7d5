"""Wrappers with `static_graph=True`."""

import pytest
import torch
from harness import programs
from harness.program import assert_as_on_stock, assert_right, batch, block, fit, outcome, weights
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
def test_set_after_patch_ddp():
    def gradients():
        torch.manual_seed(0)
        wrapper = patch_ddp(DistributedDataParallel(block()))
        wrapper._set_static_graph()
        for step in range(5):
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
def test_a_healthy_one_is_left_wholly_to_torch():
    class Looks(static(programs.Healthy)):
        def loss(self, x, run):
            self.engine_is_stock = type(torch.autograd.Variable._execution_engine) is torch._C._ImperativeEngine
            return super().loss(x, run)

    assert [rank.value for rank in launch(lambda: fit(Looks).program.engine_is_stock)] == [True, True]


@needs_the_argument
@pytest.mark.parametrize("base", [programs.Healthy, programs.SharedCheckpoint])
def test_a_rank_without_a_loss_needs_the_setting(base):
    class Skips(base):
        def loss(self, x, run):
            return None if (run.index, run.rank) == (3, 1) else super().loss(x, run)

    assert outcome(static(Skips)) in ("waits in vain", "None refused", "mispaired collectives")
    assert_right(static(Skips), enable="full_engine")
