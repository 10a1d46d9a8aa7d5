"""Which parameters are averaged, and by which reducers. `test_contract.py` has the plain cases."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from harness import hooks, jobs, programs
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
    outcome,
    sgd,
    train,
    weights,
    with_ddp,
)
from harness.ranks import launch
from harness.releases import TORCH
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import prune

from lightning_ddp_patches import patch_ddp
from lightning_ddp_patches.gradients.reducer import Reducer
from lightning_ddp_patches.ranks.collectives import Ranks
from lightning_ddp_patches.releases.pytorch import collectives_issued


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
    assert "extras.shard.0.weight and 3 more" in message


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


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="it has no TorchScript")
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


@pytest.mark.parametrize("how", ["attribute", "method", "module"])
def test_every_way_to_unfreeze_is_noticed_and_autograd_is_restored(how):
    class Thaws(programs.Unfreezing):
        def loss(self, x, run):
            if run.index == 3 and how == "module":
                self.stem.requires_grad_()
            elif run.index == 3 and how == "method":
                self.stem[0].weight.requires_grad_()
            elif run.index == 3:
                self.stem[0].weight.requires_grad = True
            return programs.Healthy.loss(self, x, run)

    def restored(program):
        model = train(program)
        assert "__init__" not in vars(torch.autograd.function.BackwardCFunction)
        return model

    assert_right(Thaws, restored)


class TakingTurns(programs.Program):
    """Two networks that take turns under one optimizer."""

    ddp = programs.STRICT

    def loss(self, x, run):
        return (self.stem(x) if run.index % 2 else self.head(x)).pow(2).mean()


def test_two_networks_that_take_turns_under_one_optimizer():
    assert_right(TakingTurns)


@pytest.mark.skipif(TORCH < (2, 8), reason="it has no such option")
def test_a_wrapper_that_skips_the_buckets_of_unused_parameters():
    assert_right(with_ddp(programs.Unused, find_unused_parameters=True, skip_all_reduce_unused_params=True))


def test_skipping_it_leaves_stocks_faults_and_the_other_repairs():
    skipped = {"skip": "rebuild_buckets"}
    assert outcome(programs.Unused, **skipped) == outcome(programs.Gan, **skipped) == "unfinished reduction"
    assert outcome(programs.Unfreezing, **skipped) == "diverged"
    assert outcome(programs.CheckpointedGan, **skipped) == "right"


class WithATemperature(programs.Program):
    """As SAC's `log_alpha`, it is no parameter of the module."""

    ddp = programs.FIND_UNUSED

    def __init__(self):
        super().__init__()
        self.log_alpha = torch.zeros(1, requires_grad=True)

    def optimizers(self):
        return [sgd(self), torch.optim.SGD([self.log_alpha], 0.1)]

    def step(self, x, optimizers, run):
        programs.descend(run, self(x).pow(2).mean(), optimizers[0])
        programs.descend(run, (self.log_alpha * x.mean()).sum(), optimizers[1])


def test_a_tensor_that_only_an_optimizer_holds():
    def temperatures(**settings):
        def run():
            own = -0.1 * sum(batch(index).mean() for index in range(WithATemperature.steps))
            return train(WithATemperature).log_alpha.item(), own.item()

        return zip(*(rank.value for rank in launch(run, **settings)))

    trained, own = temperatures()
    assert trained == pytest.approx([sum(own) / 2] * 2, abs=1e-6)
    assert trained[0] == trained[1] != pytest.approx(own[0], abs=1e-3)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="it has no TorchScript")
def test_a_scripted_layer_that_is_unfrozen():
    class Scripted(programs.Unfreezing):
        def __init__(self):
            super().__init__()
            self.stem = torch.jit.script(self.stem)

        def loss(self, x, run):
            for parameter in self.stem.parameters():
                parameter.requires_grad_(run.index >= 2)
            return programs.Healthy.loss(self, x, run)

    assert outcome(Scripted, mode="off") == "diverged"
    assert_right(Scripted)


