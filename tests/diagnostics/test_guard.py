"""The guard's check of the weights, in each mode."""

import math

import pytest
import torch
from harness import programs
from harness.program import build, fit, module_for, train, weights
from harness.ranks import attempt, launch, unwrapped


def drifts_at(step, steps=5):
    class Drifts(programs.Healthy):
        def loss(self, x, run):
            if (run.index, run.rank) == (step, self.ranks - 1):
                self.head[2].bias.data *= 1 + 2**-20
            return super().loss(x, run)

    Drifts.steps = steps
    return Drifts


@pytest.mark.parametrize(
    ("step", "steps", "when"),
    [(0, 5, "after step 1 "), (5, 14, "after step 12 "), (4, 5, "at the end of training, after step 5 ")],
)
def test_the_guard_warns_once_with_the_step_the_ranks_and_the_names(step, steps, when):
    first, second = launch(lambda: weights(train(drifts_at(step, steps))))
    (message,) = first.said("diverged")
    assert when in message
    assert "rank 0 differs from rank 1 in " in message
    assert "program.head.2.bias" in message
    assert not second.said("diverged")


def test_it_names_only_the_rank_that_differs():
    program = drifts_at(1)
    program.ranks = 3
    assert "rank 0 differs from rank 2 in" in launch(lambda: weights(train(program)), 3)[0].said("diverged")[0]


def test_a_rank_that_skips_an_optimizer_step_gets_the_warning_and_no_hang():
    class SkipsAStep(programs.Gan):
        def update(self, run, loss, optimizer):
            optimizer.zero_grad()
            run.backward(loss, optimizer)
            if (run.index, run.rank) != (1, 1):
                optimizer.step()

    assert launch(lambda: weights(train(SkipsAStep)))[0].said("diverged")


class FrozenDiffers(programs.Healthy):
    def __init__(self):
        super().__init__()
        self.stem.requires_grad_(False)

    def prepare(self, wrapper):
        self.stem[0].bias.data += torch.distributed.get_rank()


class NanEverywhere(programs.Healthy):
    def loss(self, x, run):
        self.head[2].bias.data.fill_(math.copysign(math.nan, run.rank - 0.5))
        return super().loss(x, run)


class BareLocalSgd(programs.Program):
    def step(self, x, optimizers, run):
        optimizers[0].zero_grad()
        with run.no_sync():
            run.bare_backward(self(x).pow(2).mean())
        optimizers[0].step()


@pytest.mark.parametrize("program", [FrozenDiffers, NanEverywhere, BareLocalSgd, programs.Accumulating])
def test_no_false_alarm(program):
    for rank in launch(lambda: weights(train(program)), mode="strict"):
        assert not rank.said("lightning_ddp_patches")


def test_strict_raises_on_rank_zero():
    assert "diverged after step 2 " in unwrapped(attempt(lambda: weights(train(drifts_at(1))), mode="strict")[0].error)


def test_audit_repairs_nothing_and_raises_at_the_first_divergence():
    class LateUnfreezing(programs.Unfreezing):
        steps = 9

        def loss(self, x, run):
            self.stem.requires_grad_(run.index >= 6)
            return programs.Healthy.loss(self, x, run)

    error = unwrapped(attempt(lambda: weights(train(LateUnfreezing)), mode="audit")[0].error)
    assert "diverged after step 7 " in error
    assert " in program.stem.0.weight, program.stem.0.bias, program.stem.2.weight, program.stem.2.bias." in error


def test_audit_passes_a_sound_run():
    assert not launch(lambda: weights(train(programs.Accumulating)), mode="audit")[0].said("lightning_ddp_patches")


def test_audit_sees_shared_memory():
    def shared():
        module = module_for(build(programs.Healthy)).share_memory()
        return weights(fit(None, module))

    assert "share their parameter memory" in attempt(shared, mode="audit")[0].error
