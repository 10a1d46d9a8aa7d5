"""An exception in backward, and ranks that are out of step."""

import os
import signal
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from harness import programs
from harness.program import Program, assert_right, build, fit, module_for, train, weights
from harness.programs import Explodes
from harness.ranks import attempt, errors, launch, run_python
from harness.releases import LIGHTNING, TORCH


class Retry(Program):
    """The failure comes after some buckets have left."""

    failing_ranks = (0, 1)

    def step(self, x, optimizers, run):
        if run.index in (0, 3) and run.rank in self.failing_ranks:
            with pytest.raises(RuntimeError, match="out of memory"):
                run.backward(self.head(self.middle(Explodes.apply(self.stem(x)))).mean(), optimizers[0])
        programs.descend(run, self(x).pow(2).mean(), optimizers[0])


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("failing_ranks", [(0, 1), (1,)])
def test_a_caught_exception_and_another_try(failing_ranks, plain):
    assert_right(type("Variant", (Retry,), {"failing_ranks": failing_ranks, "plain": plain}))


def test_with_bucket_views_every_rank_hears_of_a_failure():
    views = {"ddp": (("gradient_as_bucket_view", True),)}
    assert_right(type("Everywhere", (Retry,), views))
    ranks = attempt(lambda: weights(train(type("OnOne", (Retry,), {**views, "failing_ranks": (1,)}))))
    assert "backward raised on rank 1" in ranks[0].error


def test_stepping_on_the_partial_gradients_of_a_caught_exception():
    class Partial(Program):
        def step(self, x, optimizers, run):
            optimizers[0].zero_grad()
            hidden = self.stem(x)
            fails = (run.index, run.rank) == (2, 1)
            try:
                run.backward(self.head(Explodes.apply(hidden) if fails else hidden).pow(2).mean(), optimizers[0])
            except RuntimeError:
                if not hasattr(run, "module"):  # the reference averages what there is
                    run.backward(programs.no_loss())
            optimizers[0].step()

    assert_right(Partial)


def test_an_uncaught_exception_ends_every_rank():
    class Fatal(programs.Healthy):
        def loss(self, x, run):
            hidden = self.stem(x)
            return self.head(Explodes.apply(hidden) if (run.index, run.rank) == (2, 1) else hidden).mean()

    first, second = attempt(lambda: weights(train(Fatal)), timeout=20)
    assert "out of memory" in second.error
    assert "lost the other ranks" in first.error


def test_a_killed_rank_ends_the_job():
    class Killed(programs.Healthy):
        def loss(self, x, run):
            if (run.index, run.rank) == (2, 1):
                os.kill(os.getpid(), signal.SIGKILL)
            return super().loss(x, run)

    first, second = attempt(lambda: weights(train(Killed)), timeout=20)
    assert second.error == "DIED"
    assert "RuntimeError" in first.error


class SkipsABackward(programs.Gan):
    skipped_step = 2

    def update(self, run, loss, optimizer):
        if (run.index, run.rank) != (self.skipped_step, 1) or optimizer.param_groups[0]["params"][0] is not self.stem[
            0
        ].weight:
            super().update(run, loss, optimizer)


@pytest.mark.parametrize("step", [2, 4])
def test_a_skipped_manual_backward_names_the_ranks_and_the_step(step):
    ranks = attempt(lambda: weights(train(type("At", (SkipsABackward,), {"skipped_step": step}))), timeout=20)
    assert f"rank 0: starting a synchronising backward in step {step} of epoch 0; rank 1: " in ranks[0].error
    assert ranks[1].error not in ("", "HANG")


@pytest.mark.skipif(TORCH < (1, 9), reason="torch does not count its collectives")
def test_also_when_the_rank_goes_on_to_block_in_a_collective():
    class ThenLogs(SkipsABackward):
        def step(self, x, optimizers, run):
            super().step(x, optimizers, run)
            dist.all_reduce(torch.ones(1))

    ranks = attempt(lambda: weights(train(ThenLogs)), timeout=20)
    assert "backward in step 2 of epoch 0; rank 1: waiting elsewhere" in ranks[0].error
    assert ranks[1].error != "HANG"


@pytest.mark.skipif(TORCH < (1, 9), reason="torch does not tell a group's time-out")
def test_a_rank_that_never_comes_meets_the_groups_time_out():
    class Stuck(programs.Healthy):
        def loss(self, x, run):
            time.sleep(9 * ((run.index, run.rank) == (2, 1)))
            return super().loss(x, run)

    def with_time_out():
        Stuck.ddp = (("process_group", dist.new_group(timeout=timedelta(seconds=6))),)
        return weights(train(Stuck))

    assert "time-out of 0:00:06" in attempt(with_time_out)[0].error


def test_a_slow_rank_is_not_out_of_step():
    class Slow(programs.Gan):
        def update(self, run, loss, optimizer):
            dist.all_reduce(torch.ones(1))
            if hasattr(run, "module") and (run.index, run.rank) == (1, 1) and not hasattr(self, "slept"):
                self.slept = time.sleep(5.5)
            super().update(run, loss, optimizer)

    assert_right(Slow)


def uneven(program, **arguments):
    module = module_for(build(program))
    module.program.register_buffer("broadcast_at_each_forward", torch.zeros(3))
    module.program.steps = 3 + dist.get_rank()
    return weights(fit(None, module, **arguments))


@pytest.mark.parametrize("program", [programs.Healthy, programs.Gan])
def test_loaders_of_different_lengths(program):
    ranks = attempt(lambda: uneven(program, max_epochs=2), timeout=20)
    assert "rank 0 has 3, rank 1 has 4 batches), so step 3 of epoch 0" in ranks[1].error
    assert "HANG" not in errors(ranks)


def test_different_lengths_do_not_matter_to_a_run_that_stops_earlier():
    first, second = launch(lambda: uneven(programs.Healthy, max_steps=2))
    assert all(torch.equal(value, second.value[name]) for name, value in first.value.items())


@pytest.mark.skipif(not (1, 5) <= LIGHTNING < (2, 5), reason="stock has collectives of its own at an epoch's end")
def test_streams_may_end_their_epochs_apart():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(2 + dist.get_rank()))

    def streamed():
        module = module_for(build(programs.Healthy))
        type(module).train_dataloader = lambda self: torch.utils.data.DataLoader(Stream())
        return weights(fit(None, module, max_steps=6, max_epochs=9))

    stock, patched = (launch(streamed, mode=mode)[0].value for mode in ("off", "on"))
    assert all(torch.equal(value, patched[name]) for name, value in stock.items())


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_failing_script_exits(where, tmp_path):
    done = run_python(Path(__file__).parent / "scripts" / "dying_rank.py", where, cwd=tmp_path, timeout=60)
    assert done.returncode == 1
    assert "rank 1 fails" in done.stderr or "lost the other ranks" in done.stderr
