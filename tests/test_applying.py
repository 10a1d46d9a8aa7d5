"""Imports, settings, forks and undo."""

import importlib.util
import json
import multiprocessing
import sys
import threading
import warnings

import pytest
import pytorch_lightning as pl
import wrapt
from harness import programs
from harness.program import assert_right, fit, mismatch, weights
from harness.ranks import run_python, switch
from harness.releases import LIGHTNING, strategy_class

import lightning_ddp_patches
from lightning_ddp_patches.diagnostics.status import render
from lightning_ddp_patches.patching.versions import release_of
from lightning_ddp_patches.releases.lightning import internals_of

SEAMS = internals_of(release_of(pl.__version__))
ALWAYS = ["manual_backward", "automatic_backward", "rebuild_buckets", "skipped_batch"]
PRINT_STATE = "print(lightning_ddp_patches.status()['lightning'][0]['patches']['manual_backward']['state'])"


def in_a_fork(function):
    """Each test changes the process, so it gets one of its own."""

    def child():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                value = function()
            except Exception as error:
                value = error
        theirs.send((value, [str(each.message) for each in caught if "lightning_ddp_patches" in str(each.message)]))

    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    try:
        assert ours.poll(60)
        return ours.recv()
    finally:
        process.kill()
        process.join()


def states():
    (found,) = (each for each in lightning_ddp_patches.status()["lightning"] if each["package"] == "pytorch_lightning")
    return {name: patch["state"] for name, patch in found["patches"].items()}


