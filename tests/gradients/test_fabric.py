"""Programs under Lightning Fabric, against the naive reference."""

import importlib
import importlib.util
import io
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from harness import programs
from harness.program import WIDTH, assert_as_on_stock, assert_right, batch, build, judge, mismatch, naive, weights
from harness.ranks import attempt, launch, unwrapped
from harness.releases import LIGHTNING
from harness.verdicts import log_to
from torch import nn

from lightning_ddp_patches import patch_ddp
from lightning_ddp_patches.selftest.trainers import announce_rank

pytestmark = pytest.mark.skipif(LIGHTNING < (1, 9), reason="it has no Fabric")


def launched(package="lightning_fabric", strategy="ddp"):
    announce_rank(pl, dist.get_world_size())
    fabric = importlib.import_module(package).Fabric(
        accelerator="cpu", strategy=strategy, devices=dist.get_world_size()
    )
    fabric.launch()
    return fabric


def by_fabric(program, package="lightning_fabric", patch=lambda wrapper: wrapper):
    fabric, model = launched(package), build(program)
    wrapper, *optimizers = fabric.setup(model, *model.optimizers())
    wrapper = patch(wrapper)
    for index in range(model.steps):
        run = SimpleNamespace(rank=dist.get_rank(), index=index, model=wrapper)
        run.no_sync = lambda: fabric.no_backward_sync(wrapper)
        run.backward = run.bare_backward = lambda loss, optimizer=None: fabric.backward(loss)
        model.step(batch(index), optimizers, run)
    return model


class Unused(programs.PlainHealthy):
    def forward(self, x):
        return self.head(self.stem(x))


class LayerDrop(programs.PlainHealthy):
    def forward(self, x, keeps):
        return self.head(self.middle(self.stem(x)) if keeps else self.stem(x))

    def step(self, x, optimizers, run):
        programs.descend(run, run.model(x, (run.index + run.rank) % 2).pow(2).mean(), optimizers[0])


class Unfreezing(programs.PlainHealthy):
    def __init__(self):
        super().__init__()
        self.stem.requires_grad_(False)

    def step(self, x, optimizers, run):
        self.stem.requires_grad_(run.index >= 2)
        super().step(x, optimizers, run)


class SharedCheckpoint(programs.PlainHealthy):
    def forward(self, x):
        return self.head(programs.checkpoint(self.middle, programs.checkpoint(self.middle, self.stem(x))))


@pytest.mark.parametrize(
    ("program", "fault"),
    [
        (programs.Sac, "unfinished reduction"),
        (Unused, "unfinished reduction"),
        (LayerDrop, "unfinished reduction"),
        (Unfreezing, "diverged"),
        (SharedCheckpoint, "marked twice"),
    ],
)
def test_a_fault_is_repaired(program, fault):
    skipped = attempt(lambda: (naive(program), weights(by_fabric(program))), group_timeout=4, skip="fabric")
    assert judge(skipped) == fault
    assert_right(program, by_fabric)


@pytest.mark.skipif(not importlib.util.find_spec("lightning"), reason="needs the lightning package")
def test_in_the_lightning_package():
    assert_right(programs.Sac, lambda program: by_fabric(program, "lightning.fabric"))


class Accumulating(programs.PlainHealthy):
    def step(self, x, optimizers, run):
        optimizers[0].zero_grad()
        with run.no_sync():
            run.backward(run.model(x).pow(2).mean())
        run.backward(run.model(-x).pow(2).mean())
        optimizers[0].step()


class WithAPrivateBackward(programs.PlainHealthy):
    def step(self, x, optimizers, run):
        if run.rank == 0:
            self(x).sum().backward()
        super().step(x, optimizers, run)


@pytest.mark.parametrize("program", [programs.PlainHealthy, Accumulating, WithAPrivateBackward])
def test_a_healthy_job_ends_on_stocks_bits(program):
    assert_as_on_stock(lambda: weights(by_fabric(program)))


