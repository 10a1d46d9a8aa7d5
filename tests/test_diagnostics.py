"""The divergence guard, audit and strict modes, and the reports on parameters."""

import contextlib
import io
import math
import pickle

import pytest
import pytorch_lightning as pl
import torch
from harness import programs
from harness.program import build, fit, module_for, sgd, train, weights
from harness.ranks import attempt, launch
from harness.releases import TORCH, quiet

from lightning_ddp_patches import ParameterReport
from lightning_ddp_patches.tensors.checksum import checksum, fold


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


def test_strict_raises_on_every_rank():
    for rank in attempt(lambda: weights(train(drifts_at(1))), mode="strict"):
        assert "diverged after step 2 " in rank.error


def test_audit_repairs_nothing_and_raises_at_the_first_divergence():
    class LateUnfreezing(programs.Unfreezing):
        steps = 9

        def loss(self, x, run):
            self.stem.requires_grad_(run.index >= 6)
            return programs.Healthy.loss(self, x, run)

    for rank in attempt(lambda: weights(train(LateUnfreezing)), mode="audit"):
        assert "diverged after step 7 " in rank.error
        assert (
            " in program.stem.0.weight, program.stem.0.bias, program.stem.2.weight, program.stem.2.bias." in rank.error
        )


def test_audit_passes_a_sound_run():
    assert not launch(lambda: weights(train(programs.Accumulating)), mode="audit")[0].said("lightning_ddp_patches")


def test_audit_sees_shared_memory():
    def shared():
        module = module_for(build(programs.Healthy)).share_memory()
        return weights(fit(None, module))

    assert "share their parameter memory" in attempt(shared, mode="audit")[0].error


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_checksums_see_one_element_and_order_but_not_the_kind_of_nan(dtype):
    values = torch.arange(1, 9).to(dtype)
    changed = torch.cat([values[:-1], values[-1:] * (1 + torch.finfo(dtype).eps)])
    nans = [torch.tensor([1, math.copysign(math.nan, sign)]).to(dtype) for sign in (1, -1)]
    # `fold` is the part that only a GPU takes.
    for summary in [checksum, *([lambda tensor: tuple(fold(tensor).tolist())] if TORCH >= (1, 8) else [])]:
        assert len({summary(values), summary(changed), summary(values[list(range(7, -1, -1))])}) == 3
        assert summary(nans[0]) == summary(nans[1])


def test_unused_parameters_are_named_once_where_stock_would_raise():
    first, second = launch(lambda: weights(fit(programs.Unused, max_epochs=2)))
    (message,) = first.said("no gradient")
    assert "program.middle.0.weight, program.middle.0.bias, program.middle.2.weight, program.middle.2.bias." in message
    assert not second.said("no gradient")


@pytest.mark.parametrize(
    "program", [programs.LayerDrop, type("Tolerated", (programs.Unused,), {"ddp": programs.FIND_UNUSED})]
)
def test_but_not_if_some_rank_uses_them_or_stock_allows_it(program):
    assert not launch(lambda: weights(train(program)), program.ranks)[0].said("no gradient")


class Reported(programs.Program):
    ddp = programs.STRICT

    def __init__(self):
        super().__init__()
        self.spare = torch.nn.Linear(1, 1)

    def optimizers(self):
        return [sgd(self.stem, self.middle, self.spare)]

    def loss(self, x, run):
        self.stem[0].bias.data += run.rank
        hidden = self.stem(x)
        return self.head(self.middle(hidden) if run.index == run.rank else hidden).pow(2).mean()


def test_the_parameter_report():
    def report():
        callback, printed = ParameterReport(), io.StringIO()
        with contextlib.redirect_stdout(printed):
            fit(Reported, callbacks=[callback])
        return {row.pop("name"): row for row in callback.rows}, printed.getvalue()

    first, second = launch(report)
    rows, printed = first.value
    columns = ("optimizers", "steps_with_gradient", "moved", "ranks_agree")
    assert {
        name: [rows[f"program.{name}"][key] for key in columns]
        for name in ("stem.0.bias", "middle.0.bias", "head.0.bias", "spare.bias")
    } == {
        "stem.0.bias": [["0:SGD"], 5, True, False],
        "middle.0.bias": [["0:SGD"], 2, True, True],
        "head.0.bias": [[], 5, False, True],
        "spare.bias": [["0:SGD"], 0, False, True],
    }
    assert ["program.stem.0", "0:SGD", "5", "of", "5", "yes", "partly"] in [
        line.split() for line in printed.splitlines()
    ]
    headline = printed.splitlines()[0]
    for fault in ("differ between the ranks (program.stem.0.bias", "in no optimizer", "never got a gradient"):
        assert fault in headline
    assert second.value[1] == ""
    assert not first.said("no gradient")


def test_the_report_on_one_device():
    def report():
        module, callback = module_for(build(programs.Unused)), ParameterReport()
        type(module).training_step = lambda self, _, index: self.program.loss(torch.ones(1, 16), None)
        pl.Trainer(max_epochs=1, callbacks=[callback], **quiet()).fit(module)
        return {(row["steps_with_gradient"], row["moved"], row["ranks_agree"]) for row in callback.rows}

    assert launch(report, 1)[0].value == {(5, True, None), (0, False, None)}


def test_the_rows_come_back_from_spawned_ranks():
    callback = ParameterReport()
    launch(lambda: weights(fit(programs.Healthy, callbacks=[pickle.loads(pickle.dumps(callback))])))
    assert [row["steps_with_gradient"] for row in callback.rows] == [5] * 12