def wrapped():
    """Every attribute of Lightning's and torch's modules and classes that is one of our wrappers."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(("pytorch_lightning", "torch"))]
    values = [value for module in modules for value in list(getattr(module, "__dict__", {}).values())]
    holders = [*modules, *(value for value in values if issubclass(type(value), type))]
    return {
        name
        for holder in holders
        for name, value in list(getattr(holder, "__dict__", {}).items())
        if issubclass(type(value), wrapt.FunctionWrapper)
    }


def as_fork(version=None, change=None, **settings):
    def apply():
        lightning_ddp_patches.undo()
        pl.__version__ = version or pl.__version__
        sys.modules.pop("lightning_fabric", None)  # which is patched apart from the Trainer
        if change:
            change()
        switch(**settings)
        return states(), wrapped()

    return in_a_fork(apply)


def test_a_process_without_lightning_is_silent_and_imports_nothing_heavy(tmp_path):
    code = "import sys; print(sorted({'lightning_ddp_patches', 'torch', 'wrapt', 'packaging'} & set(sys.modules)))"
    done = run_python("-c", code, cwd=tmp_path, LIGHTNING_DDP_PATCHES="nonsense")
    assert (done.stdout, done.stderr) == ("['lightning_ddp_patches']\n", "")


@pytest.mark.parametrize(
    "imports",
    [
        "import lightning_ddp_patches, pytorch_lightning",
        "import pytorch_lightning, lightning_ddp_patches, importlib; importlib.reload(lightning_ddp_patches)",
    ],
)
@pytest.mark.slow
def test_by_import_alone_in_either_order_and_twice(imports, tmp_path):
    run = SEAMS.runs[0]
    code = (
        f"import sys; sys.path += {sys.path!r}; {imports}; {PRINT_STATE}\n"
        f"target = vars(pytorch_lightning.{run.module}.{run.path.split('.')[0]})[{run.name!r}]\n"
        "print(type(target.__wrapped__).__name__, lightning_ddp_patches.status()['auto_apply'])"
    )
    done = run_python("-S", "-c", code, cwd=tmp_path)  # -S: without the .pth file
    assert done.stdout.split() == ["applied", "function", "False"], done.stderr


@pytest.mark.slow
def test_an_unknown_mode_fails_the_import_of_lightning(tmp_path):
    done = run_python("-c", "import pytorch_lightning", cwd=tmp_path, LIGHTNING_DDP_PATCHES="of")
    assert "'of' is not a mode. The valid values are: on, off, audit, strict" in done.stderr


def test_an_unknown_patch_name_lists_the_valid_ones():
    error, _ = as_fork(skip="manual_backward,manual")
    assert isinstance(error, ValueError)
    assert "'manual'" in str(error)
    assert all(name in str(error) for name in [*ALWAYS, "model_to_device", "spawn_memory"])


@pytest.mark.parametrize("typed", ["1", "True", " yes ", "ON", ""])
def test_on_however_it_is_typed(typed):
    (found, _), said = as_fork(mode=typed)
    assert (found, said) == (states(), [])


@pytest.mark.parametrize("typed", [" Off ", "0", "FALSE", "No"])
def test_off_wraps_nothing_however_it_is_typed(typed):
    (found, wrappers), said = as_fork(mode=typed)
    assert (set(found.values()), wrappers, said) == ({"switched off"}, set(), [])


def test_skip_however_it_is_typed():
    (found, _), _ = as_fork(skip=" Automatic_Backward , spawn_memory,")
    assert [found[name] for name in ALWAYS] == ["applied", "switched off", "applied", "switched off"]


@pytest.mark.parametrize("suffix", ["+acme", "-acme", "rc1", ".dev0", ".post0", "_internal build"])
def test_a_forks_version_string(suffix):
    (found, _), said = as_fork(pl.__version__ + suffix)
    assert (found, said) == (states(), [])


@pytest.mark.parametrize("version", ["0.9.0", "nightly"])
def test_an_unsupported_version_changes_nothing_and_warns_once(version):
    (found, wrappers), said = as_fork(version)
    states = {state for name, state in found.items() if name not in ("rank_seeds", "keep_order", "exact_evaluation")}
    assert (states, wrappers, len(said)) == ({"unable to apply"}, set(), 1)
    assert version in said[0]


def remove(target):
    return lambda: setattr(target.owner("pytorch_lightning"), target.name, None)


def test_a_changed_target_stops_only_the_patch_that_needs_it():
    (found, _), said = as_fork(change=remove(SEAMS.step_result))
    assert [found[name] for name in ALWAYS] == ["applied"] * 3 + ["unable to apply"]
    assert len(said) == 1
    assert SEAMS.step_result.path in said[0]


def test_strict_makes_that_an_error():
    error, _ = as_fork(change=remove(SEAMS.step_result), mode="strict")
    assert "unable to apply" in str(error)


@pytest.mark.skipif(LIGHTNING < (2, 2), reason="a future release has the newest shape")
def test_a_future_release_is_patched_whole_or_not_at_all():
    (found, _), said = as_fork("2.99.0")
    assert [found[name] for name in ALWAYS] == ["applied"] * 4
    assert ["untested" in message for message in said] == [True]
    (found, wrappers), said = as_fork("2.99.0", remove(SEAMS.step_result))
    assert ("applied" not in found.values(), wrappers, len(said)) == (True, set(), 1)


@pytest.mark.skipif(LIGHTNING < (1, 6), reason="strategies have no backward of their own")
def test_a_subclassed_strategy_keeps_its_changes():
    class Doubling(strategy_class()):
        def backward(self, loss, *args, **kwargs):
            return super().backward(2 * loss, *args, **kwargs)

    class Doubled(programs.SharedCheckpoint):
        def loss(self, x, run):
            return super().loss(x, run) * (1 if hasattr(run, "module") else 2)

    assert_right(Doubled, lambda program: fit(program, strategy=Doubling).program)


@pytest.mark.skipif(LIGHTNING < (1, 6), reason="strategies have no backward of their own")
def test_a_strategy_whose_backward_goes_around_the_precision_plugin():
    class Direct(strategy_class()):
        def backward(self, loss, *_, **__):
            loss.backward()

    assert_right(programs.SharedCheckpoint, lambda program: fit(program, strategy=Direct).program)


def test_undo_restores_every_attribute():
    def cycle():
        before = wrapped()
        lightning_ddp_patches.undo()
        lightning_ddp_patches.undo()
        return before, wrapped(), set(states()[name] for name in ALWAYS)

    (before, after, found), _ = in_a_fork(cycle)
    assert SEAMS.hooks.name in before
    assert (after, found) == (set(), {"switched off"})


def test_a_fit_leaves_no_wrapper_and_no_thread_behind():
    def how(program):
        before = wrapped(), threading.active_count()
        model = fit(program).program
        assert (wrapped(), threading.active_count()) == before
        return model

    assert_right(programs.Gan, how)
    assert_right(programs.NoneOnOneRank, how)


@pytest.mark.skipif(not importlib.util.find_spec("lightning"), reason="needs the lightning package")
def test_both_packages_in_one_process():
    import lightning.pytorch

    def how(program):
        first = weights(fit(program, callbacks=[lightning_ddp_patches.ParameterReport()]))
        second = fit(program, package=lightning.pytorch, callbacks=[lightning_ddp_patches.ParameterReport()])
        assert not mismatch(first, weights(second), exact=True)
        return second.program

    assert_right(programs.NoneOnOneRank, how)
    assert_right(programs.CheckpointedGan, how)


@pytest.mark.slow
def test_the_status_command(tmp_path):
    done = run_python(
        "-m", "lightning_ddp_patches", "status", "--json", cwd=tmp_path, LIGHTNING_DDP_PATCHES_SKIP="skipped_batch"
    )
    status = json.loads(done.stdout)
    patches = status["lightning"][0]["patches"]
    assert (status["auto_apply"], status["lightning"][0]["version"]) == (True, pl.__version__)
    assert patches["skipped_batch"] == {"state": "switched off", "reason": "named in LIGHTNING_DDP_PATCHES_SKIP"}
    assert patches["spawn_memory"]["state"] == ("applied" if LIGHTNING < (2, 0, 8) else "not needed")
    assert "skipped_batch       switched off" in render(status)
