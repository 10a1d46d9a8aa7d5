"""Ranks that are out of step: an error where that is proven, a warning where it is suspected, and else nothing."""

import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from harness import programs
from harness.program import assert_right, build, fit, module_for, train, weights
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


@pytest.mark.skipif(HAS_COLLECTIVE_EACH_STEP, reason="the ranks then wait for each other, as in the next test")
def test_a_skipped_backward_is_suspected_at_once_and_proven_at_the_end():
    first, second = attempt(lambda: weights(train(SkipsABackward)), timeout=20)
    assert "(rank 0 in step 2 of epoch 0; rank 1 in step 3 of epoch 0)" in first.said("seem to be out of step")[0]
    for rank in (first, second):
        assert "a synchronising backward in step 4 of epoch 0; rank 1: ending training after step 4" in rank.error


def with_time_out(program, seconds):
    def run():
        group = dist.new_group(timeout=timedelta(seconds=seconds))
        return weights(train(type("Timed", (program,), {"ddp": (("process_group", group),)})))

    return run


def test_ranks_that_wait_for_each_other_are_told_so_and_wait_as_on_stock():
    class ThenLogs(SkipsABackward):
        skipped_step = 0

        def step(self, x, optimizers, run):
            super().step(x, optimizers, run)
            dist.all_reduce(torch.ones(1))

    first, second = attempt(with_time_out(ThenLogs, 8), timeout=30)
    (message,) = first.said("wait for each other")
    assert "backward in step 0 of epoch 0; rank 1: waiting in a collective in step 0 of epoch 0" in message
    assert "time-out of 0:00:08" in first.error
    assert second.error not in ("", "HANG")


@pytest.mark.parametrize("debug", ["OFF", "DETAIL"])
def test_on_the_full_engine_a_rank_that_never_comes_meets_the_groups_time_out(debug):
    if debug == "DETAIL" and TORCH >= (2, 13):
        pytest.skip("stock DDP crashes here on the CPU")

    class Stuck(programs.Healthy):
        def loss(self, x, run):
            time.sleep(3 * ((run.index, run.rank) == (2, 1)))
            return super().loss(x, run)

    def run():
        os.environ["TORCH_DISTRIBUTED_DEBUG"] = debug
        getattr(dist, "set_debug_level_from_env", tuple)()
        return with_time_out(Stuck, 2)()

    assert "time-out of 0:00:02" in attempt(run, enable="full_engine")[0].error


def test_a_slow_rank_is_not_out_of_step():
    class Slow(programs.Gan):
        def update(self, run, loss, optimizer):
            # These move the group's counter by another amount on each rank.
            if run.rank == 0:
                dist.send(torch.ones(1), 1)
            elif run.rank == 1:
                dist.recv(torch.ones(1), 0)
            if hasattr(run, "module") and (run.index, run.rank) == (1, 0) and not hasattr(self, "slept"):
                self.slept = time.sleep(7)
            super().update(run, loss, optimizer)

    Slow.ranks = 3
    for rank in assert_right(Slow):
        assert not rank.said("lightning_ddp_patches")


def uneven(program, **arguments):
    module = module_for(build(program))
    module.program.steps = 3 + dist.get_rank()
    return weights(fit(None, module, **arguments))


@pytest.mark.parametrize("program", [programs.Healthy, programs.Gan])
def test_loaders_of_different_lengths_get_a_warning_and_then_the_error(program):
    ranks = attempt(lambda: uneven(program), timeout=20, skip="uneven_inputs", enable="full_engine")
    assert "(rank 0: 3; rank 1: 4 batches), so step 3 of epoch 0" in ranks[1].said("differ in length")[0]
    assert "starting a synchronising backward in step 3 of epoch 0" in ranks[1].error
    assert HAS_COLLECTIVE_EACH_STEP or "rank 0: ending training after step 2 of epoch 0" in ranks[0].error


@pytest.mark.skipif(HAS_COLLECTIVE_EACH_STEP, reason="rank 0 is then in a collective of stock's")
def test_on_torchs_reducer_the_rank_that_ends_gives_that_error():
    ranks = attempt(lambda: uneven(programs.Healthy), timeout=20, skip="uneven_inputs")
    assert "(rank 0: 3; rank 1: 4 batches), so step 3 of epoch 0" in ranks[1].said("differ in length")[0]
    assert "ending training after step 2 of epoch 0; rank 1: in or past a synchronising backward" in ranks[0].error
    assert ranks[1].error not in ("", "HANG")


def test_different_lengths_do_not_matter_to_a_run_that_stops_earlier():
    first, second = launch(lambda: uneven(programs.Healthy, max_steps=2))
    assert all(torch.equal(value, second.value[name]) for name, value in first.value.items())
    assert not first.said("lightning_ddp_patches") + second.said("lightning_ddp_patches")
