"""Ranks that go their own ways within what stock allows. Each job ends on stock's bits, with no word from us."""

import contextlib
import os
import threading
import time

import pytest
import torch
import torch.distributed as dist
from harness import programs
from harness.program import (
    WIDTH,
    Program,
    assert_as_on_stock,
    batch,
    block,
    build,
    fit,
    module_for,
    sgd,
    train,
    weights,
)
from harness.releases import LIGHTNING
from torch import nn

no_collective_each_step = pytest.mark.skipif(LIGHTNING >= (2, 5, 2), reason="stock broadcasts in every step")


@no_collective_each_step
@pytest.mark.parametrize("accumulates", [True, False])
def test_each_rank_fills_a_token_budget_of_its_own(accumulates):
    class Budget(Program):
        steps = 100

        def step(self, x, optimizers, run):
            is_full = (run.index + 1) % (2 + run.rank) == 0
            if is_full or accumulates:
                with contextlib.nullcontext() if is_full else run.no_sync():
                    run.backward(self(x).pow(2).mean(), optimizers[0])
            if is_full:
                optimizers[0].step()
                optimizers[0].zero_grad()

    assert_as_on_stock(lambda: weights(fit(Budget, max_steps=7)))


def test_loaders_of_different_lengths_under_max_steps():
    def run():
        module = module_for(build(programs.Healthy))
        module.program.steps = 5 + dist.get_rank()
        return weights(fit(None, module, max_steps=20, max_epochs=100))

    assert_as_on_stock(run)


@pytest.mark.skipif(not (1, 5) <= LIGHTNING < (2, 5), reason="stock has collectives of its own at an epoch's end")
def test_streams_may_end_their_epochs_apart():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(2 + dist.get_rank()))

    def streamed():
        module = module_for(build(programs.Healthy))
        type(module).train_dataloader = lambda self: torch.utils.data.DataLoader(Stream())
        return weights(fit(None, module, max_steps=6, max_epochs=9))

    assert_as_on_stock(streamed)


@pytest.mark.parametrize("is_hidden", [False, True])
def test_a_probe_that_rank_zero_trains_alone(is_hidden):
    """It may be hidden from DDP by being frozen at the wrap."""

    class Probed(Program):
        steps, ddp = 8, programs.FIND_UNUSED

        def __init__(self):
            super().__init__()
            self.probe = nn.Linear(WIDTH, 1).requires_grad_(not is_hidden)

        def optimizers(self):
            return [sgd(self.stem, self.middle, self.head), sgd(self.probe)]

        def step(self, x, optimizers, run):
            programs.descend(run, self(x).pow(2).mean(), optimizers[0])
            if run.rank == 0:
                self.probe.requires_grad_(True).zero_grad()
                run.bare_backward(self.probe(x).pow(2).mean(), optimizers[1])
                optimizers[1].optimizer.step()
            dist.all_reduce(torch.ones(1))  # rank 1 waits here while rank 0 asks

    def run():
        trained = weights(train(Probed))
        return {name: each for name, each in trained.items() if dist.get_rank() == 0 or "probe" not in name}

    assert_as_on_stock(run, may_warn=True)  # the guard sees that the probes differ


def test_all_ranks_skip_a_batch_and_one_of_them_late():
    class Late(programs.Healthy):
        def loss(self, x, run):
            time.sleep(3 * ((run.index, run.rank) == (2, 1)))
            return None if run.index == 2 else super().loss(x, run)

    def run():
        module, backwards = module_for(build(Late)), []
        type(module).on_after_backward = lambda self: backwards.append(1)
        return weights(fit(None, module)), len(backwards)

    if LIGHTNING >= (2, 3):
        pytest.skip("stock refuses None")
    assert assert_as_on_stock(run)[0].value[1] == Late.steps - 1


def test_another_thread_trains_a_model_of_its_own_meanwhile():
    class Beside(programs.Ppo):
        steps, ddp = 8, programs.STRICT

        def prepare(self, wrapper):
            def side_backward(_):
                thread = threading.Thread(target=lambda: block()(batch(0)).sum().backward())
                thread.start()
                thread.join()

            if dist.get_rank() == 0:
                self.middle[0].weight.register_hook(side_backward)

    assert_as_on_stock(lambda: weights(train(Beside)))


@pytest.mark.skipif(LIGHTNING >= (2, 3), reason="stock refuses None")
def test_a_last_batch_that_only_one_rank_has_and_skips():
    class Extra(programs.Healthy):
        def optimizers(self):
            return [torch.optim.SGD(self.parameters(), lr=0.05)]

        def loss(self, x, run):
            return None if run.index == 5 else super().loss(x, run)

    def run():
        module = module_for(build(Extra))
        module.program.steps = 5 + dist.get_rank()
        return weights(fit(None, module))

    assert_as_on_stock(run, may_warn=True)


def test_a_first_collective_in_backward_in_the_step_in_which_graphs_first_differ():
    class Changes(Program):
        steps, ddp = 10, (*programs.FIND_UNUSED, ("bucket_cap_mb", 25))

        def optimizers(self):
            return [sgd(self.stem, self.middle), sgd(self.head)]

        def step(self, x, optimizers, run):
            hidden = self.middle(self.stem(x))
            hidden = programs.SumOverRanks.apply(hidden) if run.index >= 8 else hidden
            self.zero_grad()
            run.backward(
                (hidden if (run.index, run.rank) == (8, 1) else self.head(hidden)).pow(2).mean(), optimizers[0]
            )
            for optimizer in optimizers:
                optimizer.step()

    assert_as_on_stock(lambda: weights(train(Changes)))


def test_weights_that_the_users_own_hook_brings_together_have_not_diverged():
    class Nudged(programs.Healthy):
        def loss(self, x, run):
            self.head[2].bias.data += run.rank
            return super().loss(x, run)

    def run():
        module = module_for(build(Nudged))
        type(module).on_train_batch_end = lambda self, *_: dist.broadcast(self.program.head[2].bias.data, 0)
        return weights(fit(None, module))

    assert_as_on_stock(run)


def test_a_rank_that_waits_for_a_file_that_rank_zero_writes_at_the_end():
    def wait_for_file(self, *_):
        while dist.get_rank() == 1 and not os.path.exists("done"):
            time.sleep(0.05)

    def run():
        module = module_for(build(programs.Healthy))
        type(module).on_train_epoch_end = wait_for_file
        type(module).on_train_end = lambda self: open("done", "w").close()
        return weights(fit(None, module))

    assert_as_on_stock(run, timeout=20)
