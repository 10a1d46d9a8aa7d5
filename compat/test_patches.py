"""Each patch on this stack, on two real ranks: the fault with the patch off, the right values with it on."""

import pytest
import pytorch_lightning as pl
import torch
import wrapt
from harness import programs
from harness.life_cycle import differences, run_script
from harness.placement import measure_loader
from harness.program import assert_right, build, fit, mismatch, module_for, outcome, weights
from harness.ranks import attempt, launch
from harness.releases import LIGHTNING

import lightning_ddp_patches


def state(patch):
    return lightning_ddp_patches.status()["lightning"][0]["patches"][patch]["state"]


def by_release(faults):
    return [fault for first, fault in faults.items() if first <= LIGHTNING][-1]


# Each patch, a program that needs it, and how that fails with the patch skipped, from each release on.
@pytest.mark.parametrize(
    ("patch", "program", "faults"),
    [
        ("manual_backward", programs.CheckpointedGan, {(1, 0): "marked twice"}),
        ("automatic_backward", programs.SharedCheckpoint, {(1, 0): "marked twice"}),
        ("rebuild_buckets", programs.Unfreezing, {(1, 0): "diverged"}),
        pytest.param(
            "skipped_batch",
            programs.NoneOnOneRank,
            {(1, 0): "out of step", (2, 3): "None refused"},
            marks=pytest.mark.edge,
        ),
    ],
)
def test_a_gradient_patch(patch, program, faults, results):
    assert state(patch) == "applied"
    assert outcome(program, skip=patch) == by_release(faults)
    assert_right(program)
    results[patch] = "repairs"


@pytest.mark.edge
def test_the_stand_in_loss_is_in_no_output():
    class Skips(programs.Healthy):
        def loss(self, x, run):
            skips = run.index == 3 or (run.index, run.rank) == (1, 1)
            return None if skips else {"loss": super().loss(x, run), "index": torch.tensor(run.index)}

    def outputs():
        module, seen = module_for(build(Skips)), []
        if LIGHTNING < (2, 0):
            type(module).training_epoch_end = lambda self, outputs: seen.extend(outputs)
        else:
            type(module).on_train_batch_end = lambda self, output, *_: seen.extend([output] if output else [])
        fit(None, module)
        return [int(output["index"]) for output in seen]

    # Stock 1.4.0 gives the last step's output in the place of each.
    expected = [[4] * 4, [4] * 3] if LIGHTNING == (1, 4, 0) else [[0, 1, 2, 4], [0, 2, 4]]
    assert [rank.value for rank in launch(outputs)] == expected


def test_model_to_device(results):
    if (1, 5) <= LIGHTNING < (1, 8):
        assert "must be CUDA" in attempt(measure_loader, skip="model_to_device")[0].error
        assert [rank.value for rank in launch(measure_loader)] == [[5, "meta"]] * 2
        results["model_to_device"] = "repairs"
    else:
        assert state("model_to_device") == "not needed"
        assert not isinstance(getattr(pl.utilities.data, "has_len_all_ranks", None), wrapt.FunctionWrapper)
        results["model_to_device"] = "not needed"


def test_spawn_memory(results, tmp_path):
    launcher = "ddp_spawn" if LIGHTNING >= (1, 5) else "ddp_cpu"
    reference = run_script(tmp_path / "reference", "reference", "fit-only", LIGHTNING_DDP_PATCHES="off")
    off = run_script(tmp_path / "off", launcher, "fit-only", LIGHTNING_DDP_PATCHES_SKIP="spawn_memory")
    if LIGHTNING < (2, 0, 8):
        assert differences(reference, off) == ["epoch1-rank0", "epoch1-rank1", "returned"]
        assert differences(reference, run_script(tmp_path / "on", launcher, "fit-only")) == []
        results["spawn_memory"] = "repairs"
    else:
        assert state("spawn_memory") == "not needed"
        assert differences(reference, off) == []

        def stays_shared():
            return next(fit(None, module_for(build(programs.Healthy)).share_memory()).parameters()).is_shared()

        assert all(rank.value for rank in launch(stays_shared))
        results["spawn_memory"] = "not needed"


def test_accumulation_ends_on_stocks_bits():
    """1.0 and 1.1 average every micro-batch, later releases only the last."""
    stock, patched = (launch(lambda: weights(fit(programs.Accumulating)), mode=mode) for mode in ("off", "on"))
    assert not mismatch(stock[0].value, patched[0].value, exact=True)


def test_patch_ddp(results):
    for program, fault in ((programs.Ppo, "marked twice"), (programs.Sac, "unfinished reduction")):
        assert outcome(program, mode="off") == fault
        assert_right(program)
    results["patch_ddp"] = "repairs"


@pytest.mark.parametrize(
    "name",
    [
        "Accumulating",
        "Gan",
        "GanWithPenaltyAndClosures",
        "LayerDrop",
        "BareBackward",
        "SparseEmbedding",
        "SwappedParameter",
        "TwoOutputsTwoBackwards",
        "FairscaleGan",
    ],
)
def test_other_programs(name):
    if name == "FairscaleGan":
        pytest.importorskip("fairscale")
    assert_right(getattr(programs, name))
