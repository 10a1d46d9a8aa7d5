"""A run that is right on stock ends on the same bits, and keeps what DDP gave it."""

import pytest
import torch
import torch.distributed as dist
from harness import hooks, programs
from harness.program import (
    WIDTH,
    assert_as_on_stock,
    assert_right,
    batch,
    build,
    fit,
    mismatch,
    module_for,
    naive,
    train,
    weights,
)
from harness.ranks import launch
from harness.releases import LIGHTNING
from torch import nn

from lightning_ddp_patches.patching.garbage import collection_paused


class WithBuffers(programs.Healthy):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH))


class WithRoundingHook(programs.Healthy):
    def prepare(self, wrapper):
        hooks.register(wrapper, None, hooks.rounding_hook)


class AccumulatingAsViews(programs.Accumulating):
    ddp = (("gradient_as_bucket_view", True),)


class AlternatingAndAccumulating(programs.AlternatingOptimizers):
    accumulate, steps = 2, 6

    def loss(self, x, run):
        return (self(x) - run.optimizer).pow(2).mean()


class ManualWithBuffers(WithBuffers):
    ddp = programs.FIND_UNUSED

    def step(self, x, optimizers, run):
        programs.descend(run, self(x).pow(2).mean(), optimizers[0])


class ToggledAccumulation(programs.Gan):
    ddp, steps = programs.FIND_UNUSED, 6

    def step(self, x, optimizers, run):
        for number, optimizer in enumerate(optimizers):
            with optimizer.toggle_model(sync_grad=run.index % 2 == 1):
                run.backward((self(x) - number).pow(2).mean())
                if run.index % 2:
                    optimizer.step()
                    optimizer.zero_grad()


class LocalSgd(programs.Program):
    """The ranks differ on purpose."""

    def step(self, x, optimizers, run):
        with run.no_sync():
            programs.descend(run, self(x).pow(2).mean(), optimizers[0])


class WithOddFrozenWeights(programs.Healthy):
    def __init__(self):
        super().__init__()
        self.codes = nn.Parameter(torch.arange(4), requires_grad=False)
        self.empty = nn.Parameter(torch.zeros(0), requires_grad=False)

    def prepare(self, wrapper):
        with getattr(torch, "inference_mode", torch.no_grad)():
            self.teacher = nn.Parameter(torch.ones(4), requires_grad=False)


class SparseOnEveryRank(programs.SparseEmbedding):
    def loss(self, x, run):
        return self(x + self.table(x.argmax(1) % 10)).pow(2).mean()


def needs(condition, program):
    return pytest.param(program, marks=pytest.mark.skipif(not condition, reason="not right on this stock release"))


@pytest.mark.parametrize(
    "program",
    [
        programs.Healthy,
        programs.Accumulating,
        programs.HarmlessFunction,
        programs.CollectiveInBackward,
        programs.Checkpointed,
        WithBuffers,
        WithRoundingHook,
        AccumulatingAsViews,
        SparseOnEveryRank,
        WithOddFrozenWeights,
        needs(LIGHTNING < (2, 0) and LIGHTNING[:2] != (1, 3), AlternatingAndAccumulating),
        needs(LIGHTNING >= (1, 1), ManualWithBuffers),
        needs(LIGHTNING >= (1, 2), ToggledAccumulation),
        needs(LIGHTNING >= (1, 2), LocalSgd),
    ],
)
def test_same_bits_and_same_keys(program):
    def state():
        with collection_paused():  # on Lightning 1.6 `state_dict` fails once the trainer has been collected
            return fit(program).state_dict()

    assert_as_on_stock(state)


def test_the_rounding_hook_leaves_its_mark():
    for rank in launch(lambda: mismatch(naive(WithRoundingHook), weights(train(WithRoundingHook)))):
        assert rank.value


