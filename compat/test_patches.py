"""Each patch's job from the self-test, on this stack: its own fault with the patch off, and right with it on."""

import re

import pytest
import pytorch_lightning as pl
from harness.jobs import OFFERED, settings
from harness.releases import LIGHTNING, TORCH

from lightning_ddp_patches.catalogue import PATCHES
from lightning_ddp_patches.selftest.cluster import Cluster
from lightning_ddp_patches.selftest.jobs import JOBS
from lightning_ddp_patches.selftest.jobs.rebuild_buckets import Unfreezing
from lightning_ddp_patches.selftest.runner import RIGHT, run_job

MARKED_TWICE = "Expected to mark a variable ready only once"
# Such a rank ends by its group's time-out or by its peer's exit, so that a hang is told from a slow test.
WAITS_IN_VAIN = "ranks-stuck|gloo/transport|did not end"
UNFINISHED = "Expected to have finished reduction|has parameters that were not used"  # as 2.x rewords it

# How each job goes wrong without its patch, from each release on.
FAULTS = {
    "manual_backward": {(1, 0): MARKED_TWICE},
    "automatic_backward": {(1, 0): MARKED_TWICE},
    "rebuild_buckets": {(1, 0): "the ranks' weights differ", (1, 2): UNFINISHED},  # torch 1.7 goes on in silence
    "skipped_batch": {(1, 0): WAITS_IN_VAIN, (2, 3): "returning None in distributed training is not supported"},
    "model_to_device": {(1, 0): "Tensors must be CUDA and dense"},
    "spawn_memory": {(1, 0): "the weights are .* from those of one process|the ranks' weights differ"},
    "static_graph": {(1, 0): "expect_autograd_hooks_"},
    "buffers": {(1, 0): "sparse|Sparse"},
    "fabric": {(1, 9): UNFINISHED},
    "samplers": {(1, 0): "You seem to have configured a sampler", (1, 7): "the samples of each epoch"},
    "set_epoch": {(1, 0): "rank 0's order in epoch 1"},
    "uneven_inputs": {(1, 0): WAITS_IN_VAIN},
    "logged_values": {(1, 0): "class 0's mean: 5.5, and not 1.5"},
    "monitored_values": {(1, 0): r"the ranks' rates: \[0.025, 0.05\]"},
    "stop_together": {(1, 0): WAITS_IN_VAIN},
    "progress_bar": {(1, 0): "the ranks' totals: "},
    "rank_seeds": {(1, 0): "the number of different draws: 4, and not 8"},
    "keep_order": {(1, 0): "the order: "},
    "exact_evaluation": {(1, 0): r"the validation mean: 1\.66"},
}
LACKS = {
    "static_graph": TORCH < (1, 9) and "not in torch",
    "fabric": LIGHTNING < (1, 9) and "no Fabric",
    "cpu_tensors": LIGHTNING < (1, 3) and "not covered",
}


def run(job, timeout=60):
    return run_job(job, pl.__name__, Cluster(), timeout)


def assert_right(job):
    result = run(job)
    assert result.result == RIGHT, f"{result.detail}\n{result.log}"
    assert not [each for each in result.warnings if "had data for 7 of this epoch's 8 batches" not in each]


def assert_fault(job, fault):
    result = run(job, timeout=8 if fault == WAITS_IN_VAIN else 60)
    assert result.result != RIGHT
    assert re.search(fault, f"{result.detail}\n{result.log}"), result


@pytest.mark.edge
@pytest.mark.parametrize("name", [patch.name for patch in PATCHES])
def test_a_patch(name, results):
    if LACKS.get(name):
        results[name] = LACKS[name]
        return
    with settings(enable=name if name in OFFERED else "") as installation:
        state = installation.states[name].state
        if state == "applied":
            assert_right(JOBS[name])
    if state != "applied":
        assert state == "not needed"
        assert_not_needed(name)
        results[name] = state
    elif name == "cpu_tensors":  # gloo takes them. `tests/metrics/test_cpu_tensors.py` has a group that does not
        results[name] = "runs"
    else:
        with settings(skip=name):
            assert_fault(JOBS[name], [fault for first, fault in FAULTS[name].items() if first <= LIGHTNING][-1])
        results[name] = "repairs"


@pytest.mark.edge
def test_rebuild_buckets_also_takes_in_a_layer_that_is_unfrozen():
    with settings(skip="rebuild_buckets"):
        assert_fault(Unfreezing, "the ranks' weights differ")
    with settings():
        assert_right(Unfreezing)


@pytest.mark.edge
def test_a_healthy_job_ends_on_stocks_bits():
    with settings():
        assert_right(JOBS["healthy"])


def assert_not_needed(name):
    # That job shares the weights by hand. `test_default_trainer.py` shows that real spawned ranks end on stock's bits.
    if name != "spawn_memory":
        with settings(mode="off"):
            assert_right(JOBS[name])
