"""A healthy automatic step is stock's, and what the user does around it stays theirs."""

import gc
import os
import sys
import time
import warnings
import weakref

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from harness import hooks, jobs, programs
from harness.program import (
    assert_as_on_stock,
    assert_right,
    build,
    fit,
    mismatch,
    module_for,
    train,
    weights,
    with_ddp,
)
from harness.ranks import launch
from harness.releases import LIGHTNING, TORCH, strategy_class
from torch import nn


class BesideAFrozenFunction(programs.Healthy):
    """Its `Function` runs in each step, and is in no graph."""

    def __init__(self):
        super().__init__()
        self.stem.requires_grad_(False)

    def loss(self, x, run):
        return self.head(self.middle(programs.Identity.apply(self.stem(x)))).pow(2).mean()


HEALTHY = {
    "strict": with_ddp(programs.Healthy, find_unused_parameters=False),
    "searching": with_ddp(programs.Healthy, find_unused_parameters=True),
    "searching, with an unused layer": with_ddp(programs.Unused, find_unused_parameters=True),
    "accumulating": programs.Accumulating,
    "views": with_ddp(programs.Healthy, gradient_as_bucket_view=True),
    "function": programs.HarmlessFunction,
    "frozen function": BesideAFrozenFunction,
    "plain": programs.PlainHealthy,
    "static": with_ddp(programs.Unused, static_graph=True),
    "static, with checkpoints": with_ddp(programs.SharedCheckpoint, find_unused_parameters=False, static_graph=True),
}


def watched(program):
    """Its last step notes the package's functions that run while autograd does."""

    class Watched(program):
        steps = 8

        def prepare(self, wrapper):
            self.wrappers, self.calls = [wrapper], []
            self.head[2].bias.register_hook(lambda _: self.watch())
            self.stem[0].register_forward_pre_hook(lambda *_: self.calls.clear())

        def watch(self):
            sys.setprofile(self.note)
            torch.autograd.Variable._execution_engine.queue_callback(lambda: sys.setprofile(None))

        def note(self, frame, event, _):
            if event == "call" and "lightning_ddp_patches" in frame.f_code.co_filename:
                self.calls.append(frame.f_code.co_name)

    return Watched


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_job_keeps_torchs_reducer_and_bits_with_nothing_of_ours_inside_backward(name):
    if name.startswith("static") and TORCH < (1, 11):
        pytest.skip("static_graph= came in torch 1.11")

    def run():
        model = train(watched(HEALTHY[name]))
        calls = [] if "checkpoints" in name else model.calls  # each nested backward passes through us
        return weights(model), type(model.wrappers[0].reducer).__name__, calls

    assert assert_as_on_stock(run)[0].value[1:] == ("Reducer", [])


@pytest.mark.parametrize("name", ["searching", "searching, with an unused layer"])
def test_torch_says_that_its_search_found_nothing_only_where_it_does_on_stock(name):
    def printed():
        train(HEALTHY[name])
        with open(f"{dist.get_rank()}.log") as log:  # outside a backward, torch only prints them
            return log.read()

    for mode in ("off", "on"):
        rank = launch(printed, mode=mode)[0]
        has_warned = "did not find any unused" in " ".join([rank.value, *rank.warnings])
        assert has_warned == (name == "searching" and TORCH >= (1, 8))


def test_torchs_remark_on_its_search_does_not_fail_a_job_whose_warnings_are_errors():
    def run():
        warnings.filterwarnings("error", ".*unused parameters")
        return weights(train(HEALTHY["searching"]))

    assert_as_on_stock(run)


def test_that_watch_sees_the_hooks_of_a_held_backward():
    assert launch(lambda: train(watched(programs.Healthy)).calls, enable="full_engine")[0].value


def silent_hook(_, bucket):
    return hooks.finished(bucket, hooks.buffer_of(bucket))