def test_a_second_pass_through_the_wrapper_is_averaged_as_on_stock():
    def sharpness_aware():
        module = module_for(build(programs.Healthy))

        def on_train_batch_end(self, *_):
            self.trainer.model(None, 7).backward()
            self.trainer.optimizers[0].step()
            self.zero_grad()

        def forward(self, _, index):  # 2.x reaches this, earlier releases `training_step`
            return self.training_step(None, index)

        type(module).on_train_batch_end, type(module).forward = on_train_batch_end, forward
        return weights(fit(None, module))

    ranks = assert_as_on_stock(sharpness_aware)
    assert not mismatch(ranks[0].value, ranks[1].value, exact=True)


def test_gradients_are_views_of_the_buckets():
    class Views(AccumulatingAsViews):
        def prepare(self, wrapper):
            self.buckets = {}

            def hook(_, bucket):
                flat = hooks.buffer_of(bucket)
                self.buckets[flat.data_ptr()] = flat.data_ptr() + 4 * flat.numel()
                return hooks.logging_hook([], bucket)

            hooks.register(wrapper, None, hook)
            self.stem[0].weight.register_hook(lambda _: setattr(self, "seen", self.stem[0].weight.grad))

    def inside_a_bucket():
        model = train(Views)
        last = model.stem[0].weight.grad
        address = (model.seen if last is None else last).data_ptr()
        return any(start <= address < end for start, end in model.buckets.items())

    assert all(rank.value for rank in launch(inside_a_bucket))


def test_buffers_are_broadcast_at_each_forward():
    class Marked(programs.Healthy):
        def __init__(self):
            super().__init__()
            self.register_buffer("mark", torch.zeros(()))
            self.seen = []

        def loss(self, x, run):
            self.seen.append(self.mark.item())
            self.mark += 1 + 10 * run.rank
            return super().loss(x, run)

    assert [rank.value for rank in launch(lambda: train(Marked).seen)] == [[0, 1, 2, 3, 4]] * 2


def test_tensor_hooks_see_each_local_gradient_once_and_nothing_else():
    class Hooked(programs.LocalThenSynchronising):
        def __init__(self):
            super().__init__()
            self.seen = []
            for name, parameter in self.named_parameters():
                parameter.register_hook(lambda gradient, name=name: self.seen.append((name, gradient is None)))

    def both():
        reference = build(Hooked)
        naive(lambda: reference)
        return reference.seen, train(Hooked).seen

    for rank in launch(both):
        assert rank.value[0] == rank.value[1] != []


@pytest.mark.skipif(
    LIGHTNING < (1, 3) or (1, 8) <= LIGHTNING < (2, 0), reason="the list does not reach DDP on this release"
)
def test_ignored_parameters_stay_local():
    class Personal(programs.SharedCheckpoint):
        kept_local = ("head.2.weight",)

    def how(program):
        module = module_for(build(program))
        prefix = "module." if LIGHTNING < (1, 6, 1) else ""
        module._ddp_params_and_buffers_to_ignore = [f"{prefix}program.head.2.weight", "program.head.2.weight"]
        return fit(None, module).program

    first, second = assert_right(Personal, how)
    assert mismatch(first.value[1], second.value[1]) == ["head.2.weight"]


def saliency(model):
    """A backward that rank 0 runs for itself, and that leaves the gradients as they were."""
    if dist.get_rank() == 0:
        kept = [parameter.grad for parameter in model.parameters()]
        for parameter in model.parameters():
            parameter.grad = None
        model(batch(9)).sum().backward()
        for parameter, gradient in zip(model.parameters(), kept):
            parameter.grad = gradient


def test_a_backward_that_one_rank_runs_in_its_step_stays_local():
    class Curious(programs.Program):
        def step(self, x, optimizers, run):
            optimizers[0].zero_grad()
            run.backward(self(x).pow(2).mean(), optimizers[0])
            saliency(self)
            optimizers[0].step()

    assert_right(Curious)


@pytest.mark.skipif(LIGHTNING < (1, 4), reason="these hooks came in 1.4")
def test_a_backward_that_one_rank_runs_in_a_callback_stays_local():
    def how(program):
        module = module_for(build(program))
        for hook in ("on_after_backward", "on_train_batch_end"):
            setattr(type(module), hook, lambda self, *_: saliency(self.program))
        return fit(None, module).program

    assert_right(programs.Healthy, how)
    assert_right(programs.Gan, how)
