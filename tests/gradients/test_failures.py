"""An exception in backward, and a rank that dies."""

import os
import signal
from pathlib import Path

import pytest
from harness import programs
from harness.program import train, weights
from harness.programs import Explodes
from harness.ranks import attempt, run_python


@pytest.mark.parametrize("enable", ["", "full_engine"])
def test_an_uncaught_exception_ends_every_rank(enable):
    class Fatal(programs.Healthy):
        def loss(self, x, run):
            hidden = self.stem(x)
            return self.head(Explodes.apply(hidden) if (run.index, run.rank) == (2, 1) else hidden).mean()

    first, second = attempt(lambda: weights(train(Fatal)), timeout=20, enable=enable)
    assert "out of memory" in second.error
    assert "by peer" in first.error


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
@pytest.mark.slow
def test_a_failing_script_exits(where, tmp_path):
    done = run_python(Path(__file__).parents[1] / "scripts" / "dying_rank.py", where, cwd=tmp_path, timeout=60)
    assert done.returncode == 1
    assert "rank 1 fails" in done.stderr or "by peer" in done.stderr
