"""A Trainer with its logger, checkpoints, progress bar, sanity check and workers ends on stock's bits."""

import os
import re

import pytest
import torch
from harness.life_cycle import free_port
from harness.program import mismatch
from harness.ranks import launch, run_python, unwrapped
from harness.releases import LIGHTNING, running_ranks
from scripts import default_trainer

# Before 1.5 `ddp` needs a GPU. "running" is torchrun's way: the ranks are there before the script starts.
LAUNCHERS = ["running", "ddp_spawn", *["ddp"] * (LIGHTNING >= (1, 5)), *["ddp_fork"] * (LIGHTNING >= (1, 7))]
# Spawned ranks' shared memory is the one thing that this job needs repaired.
EXPECTED_LINES = r"lightning_ddp_patches: (first change by spawn_memory|version \S+ (is active|changed))"


def run(launcher, mode, folder, skip=""):
    def in_a_rank():
        os.chdir(folder)
        default_trainer.run(**running_ranks())

    folder.mkdir()
    if launcher == "running":
        said = "".join(message for rank in launch(in_a_rank, mode=mode) for message in rank.warnings)
    else:
        done = run_python(
            default_trainer.__file__,
            launcher,
            cwd=folder,
            MASTER_PORT=free_port(),
            LIGHTNING_DDP_PATCHES=mode,
            LIGHTNING_DDP_PATCHES_SKIP=skip,
        )
        assert done.returncode == 0, done.stderr[-4000:]
        assert re.search(r"lightning_ddp_patches: version \S+ is active", done.stdout + done.stderr)
        said = re.sub(EXPECTED_LINES, "", unwrapped(done.stderr))
    assert "the ranks share their parameter memory" in said if skip else "lightning_ddp_patches: " not in said
    assert list(folder.glob("**/checkpoints/*.ckpt"))
    return {path.stem: torch.load(path) for path in folder.glob("*.pt")}


@pytest.mark.edge
def test_under_every_launcher(results, tmp_path):
    # One reference serves all launchers. Stock's own `ddp_spawn` is wrong on the CPU before 2.0.8.
    stock = run("running", "off", tmp_path / "off")
    assert len(stock) == (8 if LIGHTNING >= (1, 3) else 6)
    for launcher in LAUNCHERS:
        patched = run(launcher, "on", tmp_path / launcher)
        assert patched.keys() == stock.keys()
        assert not {name: wrong for name in stock for wrong in mismatch(stock[name], patched[name], exact=True)}, (
            launcher
        )
    results["default Trainer"] = "same bits"


@pytest.mark.skipif(LIGHTNING != (2, 0, 7), reason="it runs on the last release that has the fault")
def test_a_real_spawn_has_the_fault_that_the_job_of_spawn_memory_sets_up(tmp_path):
    stock = run("running", "off", tmp_path / "off")
    spawned = run("ddp_spawn", "on", tmp_path / "spawned", skip="spawn_memory")
    assert mismatch(stock["fit-rank0"], spawned["fit-rank0"])
