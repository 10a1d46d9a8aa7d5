"""Ranks that are out of step: a warning that says how, and then stock's own error."""

import os
import re
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from harness import programs
from harness.program import build, fit, module_for, train, weights
from harness.ranks import attempt, launch
from harness.releases import LIGHTNING, TORCH

HAS_COLLECTIVE_EACH_STEP = LIGHTNING >= (2, 5, 2)  # it broadcasts whether a signal came


class SkipsABackward(programs.Gan):
    """Rank 1 leaves the generator's backward out, once."""

    skipped_step = 2

    def update(self, run, loss, optimizer):
        is_generator = optimizer.param_groups[0]["params"][0] is self.stem[0].weight
        if (run.index, run.rank) != (self.skipped_step, 1) or not is_generator:
            super().update(run, loss, optimizer)


@pytest.mark.skipif(HAS_COLLECTIVE_EACH_STEP, reason="the ranks then wait for each other")
def test_a_skipped_backward_is_suspected_at_once_and_named_at_the_end():
    first, _ = attempt(lambda: weights(train(SkipsABackward)), timeout=20)
    assert "(rank 0 in step 2 of epoch 0; rank 1 in step 3 of epoch 0)" in first.said("seem to be out of step")[0]
    message = first.said("the ranks are out of step")[0]
    assert "rank 0 waits in a synchronising backward in step 4 of epoch 0, and rank 1 has ended training" in message
    assert "by peer" in first.error


def with_time_out(program, seconds):
    def run():
        group = dist.new_group(timeout=timedelta(seconds=seconds))
        return weights(train(type("Timed", (program,), {"ddp": (("process_group", group),)})))

    return run


@pytest.mark.parametrize(
    ("step", "debug", "words"),
    [
        (2, "OFF", "group's time-out"),
        (2, "DETAIL", "group's time-out"),
        (4, "OFF", "Timed out waiting 2000ms|Application timeout"),
    ],
)
def test_a_rank_that_never_comes_meets_the_groups_time_out(step, debug, words):
    """The guard compares the ranks in step 2."""
    if debug == "DETAIL" and TORCH >= (2, 13):
        pytest.skip("stock DDP crashes here on the CPU")

    class Stuck(programs.Healthy):
        def loss(self, x, run):
            time.sleep(4 * ((run.index, run.rank) == (step, 1)))
            return super().loss(x, run)

    def run():
        os.environ["TORCH_DISTRIBUTED_DEBUG"] = debug
        getattr(dist, "set_debug_level_from_env", tuple)()
        return with_time_out(Stuck, 2)()

    assert re.search(words, attempt(run, enable="full_engine")[0].error)


def uneven(program, **arguments):
    module = module_for(build(program))
    module.program.steps = 3 + dist.get_rank()
    return weights(fit(None, module, **arguments))


@pytest.mark.parametrize(("program", "engine"), [(programs.Healthy, ""), (programs.Gan, "full_engine")])
def test_loaders_of_different_lengths_are_named_before_stocks_error(program, engine):
    ranks = attempt(lambda: uneven(program), timeout=20, group_timeout=5, skip="uneven_inputs", enable=engine)
    assert "(rank 0: 3; rank 1: 4 batches), so step 3 of epoch 0" in ranks[1].said("differ in length")[0]
    assert ranks[1].error not in ("", "HANG")
    if not HAS_COLLECTIVE_EACH_STEP:  # in which rank 0 would then wait
        (message,) = {*ranks[0].said("are out of step"), *ranks[1].said("are out of step")}
        assert "rank 1 waits in a synchronising backward in step 3 of epoch 0, and rank 0 has ended" in message


def test_different_lengths_do_not_matter_to_a_run_that_stops_earlier():
    first, second = launch(lambda: uneven(programs.Healthy, max_steps=2))
    assert all(torch.equal(value, second.value[name]) for name, value in first.value.items())
    assert not first.said("lightning_ddp_patches") + second.said("lightning_ddp_patches")
