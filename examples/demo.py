"""Runs gan.py on stock Lightning and with the package, and then audits denoiser.py, which stock finishes."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import torch

EXAMPLES = Path(__file__).resolve().parent
OUT = EXAMPLES.parent / "out" / "demo"
OUR_MESSAGE = r"lightning_ddp_patches: .*(?:\n  (?!warn).*)*"


def run(mode, script="gan.py"):
    print(f"\n$ LIGHTNING_DDP_PATCHES={mode} python examples/{script}", flush=True)
    loopback = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    environment = {**os.environ, **loopback, "OMP_NUM_THREADS": "1", "LIGHTNING_DDP_PATCHES": mode}
    command = [sys.executable, str(EXAMPLES / script)]
    return subprocess.run(command, cwd=OUT, env=environment, capture_output=True, text=True, timeout=600)


def main():
    OUT.mkdir(parents=True, exist_ok=True)
    for earlier in OUT.glob("rank*.pt"):
        earlier.unlink()

    stock = run("off")
    crash = re.search(r"RuntimeError: Expected to [^.]*\.", stock.stderr)
    if not crash:
        sys.exit(f"Stock Lightning was meant to crash here.\n{stock.stderr}")
    print(crash.group())

    start = time.monotonic()
    patched = run("on")
    if patched.returncode:
        sys.exit(patched.stderr)
    print(*re.findall(OUR_MESSAGE, patched.stderr), sep="\n")
    first, second = (torch.load(OUT / f"rank{rank}.pt") for rank in range(2))
    same = sum(torch.equal(value, second[name]) for name, value in first.items())
    print(f"Finished in {time.monotonic() - start:.0f} s. {same} of {len(first)} tensors are identical on both ranks.")
    print(f"Samples: {OUT / 'samples.png'}")

    audited = run("audit", "denoiser.py")
    if audited.returncode or "audit found" not in audited.stderr:
        sys.exit(audited.stderr)
    print(*re.findall(OUR_MESSAGE, audited.stderr), sep="\n")
    sys.exit(same != len(first))


if __name__ == "__main__":
    main()
