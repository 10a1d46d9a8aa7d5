"""`selftest` and `status --check`, as a user runs them. `compat/` runs each job with its patch on and off."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import pytorch_lightning as pl
from harness.life_cycle import free_port
from harness.ranks import run_command, run_python
from harness.releases import LIGHTNING

from lightning_ddp_patches.catalogue import PATCHES
from lightning_ddp_patches.selftest.cluster import Cluster, Layout, slurm_as_torchrun
from lightning_ddp_patches.selftest.job import Job, WrongResult
from lightning_ddp_patches.selftest.jobs import JOBS
from lightning_ddp_patches.selftest.runner import run_job

pytestmark = pytest.mark.slow
COMMAND = ["-m", "lightning_ddp_patches"]
ISOLATED = ["unshare", "--map-root-user", "--net", "--mount"]
# A fresh process takes many seconds to import the newest stack.
on_the_old_stack = pytest.mark.skipif(LIGHTNING[:2] != (1, 6), reason="runs on the old stack")


def selftest(folder, *arguments, **variables):
    return run_python(*COMMAND, "selftest", *arguments, cwd=folder, CUDA_VISIBLE_DEVICES="", **variables)


def results_of(done):
    return {row["job"]: row["result"] for row in json.loads(done.stdout)["jobs"]}


def fork_with(folder, change):
    """The path on which Lightning is a fork, with these lines added."""
    copy = shutil.copytree(Path(pl.__file__).parent, folder / "fork" / pl.__name__)
    with (copy / "__init__.py").open("a") as file:
        file.write(f'\n__version__ += "+acme"\n{change}\n')
    return os.pathsep.join(filter(None, [str(copy.parent), os.environ.get("PYTHONPATH")]))


def test_it_passes_on_each_package_and_leaves_nothing_behind(tmp_path):
    done = selftest(tmp_path, TMPDIR=str(tmp_path), LIGHTNING_DDP_PATCHES_REPORT="report.json")
    assert done.returncode == 0, done.stdout + done.stderr
    rows = re.findall(r"^  (\w+) +(?:applied +)?right ", done.stdout, re.MULTILINE)
    packages = re.findall(r"^(pytorch_lightning|lightning\.pytorch) ", done.stdout, re.MULTILINE)
    assert len(packages) == (2 if LIGHTNING >= (2, 3) else 1)
    assert rows.count("manual_backward") == rows.count("healthy") == len(packages)
    assert ("spawn_memory" in rows, "rank_seeds" in rows) == (LIGHTNING < (2, 0, 8), False)
    assert not list(tmp_path.iterdir())


@on_the_old_stack
def test_it_fails_with_the_gradient_patches_skipped_and_goes_on(tmp_path):
    jobs = ["manual_backward", "automatic_backward", "rebuild_buckets", "keep_order"]
    skipped = {"LIGHTNING_DDP_PATCHES_SKIP": ",".join(jobs[:2]), "LIGHTNING_DDP_PATCHES_ENABLE": "keep_order"}
    done = selftest(tmp_path, "--json", *jobs, **skipped)
    assert (done.returncode, json.loads(done.stdout)["passed"]) == (1, False)
    assert results_of(done) == dict(zip(jobs, ["failed", "failed", "failed", "right"]))


@on_the_old_stack
def test_it_fails_on_a_fork_whose_manual_backward_doubles_the_loss(tmp_path):
    change = (
        "_backward = LightningModule.manual_backward\n"
        "LightningModule.manual_backward = lambda self, loss, *rest: _backward(self, 2 * loss, *rest)"
    )
    done = selftest(tmp_path, "--json", "manual_backward", "samplers", PYTHONPATH=fork_with(tmp_path, change))
    assert (done.returncode, results_of(done)) == (1, {"manual_backward": "wrong", "samplers": "right"})


@on_the_old_stack
def test_status_check_fails_only_if_a_patch_is_unable_to_apply(tmp_path):
    check = [*COMMAND, "status", "--check"]
    assert run_python(*check, cwd=tmp_path, LIGHTNING_DDP_PATCHES_SKIP="samplers").returncode == 0
    done = run_python(*check, cwd=tmp_path, PYTHONPATH=fork_with(tmp_path, "del LightningModule.manual_backward"))
    assert done.returncode == 1
    assert "manual_backward is unable to apply to pytorch_lightning" in done.stderr


@on_the_old_stack
def test_torchrun_on_two_hosts_behind_a_firewall(tmp_path):
    """One host has two ranks and the other has one. Only MASTER_PORT and gloo's interface are open."""
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.call([*ISOLATED, "true"]):
        pytest.skip("this machine lets us make no network namespace")
    node = (
        'exec "$0" -m torch.distributed.run --nnodes=2 --node_rank=$RANK --nproc_per_node=$((2 - RANK)) '
        "--master_addr=$MASTER_ADDR --master_port=$MASTER_PORT -m lightning_ddp_patches selftest --json "
        "manual_backward spawn_memory samplers uneven_inputs logged_values monitored_values"
    )
    hosts = [*ISOLATED, "sh", Path(__file__).parents[1] / "scripts" / "two_hosts.sh", "firewall"]
    done = run_command(*hosts, "sh", "-c", node, sys.executable, cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout)["size"] == 3
    assert set(results_of(done).values()) == {"right"}


