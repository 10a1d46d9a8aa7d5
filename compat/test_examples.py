"""Each example fails on stock, and learns with identical ranks when the package is on."""

import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from harness.life_cycle import free_port
from harness.program import mismatch
from harness.ranks import run_python
from harness.releases import LIGHTNING

KEPT_APART = Path(sys.prefix, "kept-apart")  # where noxfile.py puts what only the examples need
pytestmark = pytest.mark.skipif(not KEPT_APART.exists(), reason="this stack does not run the examples")
EXAMPLES = Path(__file__).parents[1] / "examples"
# Each process takes seconds to import the newest stack, and other tests cover these faults there.
on_the_demos_stack = pytest.mark.skipif(LIGHTNING >= (2, 0), reason="it runs on 1.6")


@pytest.fixture(autouse=True)
def with_scipy(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(KEPT_APART / "scipy"))


def trained(folder, script, *arguments):
    folder.mkdir(exist_ok=True)
    done = run_python(EXAMPLES / script, *arguments, cwd=folder)
    assert done.returncode == 0, done.stderr[-4000:]
    for before, after in re.findall(r"loss: (\S+) -> (\S+)", done.stdout) if script != "gan.py" else ():
        assert float(after) < float(before) / 4
    assert script == "gan.py" or "loss: " in done.stdout
    return identical_weights(folder)


def identical_weights(folder):
    first, second = (torch.load(folder / f"rank{rank}.pt") for rank in range(2))
    assert not mismatch(first, second, exact=True)
    return first


def stock_error(folder, script, *arguments):
    return run_python(EXAMPLES / script, *arguments, cwd=folder, LIGHTNING_DDP_PATCHES="off").stderr


def test_the_gan_on_one_node_and_on_two(tmp_path):
    crash = "Expected to have finished reduction|has parameters that were not used"  # 2.x rewords it
    assert re.search(crash, stock_error(tmp_path, "gan.py", "--epochs=1"))
    one_node = trained(tmp_path / "one", "gan.py", "--epochs=1")
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]

    def node(rank):
        return run_python(
            *torchrun, f"--node_rank={rank}", EXAMPLES / "gan.py", "--epochs=1", "--nodes=2", cwd=tmp_path
        )

    with ThreadPoolExecutor() as pool:
        for done in pool.map(node, range(2)):
            assert done.returncode == 0, done.stderr[-4000:]
    assert not mismatch(one_node, identical_weights(tmp_path), exact=True)


def test_the_longformer(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(KEPT_APART / "transformers"), prepend=os.pathsep)
    assert "Expected to mark a variable ready only once" in stock_error(tmp_path, "longformer.py")
    trained(tmp_path, "longformer.py")


@on_the_demos_stack
@pytest.mark.parametrize(
    ("agent", "fails_with", "works_with"),
    [("ppo", ["--find-unused-parameters"], []), ("sac", [], ["--find-unused-parameters"])],
)
def test_an_agent_gets_the_result_of_stocks_good_setting_from_the_bad_one(agent, fails_with, works_with, tmp_path):
    assert "RuntimeError: Expected to" in stock_error(tmp_path, "agents.py", agent, *fails_with)
    assert "Error" not in stock_error(tmp_path, "agents.py", agent, *works_with)
    patched = trained(tmp_path / "patched", "agents.py", agent, *fails_with)
    assert not mismatch(identical_weights(tmp_path), patched, exact=True)


def test_the_classifier_beside_one_device_and_stock(tmp_path):
    done = run_python(EXAMPLES / "classifier.py", cwd=tmp_path, timeout=400)
    assert done.returncode == 0, done.stderr[-4000:]
    rows = {cells[0]: cells[1:] for cells in (re.split(r"   +", line) for line in done.stdout.splitlines()[1:])}
    alone, stock, patched = ({key: cells[n] for key, cells in rows.items()} for n in range(3))
    assert "MisconfigurationException" in stock["epochs"] or " / " in stock["sum of weights"]
    assert not any(" / " in value for value in patched.values())
    best = float(patched["best loss, as Lightning has it"])
    assert best == pytest.approx(float(patched["true loss of that checkpoint"]), abs=2e-4)
    assert best == pytest.approx(float(alone["true loss of that checkpoint"]), rel=0.25)


@on_the_demos_stack
def test_the_denoiser_finishes_on_stock_and_the_audit_says_what_is_wrong(tmp_path):
    done = run_python(EXAMPLES / "denoiser.py", cwd=tmp_path, LIGHTNING_DDP_PATCHES="audit")
    assert done.returncode == 0, done.stderr[-4000:]
    codes = re.findall(r"lightning_ddp_patches: (?:Advice: )?\[(\S+)\] ", done.stderr)
    assert sorted(codes) == ["padded-evaluation", "same-batches", "same-random-numbers"]