@pytest.mark.skipif(LIGHTNING >= (2, 5, 2), reason="stock broadcasts in every step")
@pytest.mark.skipif(TORCH < (1, 9), reason="its group does not tell that a hook has sent nothing")
@pytest.mark.parametrize("program", [programs.Healthy, programs.HarmlessFunction, BesideAFrozenFunction])
def test_a_host_runs_ahead_of_a_slow_rank(program):
    """A hook that sends nothing stands in for NCCL, whose all-reduce a host does not wait for."""

    class Overtaken(program):
        steps, ddp = 9, programs.STRICT

        def prepare(self, wrapper):
            hooks.register(wrapper, None, silent_hook)

        def loss(self, x, run):
            if (run.index, run.rank) == (7, 0):
                open("ahead", "w").close()
            while (run.index, run.rank) == (6, 1) and not os.path.exists("ahead"):
                time.sleep(0.02)
            return 0 * super().loss(x, run)

    assert_as_on_stock(lambda: weights(train(Overtaken)), timeout=20)


def test_the_users_hooks_run_for_no_gradient_that_does_not_exist():
    class Hooked(programs.ConstantLoss):
        def __init__(self):
            super().__init__()
            weight, self.seen = self.middle[0].weight, []
            self.accumulator = weight.expand_as(weight).grad_fn.next_functions[0][0]
            self.accumulator.register_hook(lambda *_: self.seen.append("accumulator"))
            weight.register_hook(lambda gradient: self.seen.append("tensor") or gradient + 1e-2)

    def how(program):
        model = train(program)
        assert model.seen == ["tensor", "accumulator"] * (3 + (dist.get_rank() == 1))
        return model

    assert_right(Hooked, how)


@pytest.mark.parametrize("enable", ["", "full_engine"])
def test_backwards_in_the_hook_that_reach_no_parameter_are_the_ranks_own(enable):
    class Chunked(programs.Healthy):
        ddp = programs.STRICT

        def loss(self, x, run):
            self.features = self(x.repeat(3, 1))
            return self.features.mean()

    def backward(self, loss, *_, **__):
        leaf = self.program.features.detach().requires_grad_()
        for rows in torch.arange(len(leaf)).chunk(2 + dist.get_rank()):
            programs.Identity.apply(leaf[rows]).pow(2).sum().div(12).backward()
        self.program.features.backward(leaf.grad)
        if dist.get_rank() == 0:
            nn.Linear(1, 1)(torch.ones(1)).sum().backward()

    def run():
        module = module_for(build(Chunked))
        type(module).backward = backward
        return weights(fit(None, module))

    first, second = assert_as_on_stock(run, enable=enable)
    assert not mismatch(first.value, second.value, exact=True)


@pytest.mark.skipif(LIGHTNING < (1, 6), reason="no strategy to override")
@pytest.mark.parametrize("enable", ["", "full_engine"])
def test_a_step_that_goes_around_the_wrapper_stays_local(enable):
    class Around(strategy_class()):
        def training_step(self, *args, **kwargs):
            return self.lightning_module.training_step(*args, **kwargs)

    first, second = assert_as_on_stock(
        lambda: weights(fit(programs.Healthy, strategy=Around)), may_warn=True, enable=enable
    )
    assert mismatch(first.value, second.value)


@pytest.mark.skipif(LIGHTNING < (1, 4), reason="it has no on_before_backward")
@pytest.mark.parametrize("enable", ["", "full_engine"])
def test_forward_decides_whether_to_synchronise(enable):
    def set_sync(value):
        return lambda self, *_: setattr(self.trainer.model, "require_backward_grad_sync", value)

    def run():
        module = module_for(build(programs.Healthy))
        type(module).on_train_batch_start, type(module).on_before_backward = set_sync(False), set_sync(True)
        return weights(fit(None, module))

    first, second = assert_as_on_stock(run, may_warn=True, enable=enable)
    assert mismatch(first.value, second.value)