def test_a_gan_of_two_wrappers_whose_critic_has_batch_norm_and_two_forwards():
    def trained(is_distributed):
        torch.manual_seed(0)
        generator, critic = nn.Linear(WIDTH, WIDTH), nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, 1))
        both = nn.ModuleList([generator, critic])
        optimizers = [torch.optim.SGD(network.parameters(), 0.1) for network in both]
        if is_distributed:
            fabric = launched()
            generator, critic = map(fabric.setup_module, both)

        def descend(loss, optimizer):
            optimizer.zero_grad()
            loss.backward()
            for parameter in () if is_distributed else optimizer.param_groups[0]["params"]:
                dist.all_reduce(parameter.grad.div_(2))
            optimizer.step()

        for x in map(batch, range(4)):
            fake = generator(x.flip(1))
            descend((critic(x) - 1).pow(2).mean() + critic(fake.detach()).pow(2).mean(), optimizers[1])
            descend((critic(fake) - 1).pow(2).mean(), optimizers[0])
        return weights(both)

    assert judge(launch(lambda: (trained(False), trained(True)))) == "right"


class AroundTheWrapper(programs.PlainHealthy):
    steps = 8

    def step(self, x, optimizers, run):
        programs.descend(run, self(x).pow(2).mean(), optimizers[0])
        torch.distributed.barrier()  # or rank 0 may be done before the other's checksums have come


def test_bare_gradients_are_only_reported():
    first, _ = assert_as_on_stock(lambda: weights(by_fabric(AroundTheWrapper)), may_warn=True)
    assert first.said("[weights-differ]")


def test_patch_ddp_takes_the_module_that_setup_returns():
    assert_right(AroundTheWrapper, lambda program: by_fabric(program, patch=patch_ddp))


@pytest.mark.parametrize(
    ("mode", "words"),
    [("on", "Samplers, logged values, decisions and seeds stay stock"), ("audit", "Nothing is repaired")],
)
def test_what_stays_stock_is_said_once(mode, words):
    def logged():
        stream = io.StringIO()
        log_to(stream)
        by_fabric(programs.PlainHealthy), by_fabric(programs.PlainHealthy)
        return unwrapped(stream.getvalue()).count(words)

    assert [rank.value for rank in launch(logged, mode=mode)] == [1, 0]


def test_a_repair_is_logged():
    def logged():
        stream = io.StringIO()
        log_to(stream)
        by_fabric(Unused)
        return unwrapped(stream.getvalue())

    assert "first change by fabric: middle." in launch(logged)[0].value


def descend_thrice(model, loss_of):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in map(batch, range(3)):
        optimizer.zero_grad()
        loss_of(x).backward()
        optimizer.step()
    return weights(model)


def two_layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH))


def test_a_loop_in_another_thread_than_the_setup():
    def trained():
        model = two_layers()
        wrapper = launched().setup_module(model)
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(descend_thrice, model, lambda x: wrapper(x).pow(3).mean()).result()

    assert_as_on_stock(trained)


def test_a_checkpoint_around_a_whole_wrapper():
    def trained():
        model = two_layers()
        first, second = map(launched().setup_module, model)
        return descend_thrice(model, lambda x: programs.checkpoint(second, first(x)).pow(3).mean())

    assert_as_on_stock(trained)


def test_a_scripted_model_with_buffers():
    def trained():
        model = torch.jit.script(two_layers())
        wrapper = launched().setup_module(model)
        return descend_thrice(model, lambda x: wrapper(x).pow(3).mean())

    assert_as_on_stock(trained)


def test_wrappers_on_groups_of_their_own():
    def trained():
        from lightning_fabric.strategies import DDPStrategy

        groups = [dist.new_group([0]), dist.new_group([1, 2])]
        fabric, model = launched(strategy=DDPStrategy(process_group=groups[dist.get_rank() > 0])), two_layers()
        time.sleep(0.5 * (dist.get_rank() > 0))
        wrapper = fabric.setup_module(model)
        return descend_thrice(model, lambda x: wrapper(x).pow(3).mean())

    on, off = (launch(trained, 3, mode=mode, group_timeout=10) for mode in ("on", "off"))
    assert not any(mismatch(ours.value, stock.value, exact=True) for ours, stock in zip(on, off))
    assert not any(rank.said("lightning_ddp_patches") for rank in on)
