"""Which parameters are averaged: stock's, and others that every rank holds alike."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from harness import programs
from harness.program import (
    WIDTH,
    assert_as_on_stock,
    assert_right,
    batch,
    block,
    build,
    fit,
    module_for,
    no_loss,
    weights,
)
from harness.ranks import launch
from harness.releases import TORCH
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import prune

from lightning_ddp_patches import patch_ddp


class WithRoom(programs.Healthy):
    """What goes into `extras` comes first among the parameters, so it shifts the others' positions."""

    def __init__(self):
        nn.Module.__init__(self)
        self.extras = nn.ModuleDict()
        self.stem, self.middle, self.head = block(), block(), block(1)


def test_a_frozen_scorer_that_only_rank_zero_loads():
    class Scored(WithRoom):
        def prepare(self, wrapper):
            if dist.get_rank() == 0:
                self.extras["scorer"] = block().requires_grad_(False)  # with the shapes of `stem`

    def how(program):
        model = fit(program).program
        model.extras.clear()
        return model

    assert_right(Scored, how)


@pytest.mark.parametrize("hook", ["on_train_start", "on_train_batch_end"])
def test_a_classifier_shard_on_each_rank_stays_local_with_its_zero_bias(hook):
    class Sharded(WithRoom):
        def loss(self, x, run):
            return super().loss(self.extras["shard"](x) if self.extras else x, run)

    def add_shard(self, *_):
        if not self.program.extras:
            torch.manual_seed(dist.get_rank())
            shard = self.program.extras["shard"] = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH))
            nn.init.zeros_(shard[1].bias)
            self.trainer.optimizers[0].add_param_group({"params": list(shard.parameters())})

    def run():
        module = module_for(build(Sharded))
        setattr(type(module), hook, add_shard)
        return weights(fit(None, module))

    (message,) = assert_as_on_stock(run, may_warn=True)[0].said("stay local")
    assert "extras.shard.1.weight." in message


def test_a_latent_that_no_optimizer_of_the_trainers_holds_stays_local():
    class WithLatent(programs.Healthy):
        def loss(self, x, run):
            if run.index:
                self.seen = self.latent.grad.clone()
            self.latent = nn.Parameter(torch.zeros(WIDTH))
            return super().loss(x + self.latent, run)

    first, second = assert_as_on_stock(lambda: fit(WithLatent).program.seen)
    assert not torch.equal(first.value, second.value)


def test_a_module_that_one_rank_adds_before_patch_ddp():
    def run():
        wrapper = DistributedDataParallel(build(WithRoom))
        if dist.get_rank() == 0:
            wrapper.module.extras["own"] = block()
        patch_ddp(wrapper)(batch(0)).sum().backward()
        return wrapper.module.stem[0].weight.grad

    def unnoted():
        from lightning_ddp_patches import undo

        undo()  # without Lightning's patches nothing sees the wrapper built
        return run()

    for function in (run, unnoted):
        first, second = assert_as_on_stock(function)
        assert torch.equal(first.value, second.value)


def test_stocks_parameters_are_averaged_even_if_their_values_differ():
    class Perturbed(programs.Healthy):
        def prepare(self, wrapper):
            self.head[2].bias.data += dist.get_rank()

    assert_as_on_stock(lambda: weights(fit(Perturbed)), may_warn=True)


def test_a_frozen_weight_that_is_quantised_midway():
    class Quantised(programs.Healthy):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.randn(WIDTH), requires_grad=False)

        def loss(self, x, run):
            if run.index == 2:
                self.table.data = self.table.data.to(torch.int8)
                run.module.trainer.optimizers[0].add_param_group({"params": [torch.zeros(1, requires_grad=True)]})
            return super().loss(x, run)

    assert_as_on_stock(lambda: weights(fit(Quantised)))


class Replacing(programs.Program):
    """A new parameter in every step, which is trained with the rest."""

    steps, ddp = 12, programs.FIND_UNUSED

    def __init__(self):
        super().__init__()
        self.teacher, self.dropped = block().requires_grad_(False), []

    def optimizers(self):
        return [torch.optim.SGD([each for each in self.parameters() if each.requires_grad], lr=0.05)]

    def step(self, x, optimizers, run):
        if run.index == 1:
            self.dropped.append(weakref.ref(self.teacher[0].weight))
            del self.teacher
        self.points = nn.Parameter(getattr(self, "points", torch.ones(WIDTH)).detach().clone())
        self.dropped.append(weakref.ref(self.points))
        del optimizers[0].param_groups[1:]
        optimizers[0].state.clear()
        optimizers[0].add_param_group({"params": [self.points]})
        programs.descend(run, self(x * self.points).pow(2).mean(), optimizers[0])
        if run.index == self.steps - 1:
            gc.collect()
        self.alive = sum(each() is not None for each in self.dropped)


def test_replaced_parameters_are_averaged_and_the_old_ones_freed():
    assert_right(Replacing)
    alive = 2 if TORCH >= (2, 0) else 1  # there the wrapper itself holds the teacher
    assert [rank.value for rank in launch(lambda: fit(Replacing).program.alive)] == [alive] * 2


def test_a_frozen_scripted_module():
    class Scripted(programs.Healthy):
        def __init__(self):
            super().__init__()
            self.stem = torch.jit.script(self.stem.requires_grad_(False))

    assert_as_on_stock(lambda: weights(fit(Scripted)))


def test_a_frozen_layer_that_is_pruned_and_then_unfrozen():
    class Pruned(programs.Unfreezing):
        def loss(self, x, run):
            if run.index == 1:
                prune.l1_unstructured(self.stem[0], "weight", 0.5)
            return super().loss(x, run)

    assert_right(Pruned)


@pytest.mark.parametrize("backward", ["backward", "bare_backward"])
def test_one_rank_sits_out_the_first_step_of_an_unfrozen_layer(backward):
    class SitsOut(programs.OnlyUnfrozenLayerTrains):
        def step(self, x, optimizers, run):
            real = getattr(run, backward)
            sits_out = (run.index, run.rank) == (2, 1)
            run.backward = lambda loss, optimizer: real(no_loss() if sits_out else loss, optimizer)
            super().step(x, optimizers, run)

    assert_right(SitsOut)