def test_collectives_in_a_hook_beside_a_function_that_is_new_to_one_rank():
    class Hooked(programs.Program):
        ddp, steps = programs.STRICT, 7

        def prepare(self, wrapper):
            hooks.register(wrapper, [], hooks.logging_hook)

        def loss(self, x, run):
            hidden = self.stem(x)
            hidden.register_hook(lambda _: dist.all_reduce(torch.ones(3)))
            if (run.index, run.rank) == (5, 0):
                hidden = programs.Identity.apply(hidden)
            return self.head(self.middle(hidden)).pow(2).mean()

    assert_as_on_stock(lambda: weights(train(Hooked)), timeout=20)


def test_a_validation_step_that_enables_gradients():
    """In the sanity check it would arm the reducer, which cannot be disarmed."""

    class Physics(jobs.Job):
        epochs = 2

        def options(self):
            return {"num_sanity_val_steps": 2, **({"inference_mode": False} if LIGHTNING >= (1, 8) else {})}

        def val_dataloader(self):
            return torch.utils.data.DataLoader(range(4))

        def validation_step(self, ids, index):
            torch.set_grad_enabled(True)
            x = jobs.features(ids).requires_grad_()
            self.notes["slopes"].append(torch.autograd.grad(self.net(x).sum(), x)[0].tolist())

    assert jobs.run(Physics) == jobs.run(Physics, mode="off")


def test_a_none_from_a_function_is_a_zero_as_on_stock():
    assert_as_on_stock(lambda: weights(train(programs.NoneFromAFunction)))


def test_a_steps_graph_is_freed_without_the_garbage_collector():
    class Remembers(programs.Healthy):
        def loss(self, x, run):
            self.count_alive = sum(earlier() is not None for earlier in graphs[:-1])
            marker = torch.zeros(1, requires_grad=True)  # which only the graph holds
            graphs.append(weakref.ref(marker))
            return super().loss(x, run) + marker.sum()

    def run():
        gc.disable()
        return train(Remembers).count_alive

    graphs = []
    assert [rank.value for rank in launch(run)] == [0, 0]


@pytest.mark.skipif(LIGHTNING < (1, 4), reason="its backward hook has other arguments")
@pytest.mark.parametrize("finds_unused", [False, True])
def test_a_backward_hook_that_runs_one_backward_for_each_network(finds_unused):
    class TwoNetworks(jobs.Job):
        def make_net(self):
            return torch.nn.ModuleList([jobs.Job.make_net(self), jobs.Job.make_net(self)])

        def options(self):
            return {"ddp": {"find_unused_parameters": finds_unused}}

        def loss(self, ids):
            self.losses = [(net(jobs.features(ids)) - 1).pow(2).mean() for net in self.net]
            return sum(self.losses)

        def backward(self, *_, **__):
            for loss in self.losses:
                loss.backward()

    notes = jobs.run(TwoNetworks)
    jobs.assert_as_replay(TwoNetworks, notes)
    assert notes == jobs.run(TwoNetworks, mode="off")


@pytest.mark.skipif(LIGHTNING < (1, 6), reason="its plugins are given in other ways")
def test_a_rank_with_a_constant_loss_has_the_mean_before_the_precision_plugin_unscales_it():
    """Before 1.4, Lightning's own plugin for AMP unscales there."""
    plugins = pl.plugins.precision

    class Unscales(getattr(plugins, "Precision", None) or plugins.PrecisionPlugin):
        def backward(self, first, second, *args, **kwargs):
            module = second if torch.is_tensor(first) else first
            first, second = (4 * one if torch.is_tensor(one) else one for one in (first, second))
            super().backward(first, second, *args, **kwargs)
            for parameter in module.parameters():
                if parameter.grad is not None:
                    parameter.grad /= 4

    class Skips(jobs.Job):
        def options(self):
            return {"plugins": [Unscales()]}

        def training_step(self, ids, index):
            if (jobs.rank(), index) == (1, 2):
                self.note(ids[:0])
                return torch.zeros((), requires_grad=True)
            return super().training_step(ids, index)

    jobs.assert_as_replay(Skips, jobs.run(Skips))
