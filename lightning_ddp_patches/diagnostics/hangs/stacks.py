"""Reads from a stack where a rank is, in the user's terms, and whether it waits for other ranks."""

from __future__ import annotations

import enum
import linecache
import os
import re
import sys
import sysconfig
from types import CodeType, FrameType
from typing import List, NamedTuple, Tuple

Stack = List[Tuple[CodeType, int]]  # with line numbers, the outermost first. It holds no frame, and so no tensor

_LIGHTNING = ("pytorch_lightning", "lightning", "lightning_fabric", "lightning_lite", "lightning_utilities")
_CALLERS = (*_LIGHTNING, "torchmetrics")
_PLUMBING = ("torch", "fairscale", "deepspeed", "wrapt", "lightning_ddp_patches")
MEETING_POINT = "the meeting point"
_MEETING_POINTS = {  # by our function that holds each
    "attendance": "at the run's start",
    "_train_start": "after on_train_start",
    "_shard": "at a loader's set-up",
    "set_up": "at a loader's set-up",
    "on_batches_due": "before an epoch's batches",
    "_batch_done": "after a batch",
    "_validation": "around a validation",
    "_batches_done": "after the batches",
    "_hooks_done": "after the hooks at an epoch's end",
    "_showing_agreed_values": "before a decision",
    "_epoch_done": "between two epochs",
}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_WAITING_FILES = ("distributed_c10d.py", *(os.path.join("ranks", name) for name in ("collectives.py", "notices.py")))
_WAITING_LINE = re.compile(r"\.wait\(\)|_broadcast_coalesced\(|_rebuild_buckets\(|_verify_\w+\(")
_BACKWARD_LINE = re.compile(r"run_backward\(")
_READING_LINE = re.compile(r"\.(item|cpu|tolist|synchronize)\(\)")


class Activity(enum.Enum):
    BUSY = enum.auto()
    COLLECTIVE = enum.auto()
    BACKWARD = enum.auto()  # which may compute, or wait for gradients
    READING = enum.auto()  # a value from the device, which may be stuck behind a collective


class Site(NamedTuple):
    line: str  # the user's innermost, as `file.py:12`
    source: str
    hook: str  # empty if Lightning has not called the user's code
    calls: tuple[str, ...]  # the functions of Lightning and torchmetrics from there on, and torch's collective

    def __str__(self) -> str:
        where = (
            f"{self.line}, in {self.hook}: {self.source}" if self.hook else f"Lightning's own code, under {self.line}"
        )
        calls = self.calls if self.hook else self.calls[-4:]
        shown = calls if len(calls) <= 4 else (*calls[:2], "...", *calls[-2:])
        return f"{where} ({' > '.join(shown)})" if shown else where


def stack_of(frame: FrameType | None) -> Stack:
    stack = []
    while frame:
        stack.append((frame.f_code, frame.f_lineno))
        frame = frame.f_back
    return stack[::-1]


def activity_of(stack: Stack) -> Activity:
    if not stack:
        return Activity.BUSY
    code, line = stack[-1][0], _source_of(*stack[-1])
    if code.co_filename.endswith(_WAITING_FILES):
        return Activity.COLLECTIVE
    if _package_of(code) == "python":  # it waits for a thread, a process or a file
        return Activity.BUSY
    for pattern, activity in (
        (_WAITING_LINE, Activity.COLLECTIVE),
        (_BACKWARD_LINE, Activity.BACKWARD),
        (_READING_LINE, Activity.READING),
    ):
        if pattern.search(line):
            return activity
    return Activity.BUSY


def site_of(stack: Stack) -> Site:
    packages = [_package_of(code) for code, _ in stack]
    users = [depth for depth, package in enumerate(packages) if package is None]
    if not users:
        return Site("no line of yours", "", "", ())
    code, number = stack[users[-1]]
    lightnings = [depth for depth, package in enumerate(packages[: users[-1]]) if package in _LIGHTNING]
    hook = next(stack[depth][0].co_name for depth in users if depth > lightnings[-1]) if lightnings else ""
    calls = [
        frame_code.co_name
        for (frame_code, _), package in zip(stack[users[-1] :], packages[users[-1] :])
        if package in _CALLERS or frame_code.co_filename.endswith("distributed_c10d.py")
    ]
    named = [name for name in dict.fromkeys(calls) if not re.match(r"<|wrap|__|decorate", name)]
    if any(code.co_filename.endswith(_WAITING_FILES[1:]) for code, _ in stack[users[-1] :]):
        ours = [code.co_name for (code, _), package in zip(stack, packages) if package == "lightning_ddp_patches"]
        moment = next((name for name in reversed(ours) if name in _MEETING_POINTS), None)
        named += [f"{MEETING_POINT} {_MEETING_POINTS[moment]}"] if moment else []
    return Site(f"{code.co_filename}:{number}", _source_of(code, number)[:80], hook, tuple(named))


def _source_of(code: CodeType, number: int) -> str:
    return linecache.getline(code.co_filename, number or 0).strip()


def _package_of(code: CodeType) -> str | None:
    """Return the code's package, or None for the user's code, which takes in every library that we do not know."""
    folders = code.co_filename.split(os.sep)[:-1]
    # From the inside, and only through packages, since a user's project may be in a folder called lightning.
    for depth in range(len(folders), 0, -1):
        if folders[depth - 1] in (*_CALLERS, *_PLUMBING) and _is_package(os.sep.join(folders[:depth])):
            return folders[depth - 1]
    is_standard = code.co_filename.startswith(_STANDARD_LIBRARY) and "site-packages" not in folders
    return "python" if is_standard or code.co_filename.startswith("<frozen") else None


def _is_package(folder: str) -> bool:
    module = sys.modules.get(os.path.basename(folder))
    return os.path.dirname(getattr(module, "__file__", None) or "") == folder
