"""Calls functions in processes of their own, so that one that hangs or crashes takes nothing with it."""

from __future__ import annotations

import faulthandler
import gc
import json
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
import warnings
from pathlib import Path
from typing import Any, Callable, Sequence

import torch

from ..patching.messages import PREFIX

_TIME_TO_START = 30  # seconds for a spawned process to import torch, before its own time-out runs


def call_apart(calls: Sequence[Callable[[], Any]], timeout: float, start_method: str) -> list[Any]:
    """Run the calls side by side in a new folder. Each gives a dict with its "value", or a "failure" and a "log"."""
    context: Any = multiprocessing.get_context(start_method)
    deadline = time.monotonic() + timeout + _TIME_TO_START
    with tempfile.TemporaryDirectory() as folder:
        stems = [Path(folder, f"process{number}") for number in range(len(calls))]
        processes = [context.Process(target=_main, args=(call, stem, timeout)) for call, stem in zip(calls, stems)]
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(max(0, deadline - time.monotonic()))
        finally:
            for process in processes:
                if process.pid:
                    process.kill()
                    process.join()
        return [_outcome(stem, process.exitcode, timeout) for stem, process in zip(stems, processes)]


def _main(call: Callable[[], Any], stem: Path, timeout: float) -> None:
    gc.freeze()  # or a collection would copy all the memory that it shares with its parent
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.chdir(stem.parent)
    tempfile.tempdir = os.environ["TMPDIR"] = str(stem.parent)  # nothing else would remove what torch puts there
    log = os.open(stem.with_suffix(".log"), os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable(log)
    # This shows where it hangs, and ends it even if its parent was killed.
    faulthandler.dump_traceback_later(timeout, exit=True, file=log)
    torch.set_num_threads(1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            outcome = {"value": call()}
        except BaseException as error:
            summary = f"{type(error).__name__}: {error}".splitlines()[0]
            outcome = {"failure": summary, "log": traceback.format_exc()}
    outcome["warnings"] = [str(warning.message) for warning in caught if str(warning.message).startswith(PREFIX)]
    outcome["ended"] = time.time()
    stem.with_suffix(".json").write_text(json.dumps(outcome))
    os._exit(0)  # a group that is out of step would hang in its destructor


def _outcome(stem: Path, exit_code: int, timeout: float) -> Any:
    if exit_code == 0 and stem.with_suffix(".json").exists():
        return json.loads(stem.with_suffix(".json").read_text())
    path = stem.with_suffix(".log")
    log = path.read_text(errors="replace") if path.exists() else ""
    failure = f"no end after {timeout:g} s" if "Timeout (" in log else f"it died with exit code {exit_code}"
    return {"failure": failure, "log": log[-8000:], "warnings": [], "ended": 0}
