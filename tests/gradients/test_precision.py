"""Mixed precision and torch.compile."""

import pytest
import pytorch_lightning as pl
import torch
from harness import programs
from harness.program import assert_right, build, fit, mismatch, module_for, naive, no_loss, weights
from harness.ranks import launch
from harness.releases import LIGHTNING, TORCH

USUAL_BUCKETS = ("bucket_cap_mb", 25)  # torch.compile rejects tiny ones
needs_compile = pytest.mark.skipif(TORCH < (2, 4), reason="torch.compile on every Python of the matrix")
needs_cpu_scaler = pytest.mark.skipif(TORCH < (2, 3), reason="GradScaler runs on the CPU from torch 2.3")


@pytest.mark.skipif(LIGHTNING < (1, 6), reason="no bf16 on the CPU")
def test_bf16_autocast():
    class Reference(programs.SharedCheckpoint):
        def loss(self, x, run):
            with torch.autocast("cpu", dtype=torch.bfloat16):
                return super().loss(x, run)

    precision = "bf16-mixed" if LIGHTNING >= (2, 0) else "bf16"

    def both():
        trained = weights(fit(programs.SharedCheckpoint, precision=precision).program)
        return mismatch(naive(Reference), trained), mismatch(naive(programs.SharedCheckpoint), trained)

    for rank in launch(both):
        assert rank.value[0] == []
        assert rank.value[1]  # it did run in bf16


def with_scaler(program):
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)

    class Scaled(pl.plugins.MixedPrecision):
        def forward_context(self):  # only the scaler is under test
            return torch.autocast("cpu", enabled=False)

    module = fit(program, plugins=[Scaled("16-mixed", "cpu", scaler)])
    assert scaler.get_scale() == 2.0
    return module.program


class SkipsOverflows(torch.optim.SGD):
    def step(self, closure=None):
        if all(each.grad is None or each.grad.isfinite().all() for each in self.param_groups[0]["params"]):
            super().step(closure)


class Overflows(programs.SharedCheckpoint):
    """Rank 1 overflows in step 1, and rank 0 has no loss in step 3."""

    def optimizers(self):
        return [SkipsOverflows(self.parameters(), lr=0.05, momentum=0.9)]

    def loss(self, x, run):
        if (run.index, run.rank) == (3, 0):
            return None
        return super().loss(x, run) * (float("inf") if (run.index, run.rank) == (1, 1) else 1)


@needs_cpu_scaler
def test_an_overflow_on_one_rank_is_skipped_by_all():
    assert_right(Overflows, with_scaler)


@needs_cpu_scaler
@pytest.mark.parametrize("bare", [False, True])
def test_the_same_under_manual_optimization(bare):
    class Manual(Overflows):
        def step(self, x, optimizers, run):
            loss = self.loss(x, run)
            loss = no_loss() if loss is None else loss
            optimizers[0].zero_grad()
            if bare and hasattr(run, "module"):
                run.module.trainer.precision_plugin.scaler.scale(loss).backward()
            else:
                run.backward(loss)
            optimizers[0].step()

    assert_right(Manual, with_scaler)


@needs_cpu_scaler
@pytest.mark.parametrize("skipper", ["scaler", "user"])
@pytest.mark.parametrize("first_by", ["hand", "manual_backward"])
def test_gradients_that_are_assigned_after_a_skipped_step(skipper, first_by):
    class Assigns(programs.Program):
        def optimizers(self):
            return [SkipsOverflows(self.parameters(), lr=0.05, momentum=0.9)]

        def step(self, x, optimizers, run):
            loss = self(x).pow(2).mean() * (float("inf") if run.index == 1 else 1)
            self.zero_grad()
            if not hasattr(run, "module") or (first_by == "manual_backward" and run.index == 1):
                run.backward(loss)
            else:
                scaled = run.module.trainer.precision_plugin.scaler.scale(loss)
                for parameter, gradient in zip(self.parameters(), torch.autograd.grad(scaled, self.parameters())):
                    parameter.grad = gradient
            if skipper == "user" and run.index == 1 and hasattr(run, "module"):
                run.module.trainer.precision_plugin.scaler.unscale_(optimizers[0].optimizer)
                run.module.trainer.precision_plugin.scaler.update()
            else:
                optimizers[0].step()

    assert_right(Assigns, with_scaler)


class Unfreezing(programs.Unfreezing):
    def loss(self, x, run):
        if run.index == 2:  # a flag that is computed cannot be compiled
            self.stem.requires_grad_(True)
        return programs.Healthy.loss(self, x, run)


@needs_compile
@pytest.mark.parametrize("program", [Unfreezing, programs.LocalThenSynchronising])
@pytest.mark.slow
def test_a_compiled_module(program):
    program = type("Compiled", (program,), {"ddp": (*program.ddp, USUAL_BUCKETS)})

    def how(program):
        compiled = torch.compile(module_for(build(program)), backend="aot_eager")
        trained = fit(None, compiled).program
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
        return trained

    assert_right(program, how, timeout=180)


@needs_compile
@pytest.mark.slow
def test_a_compiled_plain_wrapper():
    class Compiled(programs.Ppo):
        ddp = (*programs.FIND_UNUSED, USUAL_BUCKETS)

        def step(self, x, optimizers, run):
            if run.model is not self:
                run.model = torch.compile(run.model, backend="aot_eager")
            super().step(x, optimizers, run)

    assert_right(Compiled, timeout=180)
