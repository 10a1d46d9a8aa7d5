"""Gradients that Lightning's backward did not make are averaged once there is proof that they part the ranks."""

import pytest
import torch
import torch.distributed as dist
from harness import programs
from harness.program import (
    Program,
    assert_as_on_stock,
    assert_right,
    build,
    fit,
    mismatch,
    module_for,
    naive,
    sgd,
    train,
    weights,
)
from harness.ranks import launch
from harness.releases import LIGHTNING


@pytest.mark.parametrize("name", ["BareBackward", "GradientsAssignedByHand"])
def test_one_warning_names_both_remedies(name):
    first, second = assert_right(getattr(programs, name))
    (message,) = first.said("lightning_ddp_patches")
    assert "self.manual_backward(loss)" in message and "no_sync()" in message
    assert not second.said("lightning_ddp_patches")


class Bare(Program):
    def step(self, x, optimizers, run):
        optimizers[0].zero_grad()
        run.bare_backward(self(x).pow(2).mean())
        optimizers[0].step()


def test_with_sgd_the_result_is_that_of_averaging_from_the_start():
    for rank in launch(lambda: mismatch(naive(programs.Healthy), weights(train(Bare)))):
        assert rank.value == []


def test_a_warm_up_that_starts_at_a_rate_of_zero():
    class WarmsUp(Bare):
        steps = 7

        def optimizers(self):
            return [torch.optim.SGD(self.parameters(), lr=0.0)]

        def step(self, x, optimizers, run):
            optimizers[0].param_groups[0]["lr"] = 0.05 * (run.index >= 3)
            super().step(x, optimizers, run)

    assert_right(WarmsUp)


@pytest.mark.skipif(LIGHTNING < (1, 4), reason="its on_after_backward comes at other moments")
def test_a_second_backward_in_on_after_backward():
    class Both(programs.Healthy):
        def loss(self, x, run):
            return super().loss(x, run) + super().loss(-x, run)

    class Attacked(programs.Healthy):
        def loss(self, x, run):
            self.adversarial = -x
            return super().loss(x, run)

    def differences():
        module = module_for(build(Attacked))
        type(module).on_after_backward = lambda self: self.program(self.program.adversarial).pow(2).mean().backward()
        return mismatch(naive(Both), weights(fit(None, module).program))

    assert launch(differences, mode="off")[0].value
    assert [rank.value for rank in launch(differences)] == [[], []]


def test_an_inner_loop_of_first_order_maml_stays_local():
    class Maml(Program):
        def optimizers(self):
            return [sgd(self), torch.optim.SGD(self.parameters(), 0.1)]

        def step(self, x, optimizers, run):
            start = weights(self)
            self.zero_grad()
            run.bare_backward(self(x).pow(2).mean())
            optimizers[1].step()
            self.zero_grad()
            run.backward(self(-x).pow(2).mean(), optimizers[0])
            self.load_state_dict(start)
            optimizers[0].step()

    assert_as_on_stock(lambda: weights(train(Maml)))


def test_gradients_that_the_user_averages_are_not_averaged_again():
    class ByHand(Program):
        ranks = 3  # where a second average would change last bits

        def step(self, x, optimizers, run):
            optimizers[0].zero_grad()
            self(x).pow(2).mean().backward()
            for parameter in self.parameters():
                dist.all_reduce(parameter.grad.div_(3))
            optimizers[0].step()

    assert_as_on_stock(lambda: weights(train(ByHand)), 3)


def test_gradients_that_are_written_into_the_same_tensors_in_every_step():
    class InPlace(Program):
        def step(self, x, optimizers, run):
            parameters = list(self.parameters())
            for parameter, gradient in zip(parameters, torch.autograd.grad(self(x).pow(2).mean(), parameters)):
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                parameter.grad.data.copy_(gradient)
            optimizers[0].step()

    for rank in launch(lambda: mismatch(naive(programs.Healthy), weights(train(InPlace)))):
        assert rank.value == []
