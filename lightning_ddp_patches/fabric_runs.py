"""Takes part in a job under Lightning Fabric. It has no loop of Lightning's, so its run ends with the process."""

from __future__ import annotations

import contextlib
import multiprocessing.util
import os
import weakref
from functools import partial
from typing import Any

import torch.distributed as dist

from . import __version__
from .catalogue import PATCHES
from .diagnostics.change_log import ChangeLog
from .diagnostics.fabric_guard import FabricGuard
from .diagnostics.hangs.watchdog import Watchdog
from .diagnostics.posts import Posts
from .diagnostics.verdict import Verdict
from .fit.fit import lineage, other_runs
from .fit.run import Run
from .gradients import autograd, buffers
from .gradients.fabric import Fabric, repair_gradients
from .gradients.plain import wrapper_in
from .patching.messages import complain, wrapped
from .patching.settings import Settings, read_settings
from .patching.wrapping import Wraps
from .ranks.roll_call import RollCall
from .releases.pytorch import CONSTRUCTION_IS_A_BARRIER, default_group

_STAYS_STOCK = "Samplers, logged values, decisions and seeds stay stock"


class FabricRun(Run):
    noun = "this job"

    def __init__(self, package: str, settings: Settings, strategy: Any) -> None:
        super().__init__(package, settings, dist.get_rank(), dist.get_world_size(), trains=True)
        self.patches_when_on = [name for name in (Fabric.name, buffers.Buffers.name) if settings.allows(name)]
        self.patches = self.patches_when_on if settings.repairs else []
        self.strategy, self.callbacks, self.global_step = strategy, (), 0  # what a watchdog reads of a trainer
        self.process = os.getpid()
        self._verdict = Verdict(self, settings.report)
        self._cleanup = contextlib.ExitStack()
        self._wrappers = 0

    def start(self) -> None:
        cleanup, mailbox = self._cleanup, self.mailbox("guard")
        if "DDP" not in lineage(self.strategy):
            self.left_stock = f"{type(self.strategy).__name__} does not use torch's DistributedDataParallel"
            self._verdict.not_checked["all"] = f"anything, because {self.left_stock}"
        self.log(wrapped(self._first_line()))
        other_runs.append(self)
        cleanup.callback(other_runs.remove, self)
        watchdog = cleanup.enter_context(Watchdog(self))
        watchdog.connect()
        watchdog.verdict = self._verdict
        cleanup.enter_context(self._verdict)
        self._change_log = cleanup.enter_context(ChangeLog(self, self._verdict))
        self._change_log.on_fit_start()
        self._posts = Posts(self, self._verdict, mailbox) if mailbox else None
        multiprocessing.util.Finalize(None, self._end, exitpriority=0)  # `atexit` does not run in a forked rank

    def serve(self, ddp: Any, has_met: bool) -> None:
        """Repair and watch one wrapper. All ranks do so together."""
        if has_met and buffers.Buffers.name in self.patches:
            buffers.serve_buffers(ddp)
        reason = repair_gradients(ddp, self) if has_met and Fabric.name in self.patches else None
        if reason:
            self.log(f"gradients are left to stock Fabric: {reason}")
        self._wrappers += 1
        if self._posts and ddp.process_group.size() == self.size:
            guard = FabricGuard(self, self._verdict, self._posts, ddp, self._wrappers)
            listening = contextlib.ExitStack()
            listening.enter_context(autograd.listening(partial(self._on_backward, guard)))
            weakref.finalize(ddp, listening.close).atexit = False

    def _on_backward(self, guard: FabricGuard, backward: autograd.Backward) -> None:
        if guard.on_backward(backward):
            self._change_log.read(is_last=False)

    def _first_line(self) -> str:
        if self.left_stock:
            return f"the whole job is left to stock Fabric: {self.left_stock}"
        if not self.patches:
            return "watching stock Fabric. Nothing is repaired, and only weights and hangs are checked"
        return f"version {__version__} is active under Fabric, for DDP's gradients and buffers. {_STAYS_STOCK}"

    def _end(self) -> None:
        with self._cleanup, contextlib.suppress(RuntimeError):  # the store may have gone with the group
            if self._posts:
                self._posts.on_fit_end(None)


class FabricInstallation:
    def __init__(self, fabric: Any) -> None:
        self._package, self._settings = fabric.__name__, read_settings([patch.name for patch in PATCHES])
        self._wraps = Wraps()
        self._run: FabricRun | None = None
        if self._settings.mode != "off" and hasattr(fabric, "Fabric"):
            for name in ("setup", "setup_module"):
                self._wraps.wrap(fabric.Fabric, name, self._setup)
            if self._settings.repairs and self._settings.allows(buffers.Buffers.name):
                self._wraps.hold(buffers.watching_broadcasts)

    def undo(self) -> None:
        self._wraps.undo()

    def _setup(self, setup: Any, fabric: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if fabric is None or not dist.is_initialized() or dist.get_world_size() == 1:
            return setup(*args, **kwargs)
        if self._run is None or self._run.process != os.getpid():
            self._run = FabricRun(self._package, self._settings, fabric.strategy)
            self._run.start()
        run = self._run
        group = getattr(fabric.strategy, "_ddp_kwargs", {}).get("process_group") or default_group()
        roll_call = RollCall(group, "fabric", repr((__version__, run.patches, run.wants_full_engine)))
        if run.patches and not run.left_stock:
            roll_call.answer()
        result = setup(*args, **kwargs)
        ddp = wrapper_in(result[0] if isinstance(result, tuple) else result)
        if ddp is not None and not run.left_stock:
            run.serve(ddp, bool(run.patches) and self._have_all_come(run, roll_call, ddp, fabric))
        return result

    @staticmethod
    def _have_all_come(run: FabricRun, roll_call: RollCall, ddp: Any, fabric: Any) -> bool:
        has_synchronised = getattr(fabric.strategy, "_ddp_kwargs", {}).get("init_sync", True)
        is_complete, complaint = roll_call.attendance(ddp.device, CONSTRUCTION_IS_A_BARRIER and has_synchronised)
        if not is_complete and (complaint or run.may_raise):
            complain(f"this model is left stock on every rank: {complaint or 'another rank says why'}.", run.may_raise)
        return is_complete
