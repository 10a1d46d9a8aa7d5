"""Runs tests/scripts/life_cycle.py as a user would, and compares it with one process that sees all the data."""

import random
import socket
import sys
from contextlib import suppress
from pathlib import Path

import torch

from .program import mismatch
from .ranks import run_command

SCRIPT = Path(__file__).parents[1] / "scripts" / "life_cycle.py"


def free_port():
    """Below the ports that the kernel hands out, which gloo might take before the script binds this one."""
    for port in random.SystemRandom().sample(range(20000, 32000), 100):
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return str(port)
    raise OSError("no port is free")


def run_script(folder, *arguments, through=(), **variables):
    """The weights that the script saved, by file name."""
    folder.mkdir()
    done = run_command(sys.executable, *through, SCRIPT, *arguments, cwd=folder, MASTER_PORT=free_port(), **variables)
    assert done.returncode == 0, done.stderr[-4000:]
    return {path.stem: torch.load(path) for path in folder.glob("*.pt")}


def differences(reference, saved):
    """The files of two ranks that do not hold the reference's weights."""
    expected = {name.replace("rank0", rank): value for name, value in reference.items() for rank in ("rank0", "rank1")}
    assert saved.keys() == expected.keys()
    return sorted(name for name in expected if mismatch(expected[name], saved[name]))