def last_step_of(program):
    """Return the numbers that the last step's reducers have averaged, and its counts of votes and of collectives."""

    class Counted(program):
        def step(self, x, optimizers, run):
            if run.index < self.steps - 1:
                return super().step(x, optimizers, run)
            end_reduction, highest, averaged, votes = Reducer.end_reduction, Ranks.highest, [], []
            Reducer.end_reduction = lambda reducer: averaged.extend(reducer.parameters) or end_reduction(reducer)
            Ranks.highest = lambda *args: votes.append(args) or highest(*args)
            before = collectives_issued()
            super().step(x, optimizers, run)
            self.counts = sum(map(torch.numel, averaged)), len(votes), collectives_issued() - before

    return launch(lambda: train(with_ddp(Counted, bucket_cap_mb=25)).counts)[0].value


@pytest.mark.skipif(TORCH < (1, 9), reason="its group does not count collectives")
def test_a_gan_sends_each_network_once_a_step():
    class Frugal(programs.Gan):
        def step(self, x, optimizers, run):
            fake = self.stem(x)
            self.update(run, self.score(fake.detach()).pow(2).mean(), optimizers[1])
            critic = nn.ModuleList([self.middle, self.head]).requires_grad_(False)
            self.update(run, self.score(fake).mean(), optimizers[0])
            critic.requires_grad_(True)

    size = sum(parameter.numel() for parameter in Frugal().parameters())
    assert last_step_of(Frugal) == (size, 2, 6)  # each backward has a vote, a bucket and a map of what was used


@pytest.mark.skipif(TORCH < (1, 9), reason="its group does not count collectives")
def test_a_backward_that_reaches_all_optimizers_keeps_one_reducer_and_has_no_vote():
    class MuonBesideAdam(programs.Gan):
        def step(self, x, optimizers, run):
            self.zero_grad()
            run.backward(self(x).pow(2).mean(), optimizers[0])
            for optimizer in optimizers:
                optimizer.step()

    assert last_step_of(MuonBesideAdam) == (sum(parameter.numel() for parameter in MuonBesideAdam().parameters()), 0, 1)


def test_a_gan_with_a_communication_hook_keeps_one_set_of_buckets():
    class Hooked(programs.Gan):
        def prepare(self, wrapper):
            self.log = []
            hooks.register(wrapper, self.log, hooks.logging_hook)

        def update(self, run, loss, optimizer):
            getattr(self, "log", []).clear()
            super().update(run, loss, optimizer)

    assert_right(Hooked)
    size = sum(parameter.numel() for parameter in Hooked().parameters())
    assert launch(lambda: sum(train(Hooked).log))[0].value >= size


@pytest.mark.parametrize("is_whole", [True, False])
def test_a_cast_between_the_wrapping_and_the_first_batch(is_whole):
    class Double(jobs.Job):
        def cast(self):
            (self.net if is_whole else self.net[2]).double()

        def configure_optimizers(self):
            if not dist.get_world_size() > 1:  # in the replay
                self.cast()
            return super().configure_optimizers()

        def on_train_start(self):
            self.cast()

        def loss(self, ids):
            hidden = self.net[:2](jobs.features(ids).to(self.net[0].weight.dtype))
            return (self.net[2](hidden.double()) - 1).pow(2).mean()

        def weights(self):
            return [number for parameter in self.net.parameters() for number in parameter.flatten().tolist()]

    jobs.assert_as_replay(Double, jobs.run(Double))


@pytest.mark.parametrize("hook", ["on_train_start", "on_train_batch_end"])
def test_a_copy_that_no_optimizer_holds_may_be_cast_on_one_rank(hook):
    class WithCopy(jobs.Job):
        def __init__(self):
            super().__init__()
            self.average = self.make_net()

        def options(self):
            return {"ddp": {"find_unused_parameters": True}}

    def cast(self, *_):
        if jobs.rank() == 0:
            self.average.double()

    job = jobs.variant(WithCopy, **{hook: cast})
    on, off = jobs.run(job, warns=True, group_timeout=10), jobs.run(job, mode="off")
    assert [each["weights"] for each in on] == [each["weights"] for each in off]
