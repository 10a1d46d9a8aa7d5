"""Which engine a job runs on, and what the default one leaves as stock has it."""

import gc
import os
import sys
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from harness import hooks, programs
from harness.program import (
    SEVERAL_BUCKETS,
    assert_as_on_stock,
    assert_right,
    batch,
    block,
    build,
    fit,
    mismatch,
    module_for,
    naive,
    train,
    weights,
)
from harness.ranks import attempt, launch, switch
from harness.releases import LIGHTNING, TORCH, strategy_class
from test_left_stock import logged
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_ddp_patches import patch_ddp
from lightning_ddp_patches.gradients.engines.engine import Evidence


def variant(program, **ddp):
    return type(program.__name__, (program,), {"ddp": (*program.ddp, *ddp.items())})


class BesideAFrozenFunction(programs.Healthy):
    """Its `Function` runs in each step, and is in no graph."""

    def __init__(self):
        super().__init__()
        self.stem.requires_grad_(False)

    def loss(self, x, run):
        return self.head(self.middle(programs.Identity.apply(self.stem(x)))).pow(2).mean()


class PlainHealthy(programs.Program):
    plain = True

    def step(self, x, optimizers, run):
        programs.descend(run, run.model(x).pow(2).mean(), optimizers[0])


HEALTHY = {
    "strict": variant(programs.Healthy, find_unused_parameters=False),
    "searching": variant(programs.Healthy, find_unused_parameters=True),
    "searching, with an unused layer": variant(programs.Unused, find_unused_parameters=True),
    "accumulating": programs.Accumulating,
    "views": variant(programs.Healthy, gradient_as_bucket_view=True),
    "function": programs.HarmlessFunction,
    "frozen function": BesideAFrozenFunction,
    "plain": PlainHealthy,
    "static": variant(programs.Unused, static_graph=True),
    "static, with checkpoints": variant(programs.SharedCheckpoint, find_unused_parameters=False, static_graph=True),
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


def test_that_watch_sees_the_hooks_of_the_full_engine():
    assert "_on_gradient" in launch(lambda: train(watched(programs.Healthy)).calls, enable="full_engine")[0].value


def reasons_for_the_full_engine(program, **settings):
    def both():
        expected, (model, lines) = naive(program), logged(lambda: train(program))
        reasons = [line.partition("gradients ")[2] for line in lines if "full engine averages" in line]
        return mismatch(expected, weights(model)), reasons

    first, second = launch(both, **settings)
    assert first.value[0] == second.value[0] == []
    return first.value[1]


@pytest.mark.parametrize(
    "name",
    ["Unused", "ConstantLoss", "NoneOnOneRank", "Experts", "SparseEmbedding", "CollectiveBesideAnUnusedLayer"],
)
def test_a_surprised_rank_needs_no_other_engine(name):
    assert reasons_for_the_full_engine(getattr(programs, name)) == []


class TakingTurns(programs.Program):
    """Two networks that take turns under one optimizer."""

    ddp = programs.STRICT

    def loss(self, x, run):
        return (self.stem(x) if run.index % 2 else self.head(x)).pow(2).mean()


@pytest.mark.parametrize(
    ("program", "step", "evidence"),
    [
        (programs.Gan, 0, Evidence.MANUAL_OPTIMIZATION),
        (programs.LateSharingOnOneRank, 1, Evidence.REENTRY),
        (programs.Unfreezing, 2, Evidence.NEW_PARAMETERS),
        (programs.AutomaticCast, 2, Evidence.MISFIT),
        (programs.NoneFromAFunction, 1, Evidence.NONE_FROM_FUNCTION),
        (TakingTurns, 2, Evidence.SEVERAL_NETWORKS),
        pytest.param(
            variant(programs.Accumulating, static_graph=True, find_unused_parameters=False),
            0,
            Evidence.NOT_STATIC,
            marks=pytest.mark.skipif(TORCH < (1, 11), reason="static_graph= came in torch 1.11"),
        ),
    ],
)
def test_evidence_brings_the_full_engine_and_rank_zero_says_when_and_why(program, step, evidence):
    assert reasons_for_the_full_engine(program) == [f"from step {step}: {evidence.value}"]


@pytest.mark.parametrize(("typed", "is_full"), [(" Full_Engine ", True), ("all", False), ("all,full_engine", True)])
def test_the_setting(typed, is_full):
    expected = [f"from step 0: {Evidence.SETTING.value}"] * is_full
    assert reasons_for_the_full_engine(programs.Healthy, enable=typed) == expected


@pytest.mark.parametrize("program", [programs.Healthy, PlainHealthy])
def test_ranks_that_differ_in_the_setting_stay_stock(program):
    def run():
        if os.environ["LIGHTNING_DDP_PATCHES"] == "on":
            switch(enable="full_engine" * dist.get_rank())
        return weights(train(program))

    ranks = assert_as_on_stock(run, may_warn=True)
    assert len([message for rank in ranks for message in rank.said("stock on every rank")]) == 1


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


@pytest.mark.parametrize("layer", ["head", "stem", "spare"])
@pytest.mark.parametrize("ranks", [(1,), (0, 1)])
@pytest.mark.parametrize("as_views", [False, True])
def test_a_function_that_starts_to_reenter(layer, ranks, as_views):
    """On the CPU every rank of a job with a `Function` waits for the notices, so all can average again."""
    assert_right(variant(programs.starts_to_reenter(ranks, layer), gradient_as_bucket_view=as_views))


def reenters_in_a_hook(layer):
    """No `Function` has ever run, so no healthy rank waits for the notices."""

    class Reenters(programs.Program):
        ddp, steps = programs.STRICT, 7

        def loss(self, x, run):
            def penalise(_):
                with torch.enable_grad():
                    getattr(self, layer)(x).pow(2).mean().backward()

            hidden = self.stem(x)
            if run.index >= 4 and run.rank == 1:
                hidden.register_hook(penalise)
            return self.head(self.middle(hidden)).pow(2).mean()

    return Reenters


def test_one_rank_alone_repairs_a_second_gradient_that_comes_before_the_first():
    assert_right(reenters_in_a_hook("stem"))


def test_one_that_comes_after_its_bucket_has_left_is_an_error_that_names_the_setting():
    for rank in attempt(lambda: weights(train(reenters_in_a_hook("head"))), timeout=20):
        assert "on rank 1, a gradient came after its bucket had left" in rank.error
        assert "LIGHTNING_DDP_PATCHES_ENABLE=full_engine" in rank.error
    assert_right(reenters_in_a_hook("head"), enable="full_engine")


@pytest.mark.parametrize("engine", ["", "full_engine"])
def test_backwards_in_the_hook_that_reach_no_parameter_are_the_ranks_own(engine):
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

    first, second = assert_as_on_stock(run, enable=engine)
    assert not mismatch(first.value, second.value, exact=True)


@pytest.mark.skipif(LIGHTNING < (1, 6), reason="no strategy to override")
@pytest.mark.parametrize("engine", ["", "full_engine"])
def test_a_step_that_goes_around_the_wrapper_stays_local(engine):
    class Around(strategy_class()):
        def training_step(self, *args, **kwargs):
            return self.lightning_module.training_step(*args, **kwargs)

    first, second = assert_as_on_stock(
        lambda: weights(fit(programs.Healthy, strategy=Around)), may_warn=True, enable=engine
    )
    assert mismatch(first.value, second.value)


@pytest.mark.skipif(LIGHTNING < (1, 4), reason="it has no on_before_backward")
@pytest.mark.parametrize("engine", ["", "full_engine"])
def test_forward_decides_whether_to_synchronise(engine):
    def set_sync(value):
        return lambda self, *_: setattr(self.trainer.model, "require_backward_grad_sync", value)

    def run():
        module = module_for(build(programs.Healthy))
        type(module).on_train_batch_start, type(module).on_before_backward = set_sync(False), set_sync(True)
        return weights(fit(None, module))

    first, second = assert_as_on_stock(run, may_warn=True, enable=engine)
    assert mismatch(first.value, second.value)


@pytest.mark.parametrize("how", ["attribute", "method", "module"])
def test_every_way_to_unfreeze_is_noticed_and_the_class_restored(how):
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
        assert not vars(nn.Parameter).keys() & {"requires_grad", "requires_grad_"}
        assert "__init__" not in vars(torch.autograd.function.BackwardCFunction)
        return model

    assert_right(Thaws, restored)


def test_collectives_in_a_hook_beside_a_function_that_is_new_to_one_rank():
    class Hooked(programs.Program):
        ddp, steps = programs.STRICT, 7

        def prepare(self, wrapper):
            hooks.register(wrapper, [], hooks.logging_hook)

        def loss(self, x, run):
            hidden = self.stem(x)
            hidden.register_hook(lambda _: dist.all_reduce(torch.ones(3)))
            if (run.index, run.rank) == (0, 0):
                hidden = programs.SometimesReenters.apply(None, hidden)
            if (run.index, run.rank) == (5, 0):
                hidden = programs.Identity.apply(hidden)
            return self.head(self.middle(hidden)).pow(2).mean()

    assert_as_on_stock(lambda: weights(train(Hooked)), timeout=20)


@pytest.mark.skipif(TORCH < (1, 9), reason="its group does not count the other wrapper's buckets")
def test_beside_a_stock_wrapper_in_the_same_backward():
    def run():
        model = build(programs.Program)
        stem = DistributedDataParallel(model.stem, **SEVERAL_BUCKETS)
        middle = patch_ddp(DistributedDataParallel(model.middle, **SEVERAL_BUCKETS))
        for index in range(6):
            hidden = stem(batch(index))
            middle(programs.Identity.apply(hidden) if (index, dist.get_rank()) == (4, 0) else hidden).sum().backward()
        return [each.grad for each in (*stem.parameters(), *middle.parameters())]

    assert_as_on_stock(run, timeout=20)


def test_two_wrappers_leave_the_groups_class_as_it_was_when_they_go():
    def run():
        before = dict(vars(dist.ProcessGroup))
        first, second = (patch_ddp(DistributedDataParallel(block())) for _ in range(2))
        second(first(batch(0))).sum().backward()
        del first, second
        gc.collect()
        return [name for name, value in vars(dist.ProcessGroup).items() if before.get(name) is not value]

    assert launch(run)[0].value == []


def test_a_local_gradient_that_is_thrown_away_before_a_backward_that_leaves_its_layer_out():
    class Discards(programs.Program):
        plain, ddp = True, programs.FIND_UNUSED

        def forward(self, x, is_whole):
            return self.head(self.middle(x) if is_whole else x)

        def step(self, x, optimizers, run):
            if run.index == 3:
                with run.no_sync():
                    run.backward(run.model(x, True).sum())
            for parameter in self.parameters():
                parameter.grad = None
            programs.descend(run, run.model(x, False).pow(2).mean(), optimizers[0])

    assert_right(Discards)


def test_one_rank_asks_for_the_gradients_graph():
    class SecondOrder(PlainHealthy):
        def step(self, x, optimizers, run):
            for parameter in self.parameters():
                parameter.grad = None
            makes_graph = (run.index, run.rank) == (2, 1)
            run.backward(run.model(x).pow(2).mean(), create_graph=makes_graph)
            assert run.model is self or self.head[2].bias.grad.requires_grad == makes_graph
            optimizers[0].step()

    assert_right(SecondOrder)


@pytest.mark.skipif(TORCH < (2, 8), reason="it has no such option")
def test_skipping_the_buckets_of_unused_parameters_is_evidence():
    program = variant(programs.Unused, find_unused_parameters=True, skip_all_reduce_unused_params=True)
    assert reasons_for_the_full_engine(program) == [f"from step 0: {Evidence.SKIPS_BUCKETS.value}"]
