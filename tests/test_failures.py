"""An exception in backward, and a rank that dies."""

import os
import signal
from pathlib import Path

import pytest
from harness import programs
from harness.program import Program, assert_right, train, weights
from harness.programs import Explodes
from harness.ranks import attempt, run_python
from harness.releases import TORCH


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


@pytest.mark.parametrize("step", [0, 4])
@pytest.mark.parametrize("as_views", [False, True])
def test_every_rank_tries_again_after_torchs_buckets_have_left(step, as_views):
    assert_right(fails_in_a_healthy_backward((0, 1), step, gradient_as_bucket_view=as_views))


@pytest.mark.skipif(TORCH < (1, 9), reason="its group does not tell that nothing has left")
@pytest.mark.parametrize("step", [0, 4])
def test_one_rank_tries_again_before_any_has(step):
    assert_right(fails_in_a_healthy_backward((1,), step, bucket_cap_mb=25))


def test_one_rank_that_tries_again_after_that_needs_the_full_engine_and_says_so():
    program = fails_in_a_healthy_backward((1,), 4)
    for rank in attempt(lambda: weights(train(program)), timeout=20):
        assert "backward raised on rank 1 after some of its buckets had left" in rank.error
        assert "LIGHTNING_DDP_PATCHES_ENABLE=full_engine" in rank.error
    assert_right(program, enable="full_engine")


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


@pytest.mark.parametrize("engine", ["", "full_engine"])
def test_an_uncaught_exception_ends_every_rank(engine):
    class Fatal(programs.Healthy):
        def loss(self, x, run):
            hidden = self.stem(x)
            return self.head(Explodes.apply(hidden) if (run.index, run.rank) == (2, 1) else hidden).mean()

    first, second = attempt(lambda: weights(train(Fatal)), timeout=20, enable=engine)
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
    done = run_python(Path(__file__).parent / "scripts" / "dying_rank.py", where, cwd=tmp_path, timeout=60)
    assert done.returncode == 1
    assert "rank 1 fails" in done.stderr or "by peer" in done.stderr


def test_an_exception_after_the_last_parameters_gradient_is_the_users_own():
    class Late(Program):
        plain = True

        def step(self, x, optimizers, run):
            if run.index == 3 and run.model is not self:
                x.requires_grad_()
                inner = x * 1
                inner.register_hook(lambda _: 1 / 0)
                with pytest.raises(ZeroDivisionError):
                    run.backward(run.model(inner).mean())
            programs.descend(run, run.model(x).pow(2).mean(), optimizers[0])

    assert_right(Late)


@pytest.mark.skipif(TORCH < (1, 11), reason="static_graph= came in torch 1.11")
def test_with_a_static_graph_one_rank_tries_again_after_an_exception_before_any_gradient():
    class Early(Program):
        plain, ddp = True, (("static_graph", True),)

        def step(self, x, optimizers, run):
            if (run.index, run.rank) == (3, 1):
                output = run.model(x)
                output.register_hook(lambda _: 1 / 0)
                with pytest.raises(ZeroDivisionError):
                    run.backward(output.mean())
            programs.descend(run, run.model(x).pow(2).mean(), optimizers[0])

    assert_right(Early)
