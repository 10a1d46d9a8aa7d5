"""Wherever the job's own collectives work, so do the repairs. Linux only, and with iproute2."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness.ranks import run_command
from harness.releases import TORCH

SCRIPTS = Path(__file__).parents[1] / "scripts"
ISOLATED = ["unshare", "--map-root-user", "--net", "--mount"]


@pytest.mark.parametrize("network", ["firewall", "ipv6"])
@pytest.mark.slow
def test_two_hosts(network, tmp_path):
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.call([*ISOLATED, "true"]):
        pytest.skip("this machine lets us make no network namespace")
    if network == "ipv6" and TORCH < (1, 11):
        pytest.skip("stock's store listens on one kind of address only")
    rank = [sys.executable, SCRIPTS / "over_tcp.py", network]
    done = run_command(*ISOLATED, "sh", SCRIPTS / "two_hosts.sh", network, *rank, cwd=tmp_path, timeout=120)
    assert done.returncode == 0, done.stderr
    results = [json.loads((tmp_path / f"rank{number}.json").read_text()) for number in range(2)]
    assert [(each["wrong"], each["mean"]) for each in results] == [([[], [], []], 3.2)] * 2
    assert network != "firewall" or results[1]["other port"] == "Permission denied"
