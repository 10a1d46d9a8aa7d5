"""Which calls of `manual_backward` are averaged. `test_contract.py` has the plain cases."""

import pytest
import torch
from harness import programs
from harness.program import (
    Program,
    assert_as_on_stock,
    outcome,
    train,
    weights,
)
from harness.releases import TORCH


def test_skipping_it_leaves_stocks_fault_and_automatic_optimization_repaired():
    assert outcome(programs.CheckpointedGan, skip="manual_backward") == "marked twice"
    assert outcome(programs.SharedCheckpoint, skip="manual_backward") == "right"


@pytest.mark.skipif(TORCH < (1, 8), reason="inputs= came in torch 1.8")
@pytest.mark.parametrize("by_freezing", [False, True])
@pytest.mark.parametrize("turns", [(2, 3), (0, 2)])
def test_an_inner_loop_on_a_latent(turns, by_freezing):
    class Inverts(Program):
        steps, ddp = 7, programs.STRICT

        def step(self, x, optimizers, run):
            latent = x.clone().requires_grad_()
            self.requires_grad_(not by_freezing)
            for _ in range(turns[run.rank]):
                run.backward(self(latent).pow(2).mean(), optimizers[0], **({} if by_freezing else {"inputs": [latent]}))
                latent.data, latent.grad = latent.data - latent.grad, None
            self.requires_grad_(True)
            programs.descend(run, self(latent.detach()).pow(2).mean(), optimizers[0])

    assert_as_on_stock(lambda: weights(train(Inverts)))


def test_a_loss_of_a_ranks_own_that_happens_to_be_zero_is_no_placeholder():
    class Hinged(Program):
        ddp = programs.STRICT

        def step(self, x, optimizers, run):
            run.backward(torch.relu(torch.tensor(run.rank - 0.5, requires_grad=True)), optimizers[0])
            programs.descend(run, self(x).pow(2).mean(), optimizers[0])

    assert_as_on_stock(lambda: weights(train(Hinged)))
