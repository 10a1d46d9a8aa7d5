"""python -m lightning_ddp_patches status | selftest"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import signal
import sys
import tempfile
from typing import Any

from .diagnostics.status import collect, obstacles, render
from .patching.settings import REPORT_VARIABLE


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m lightning_ddp_patches")
    commands = parser.add_subparsers(dest="command", required=True)
    status = commands.add_parser("status", help="show what is found, and what is patched")
    status.add_argument("--check", action="store_true", help="exit with 1 if a patch is unable to apply")
    selftest = commands.add_parser("selftest", help="run a small job for each patch, and compare it with one process")
    selftest.add_argument("jobs", nargs="*", metavar="JOB", help="run only these")
    selftest.add_argument("--timeout", type=seconds, default=60, help="seconds for each job (default: 60)")
    for command in (status, selftest):
        command.add_argument("--json", action="store_true", help="print the same as JSON")
    options = parser.parse_args()
    try:
        sys.exit(_status(options) if options.command == "status" else _selftest(options))
    except ValueError as error:
        parser.exit(2, f"{error}\n")


def seconds(typed: str) -> float:
    if not 0 < float(typed) <= 86400:
        raise argparse.ArgumentTypeError("it must be more than 0, and at most a day")
    return float(typed)


def _collect() -> dict[str, Any]:
    # Whatever Lightning's imports print must not end up in the JSON.
    with contextlib.redirect_stdout(sys.stderr):
        return collect()


def _status(options: argparse.Namespace) -> str | None:
    status = _collect()
    print(json.dumps(status, indent=2) if options.json else render(status), flush=True)
    found = obstacles(status) if options.check else []
    return "\n".join(found) or None


def _selftest(options: argparse.Namespace) -> str | int:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that ranks and folders are removed
    os.environ.pop(REPORT_VARIABLE, None)  # that file is for the user's own jobs
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache  # which newer torch makes on import
        status = _collect()
        if all(package["error"] for package in status["lightning"]):
            return "\n".join(obstacles(status))
        from .selftest.command import selftest  # which needs torch

        return 0 if selftest(status, options.jobs, options.timeout, options.json) else 1


if __name__ == "__main__":
    main()
