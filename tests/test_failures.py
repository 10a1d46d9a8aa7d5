"""An exception in backward, and a rank that dies."""

import os
import signal
from pathlib import Path

import pytest
from harness import programs
from harness.program import Program, assert_right, train, weights
from harness.programs import Explodes
from harness.ranks import attempt, run_python


class Retry(Program):
    """The failure comes after some buckets have left: in the first step, a voted one and a steady one."""

    failing_ranks, steps = (0, 1), 9

    def step(self, x, optimizers, run):
        if run.index in (0, 2, 8) and run.rank in self.failing_ranks:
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
    assert second.error.startswith("DIED")
    assert "RuntimeError" in first.error


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_failing_script_exits(where, tmp_path):
    done = run_python(Path(__file__).parent / "scripts" / "dying_rank.py", where, cwd=tmp_path, timeout=60)
    assert done.returncode == 1
    assert "rank 1 fails" in done.stderr or "lost the other ranks" in done.stderr
