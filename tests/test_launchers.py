"""Installing is enough: no import, under every launcher."""

import pytest
from harness.life_cycle import differences, free_port, run_script
from harness.ranks import run_python
from harness.releases import LIGHTNING, TORCH

pytestmark = pytest.mark.slow
SPAWN = "ddp_spawn" if LIGHTNING >= (1, 5) else "ddp_cpu"

# A fresh process takes many seconds to import it, and compat/ runs each of its launchers.
not_on_the_newest = pytest.mark.skipif(LIGHTNING >= (2, 6), reason="runs on the old stack")


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return run_script(tmp_path_factory.mktemp("reference") / "run", "reference", LIGHTNING_DDP_PATCHES="off")


@pytest.mark.skipif(LIGHTNING < (1, 5), reason="ddp needs a GPU")
def test_ddp_and_its_checkpoint_without_the_package(reference, tmp_path):
    assert differences(reference, run_script(tmp_path / "run", "ddp")) == []
    load = (
        "import sys, torch; sys.modules['lightning_ddp_patches'] = None\n"
        "saved, weights = torch.load('epoch3.ckpt')['state_dict'], torch.load('epoch3-rank0.pt')\n"
        "assert list(saved) == list(weights) and all(torch.equal(saved[key], weights[key]) for key in saved)"
    )
    assert run_python("-c", load, cwd=tmp_path / "run").returncode == 0
    assert b"lightning_ddp_patches" not in (tmp_path / "run" / "epoch3.ckpt").read_bytes()


def test_spawn(reference, tmp_path):
    assert differences(reference, run_script(tmp_path / "run", SPAWN)) == []


@not_on_the_newest
@pytest.mark.skipif(LIGHTNING < (1, 5) or TORCH < (1, 10), reason="no torchrun on the CPU")
def test_torchrun(reference, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    saved = run_script(tmp_path / "run", "ddp", through=[*torchrun, f"--master_port={free_port()}"])
    assert differences(reference, saved) == []


def test_the_script_is_wrong_on_stock(reference, tmp_path):
    saved = run_script(tmp_path / "run", SPAWN, "fit-only", LIGHTNING_DDP_PATCHES="off")
    assert differences({name: reference[name] for name in ("epoch1-rank0", "returned")}, saved)
