"""Which backwards are held, which faults stay loud unless all are, and how each of those fails."""

import os

import pytest
import torch
import torch.distributed as dist
from harness import hooks, programs
from harness.program import (
    Program,
    assert_as_on_stock,
    assert_right,
    judge,
    naive,
    train,
    weights,
)
from harness.programs import Explodes
from harness.ranks import attempt, launch, switch

THE_SETTING = "LIGHTNING_DDP_PATCHES_ENABLE=full_engine"


def overlaps(program, **settings):
    first, second = (
        rank.value > 0 for rank in launch(lambda: hooks.buckets_before_the_first_layer(program), **settings)
    )
    assert first == second
    return first


@pytest.mark.parametrize(
    "name", ["Healthy", "Accumulating", "HarmlessFunction", "CollectiveInBackward", "Unused", "Checkpointed"]
)
def test_buckets_leave_before_backward_ends(name):
    assert overlaps(getattr(programs, name))


def test_a_checkpoint_of_a_shared_layer_is_always_held():
    assert not overlaps(programs.SharedCheckpoint)


@pytest.mark.parametrize(("typed", "holds"), [(" Full_Engine ", True), ("all", False), ("all,full_engine", True)])
def test_the_setting_holds_every_backward(typed, holds):
    assert overlaps(programs.Healthy, enable=typed) != holds


@pytest.mark.parametrize("program", [programs.Healthy, programs.PlainHealthy])
def test_ranks_that_differ_in_the_setting_stay_stock(program):
    def run():
        if os.environ["LIGHTNING_DDP_PATCHES"] == "on":
            switch(enable="full_engine" * dist.get_rank())
        return weights(train(program))

    ranks = assert_as_on_stock(run, may_warn=True)
    assert len([message for rank in ranks for message in rank.said("stock on every rank")]) == 1


@pytest.mark.parametrize(
    "name",
    [
        "Unused",
        "ConstantLoss",
        "NoneOnOneRank",
        "NoneOnEveryRankAfterAccumulating",
        "SparseEmbedding",
        "Gan",
        "Ppo",
        "Sac",
    ],
)
def test_the_repairs_also_work_with_the_setting(name):
    assert_right(getattr(programs, name), enable="full_engine")


def failure(program):
    """Return each rank's outcome under the default settings, and what went wrong."""
    ranks = attempt(lambda: (naive(program), weights(train(program))), program.ranks, group_timeout=4)
    return ranks, judge(ranks)


def reenters_in_a_hook(layer):
    """The graph has no `Function` that could warn of it."""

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


@pytest.mark.parametrize(
    "program",
    [
        programs.FunctionThatStartsToReenter,
        programs.LateGradientAsViews,
        programs.LateSharingOnOneRank,
        programs.starts_to_reenter(ranks=(0, 1), layer="head"),
        programs.starts_to_reenter(ranks=(1,), layer="stem"),
        reenters_in_a_hook("head"),
    ],
)
def test_a_graph_that_looks_the_same_but_starts_to_give_a_parameter_two_gradients(program):
    ranks, fault = failure(program)
    assert fault == "marked twice"
    assert THE_SETTING in ranks[1].error
    assert_right(program, enable="full_engine")


@pytest.mark.parametrize("ranks", [(1,), (0, 1)])
def test_a_function_that_starts_to_reenter_and_gives_each_one_gradient_is_right(ranks):
    assert_right(programs.starts_to_reenter(ranks, layer="spare"))


def test_collectives_inside_backward_while_the_ranks_use_different_parameters():
    assert failure(programs.CollectiveBesideAnUnusedLayer)[1] in ("mispaired collectives", "waits in vain")
    assert_right(programs.CollectiveBesideAnUnusedLayer, enable="full_engine")


class Retry(Program):
    """The failure comes after some buckets have left."""

    failing_ranks, steps = (0, 1), 9

    def step(self, x, optimizers, run):
        if run.index in (0, 2, 8) and run.rank in self.failing_ranks:
            with pytest.raises(RuntimeError, match="out of memory"):
                run.backward(self.head(self.middle(Explodes.apply(self.stem(x)))).mean(), optimizers[0])
        programs.descend(run, self(x).pow(2).mean(), optimizers[0])


def fails_in_a_healthy_backward(failing_ranks, step, **ddp):
    """In a hook, so that nothing warns of it, and after the last two layers have their gradients."""

    def fail(_):
        raise RuntimeError("out of memory")

    class Fails(Program):
        plain, steps = True, 7

        def step(self, x, optimizers, run):
            if run.index == step and run.rank in failing_ranks and run.model is not self:
                with self.stem[2].weight.register_hook(fail), pytest.raises(RuntimeError, match="out of memory"):
                    run.backward(run.model(x).mean())
            programs.descend(run, run.model(x).pow(2).mean(), optimizers[0])

    Fails.ddp = tuple(ddp.items())
    return Fails


@pytest.mark.parametrize(
    "program",
    [
        Retry,
        type("OnOneRank", (Retry,), {"failing_ranks": (1,)}),
        fails_in_a_healthy_backward((0, 1), step=0),
        fails_in_a_healthy_backward((1,), step=4, gradient_as_bucket_view=True),
    ],
)
def test_a_backward_that_raised_and_is_tried_again(program):
    ranks, _ = failure(program)
    assert "a backward raised after torch's reducer had begun" in ranks[1].error
    assert THE_SETTING in ranks[1].error
    assert_right(program, enable="full_engine")


def test_a_sparse_gradient_that_no_module_announces():
    ranks, fault = failure(programs.SparseByFunction)
    assert fault == "sparse gradient"
    assert "an Embedding or EmbeddingBag with sparse=True" in ranks[0].error


def test_a_layer_that_only_some_ranks_unfreeze():
    ranks, fault = failure(programs.UnfreezingOnOneRank)
    assert fault == "diverged"
    assert "because only some ranks train them" in ranks[0].said("stay local on rank 0")[0]
    assert "program.stem.0.weight" in ranks[0].said("[weights-differ]")[0]


def test_a_manual_backward_whose_graph_reaches_no_parameter_on_one_rank():
    assert failure(programs.NoParameterReachedOnOneRank)[1] in ("waits in vain", "mispaired collectives")
