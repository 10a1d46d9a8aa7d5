"""Each patch's job from the self-test, on this stack: its own fault with the patch off, and right with it on."""

import re

import pytest
import pytorch_lightning as pl
import wrapt
from harness.jobs import OFFERED, settings
from harness.releases import LIGHTNING, TORCH

from lightning_ddp_patches.catalogue import PATCHES
from lightning_ddp_patches.selftest.cluster import Cluster
from lightning_ddp_patches.selftest.jobs import JOBS
from lightning_ddp_patches.selftest.runner import RIGHT, run_job

MARKED_TWICE = "Expected to mark a variable ready only once"
# Such a rank ends by its group's time-out or by its peer's exit, so that a hang is told from a slow test.
WAITS_IN_VAIN = "the ranks are out of step|lost the other ranks|gloo/transport"

# How each job goes wrong without its patch, from each release on.
FAULTS = {
    "manual_backward": {(1, 0): MARKED_TWICE},
    "automatic_backward": {(1, 0): MARKED_TWICE},
    "rebuild_buckets": {(1, 0): "the ranks' weights differ"},
    "skipped_batch": {(1, 0): WAITS_IN_VAIN, (2, 3): "returning None in distributed training is not supported"},
    "model_to_device": {(1, 0): "Tensors must be CUDA and dense"},
    "spawn_memory": {(1, 0): "the weights are .* from those of one process|the ranks' weights differ"},
    "static_graph": {(1, 0): "expect_autograd_hooks_"},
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
NOT_ON_EDGES = ["manual_backward", "automatic_backward", "rebuild_buckets", "model_to_device", "spawn_memory"]


def run(name, timeout=60):
    return run_job(JOBS[name], pl.__name__, Cluster(), timeout)


@pytest.mark.parametrize(
    "name", [pytest.param(each.name, marks=[] if each.name in NOT_ON_EDGES else pytest.mark.edge) for each in PATCHES]
)
def test_a_patch(name, results):
    if name == "static_graph" and TORCH < (1, 9):
        results[name] = "not in torch"
        return
    with settings(enable=name if name in OFFERED else "") as installation:
        state = installation.states[name].state
        if state == "not needed":
            assert_not_needed(name)
            results[name] = state
            return
        assert state == "applied"
        patched = run(name)
    assert patched.result == RIGHT, f"{patched.detail}\n{patched.log}"
    assert not [each for each in patched.warnings if "had data for 7 of this epoch's 8 batches" not in each]

    fault = [fault for first, fault in FAULTS[name].items() if first <= LIGHTNING][-1]
    with settings(skip=name):
        skipped = run(name, timeout=8 if fault == WAITS_IN_VAIN else 60)
    assert re.search(fault, f"{skipped.detail}\n{skipped.log}"), skipped
    results[name] = "repairs"


def assert_not_needed(name):
    if name == "model_to_device":
        assert not isinstance(getattr(pl.utilities.data, "has_len_all_ranks", None), wrapt.FunctionWrapper)
    elif name == "spawn_memory":
        # Nothing parts ranks that share on purpose. `test_default_trainer.py` shows that spawned ones do not share.
        assert re.search(FAULTS[name][1, 0], run(name).detail)