@on_the_old_stack
def test_every_task_of_srun_exits_with_the_verdict_and_the_first_prints_it(tmp_path):
    step = {"SLURM_NTASKS": "2", "SLURM_NODELIST": "127.0.0.1", "MASTER_PORT": free_port()}

    def task(rank):
        variables = {**step, "SLURM_PROCID": rank, "SLURM_LOCALID": rank, "LIGHTNING_DDP_PATCHES_SKIP": "set_epoch"}
        return selftest(tmp_path, "--json", "set_epoch", "logged_values", **variables)

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(task, "01")
    assert (first.returncode, second.returncode, second.stdout) == (1, 1, "")
    assert results_of(first) == {"set_epoch": "wrong", "logged_values": "right"}


def test_what_slurm_says():
    task = {"SLURM_PROCID": "5", "SLURM_LOCALID": "1", "SLURM_NTASKS": "8", "SLURM_JOB_ID": "7001234"}
    found = slurm_as_torchrun({**task, "SLURM_NODELIST": "gpu[03-05,09],big1"})
    assert found == {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "MASTER_ADDR": "gpu03", "MASTER_PORT": "16234"}
    assert slurm_as_torchrun({**task, "ENVIRONMENT": "BATCH"}) == {}
    assert slurm_as_torchrun({**task, "ENVIRONMENT": "BATCH", "SLURM_STEP_NUM_TASKS": "6"})["WORLD_SIZE"] == "6"
    assert slurm_as_torchrun({**task, "TORCHELASTIC_RUN_ID": "torchrun under srun"}) == {}


class Hangs(Job):
    def run(self):
        time.sleep(600)


class Dies(Job):
    def on_train_start(self):
        if self.global_rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)


def test_a_job_that_hangs_or_dies_says_so():
    hung = run_job(Hangs, pl.__name__, Cluster(), timeout=3)
    assert (hung.result, hung.detail) == ("failed", "rank 0: no end after 3 s")
    assert "test_selftest.py" in hung.log
    assert run_job(Dies, pl.__name__, Cluster(), timeout=60).detail == "rank 1: it died with exit code -9"


@on_the_old_stack
def test_spawned_ranks_serve_where_a_fork_cannot_use_cuda():
    assert run_job(JOBS["manual_backward"], pl.__name__, Cluster(start_method="spawn"), timeout=60).result == "right"


def test_a_nan_on_a_later_rank_is_wrong():
    job = Job.build(pl, Layout())
    notes = [{"steps": [], "weights": job.weights()} for _ in range(2)]
    job.check_weights(notes)
    notes[1]["weights"][0] = float("nan")
    with pytest.raises(WrongResult):
        job.check_weights(notes)


def test_every_patch_has_a_job():
    assert {patch.name for patch in PATCHES} <= set(JOBS)
