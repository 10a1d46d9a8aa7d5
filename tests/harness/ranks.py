"""Runs a function on real gloo ranks, on loopback, within a time limit."""

import faulthandler
import gc
import importlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

import pytorch_lightning  # noqa: F401
import torch
import torch.distributed as dist

from lightning_ddp_patches import _startup, undo
from lightning_ddp_patches.patching.settings import JOB_VARIABLE

# Newer torch imports much at an optimizer's first step. Do that once, and not in every rank.
torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1).step()
for _name in (
    "algorithms.ddp_comm_hooks.post_localSGD_hook",
    "_sharded_tensor",
    "optim",
    "_shard.sharded_tensor",
):  # and a fit imports these
    with suppress(ImportError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that one of them is deprecated
        importlib.import_module(f"torch.distributed.{_name}")

LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "MASTER_ADDR": "127.0.0.1",
    "OMP_NUM_THREADS": "1",
}

SIMULATED = "simulated"  # the name of a backend, and of its device
_device = torch.device("cpu")
_at_import = dict(_startup.installations)


def unwrapped(message):
    """Return a message of the package's on one line."""
    return " ".join(message.split())


class Rank(NamedTuple):
    value: Any = None
    error: str = ""
    warnings: tuple = ()

    def said(self, words):
        return [message for message in self.warnings if words in message]


def switch(mode="on", skip="", enable=""):
    """Apply the package anew, as an import with these settings would."""
    os.environ.update(LIGHTNING_DDP_PATCHES=mode, LIGHTNING_DDP_PATCHES_SKIP=skip, LIGHTNING_DDP_PATCHES_ENABLE=enable)
    undo()
    _startup.installations.clear()
    _startup.watch()


def _is_applied_by_default():
    """Return True if this process has the package as a plain import leaves it. Applying it anew takes time."""
    variables = [name for name, value in os.environ.items() if name.startswith("LIGHTNING_DDP_PATCHES") and value]
    return _startup.installations == _at_import and set(variables) <= {JOB_VARIABLE}


def device():
    """Where this rank trains: on the CPU, unless its backend is the simulated one."""
    return _device


def _simulate_device():
    from .simulated.backend import set_up  # which older torch cannot import

    global _device
    _device = set_up()


def _main(function, rank, count, folder, group_timeout, backend, settings):
    os.setsid()  # so that its loader workers end with it
    gc.freeze()  # or a collection would copy all of the memory that it shares with pytest
    gc.set_threshold(700)  # Python's own, which noxfile.py has raised
    os.chdir(folder)
    # What an aborting rank prints belongs in its outcome, and not in the test log.
    log = open(f"{rank}.log", "w")  # noqa: SIM115
    os.dup2(log.fileno(), 2)
    faulthandler.enable(log)
    os.environ.update(LOOPBACK)
    # NCCL takes two ranks on one GPU only if they seem to be on two hosts.
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.set_num_threads(1)
    # A loader worker never starts if it is forked while gloo's thread frees a tensor. Stock's own can do that.
    os.register_at_fork(before=lambda: time.sleep(0.03))
    value, error = None, ""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            if backend == SIMULATED:
                _simulate_device()
            if settings or not _is_applied_by_default():
                switch(**settings)
            os.environ.setdefault("LIGHTNING_DDP_PATCHES", "on")
            store, seconds = f"file://{folder}/store", timedelta(seconds=group_timeout)
            dist.init_process_group(backend, init_method=store, rank=rank, world_size=count, timeout=seconds)
            value = function()
        except BaseException:
            error = traceback.format_exc()
    said = tuple(unwrapped(str(warning.message)) for warning in caught)
    Path(folder, f"{rank}.part").write_bytes(pickle.dumps(Rank(value, error, said)))
    Path(folder, f"{rank}.part").rename(Path(folder, f"{rank}.pickle"))
    os._exit(0)


def attempt(function, count=2, timeout=60, group_timeout=1800, backend="gloo", **settings):
    """Each rank's outcome. A rank that had to be killed has the error "HANG", and one that died "DIED" and its log."""
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        arguments = (count, folder, group_timeout, backend, settings)
        ranks = [context.Process(target=_main, args=(function, rank, *arguments)) for rank in range(count)]
        try:
            for process in ranks:
                process.start()
            deadline = time.monotonic() + timeout
            # Not the sentinel alone, which a loader worker inherits.
            while time.monotonic() < deadline and any(process.is_alive() for process in ranks):
                wait([process.sentinel for process in ranks if process.is_alive()], 0.2)
            hung = [process.is_alive() for process in ranks]
        finally:
            for process in ranks:
                if process.pid:
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
                    process.kill()
                    process.join()
        return [_outcome(Path(folder, str(rank)), hung[rank]) for rank in range(count)]


def _outcome(stem, has_hung):
    if stem.with_suffix(".pickle").exists():
        return pickle.loads(stem.with_suffix(".pickle").read_bytes())
    return Rank(error="HANG" if has_hung else f"DIED {stem.with_suffix('.log').read_text()}".strip())


def launch(function, count=2, **options):
    """As `attempt`, but every rank must succeed."""
    ranks = attempt(function, count, **options)
    assert not any(rank.error for rank in ranks), "\n".join(f"rank {r}: {rank.error}" for r, rank in enumerate(ranks))
    return ranks


def errors(ranks):
    return "\n".join(rank.error for rank in ranks)


def run_command(*command, cwd, timeout=180, **variables):
    """Run a command in a process group of its own, and end whatever it leaves behind."""
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("LIGHTNING_DDP_PATCHES")}
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=cwd,
            env={**inherited, **LOOPBACK, **variables},
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
        try:
            process.wait(timeout)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(command, process.returncode, stdout.read(), stderr.read())


def run_python(*arguments, **options):
    return run_command(sys.executable, *arguments, **options)
