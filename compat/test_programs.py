"""More programs on this stack, on two real ranks, beside the one job that each patch has in `test_patches.py`."""

import time
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from harness import programs
from harness.jobs import Job, rank, run
from harness.program import assert_right, build, fit, mismatch, module_for, outcome, weights
from harness.ranks import launch
from harness.releases import LIGHTNING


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
    assert [each.value for each in launch(outputs)] == expected


class Slow(pl.callbacks.ModelCheckpoint):
    def format_checkpoint_name(self, *args, **kwargs):
        time.sleep(0.5 * rank())
        return super().format_checkpoint_name(*args, **kwargs)


@pytest.mark.edge
@pytest.mark.skipif(LIGHTNING >= (1, 2), reason="only rank 0 looks whether a name is taken")
def test_a_slow_rank_names_the_checkpoint_that_rank_zero_wrote():
    class Saves(Job):
        def run(self):
            best = Slow(filepath="saved/best")
            self.make_trainer(checkpoint_callback=best).fit(self)
            self.notes["best"] = Path(best.best_model_path).name

    stock = "best.ckpt" if hasattr(Slow, "file_exists") else "best-v0.ckpt"
    assert [each["best"] for each in run(Saves, mode="off")] == ["best.ckpt", stock]
    assert [each["best"] for each in run(Saves)] == ["best.ckpt"] * 2


def test_accumulation_ends_on_stocks_bits():
    """1.0 and 1.1 average every micro-batch, later releases only the last."""
    stock, patched = (launch(lambda: weights(fit(programs.Accumulating)), mode=mode) for mode in ("off", "on"))
    assert not mismatch(stock[0].value, patched[0].value, exact=True)


@pytest.mark.edge
def test_patch_ddp(results):
    for program, fault in ((programs.Ppo, "marked twice"), (programs.Sac, "unfinished reduction")):
        assert outcome(program, mode="off") == fault
        assert_right(program)
    results["patch_ddp"] = "repairs"


@pytest.mark.parametrize(
    "name",
    [
        "Accumulating",
        "CheckpointedGan",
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
