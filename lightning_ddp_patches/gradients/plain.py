"""`patch_ddp`: the contract for a DistributedDataParallel that Lightning does not drive."""

from __future__ import annotations

import contextlib
import os
import weakref
from typing import Any, NoReturn

from torch.nn.parallel import DistributedDataParallel

from ..patching.messages import PREFIX, complain, log
from ..patching.overriding import override
from ..patching.settings import read_mode, wants_full_engine
from ..patching.versions import Releases
from ..ranks.coordinator import CannotCoordinate, Coordinator
from ..ranks.roll_call import RollCall
from ..releases.pytorch import torch_in
from .engines.autograd_hook import Driver
from .engines.construction import verified_construction
from .engines.default.engine import TorchEngine
from .engines.driven_wrapper import DrivenWrapper, LastForward, is_driven
from .engines.eligibility import why_not_understood, why_tied_to_torch
from .engines.engine import Averaged, Evidence, SyncRule
from .engines.full.shim import CannotInstall

_left_stock: weakref.WeakSet[Any] = weakref.WeakSet()


class _PlainDriver(Driver):
    @override
    def sync_rule(self) -> SyncRule:
        # As on stock, `no_sync` counts as it stood at `forward`. With no `forward`, it counts as it stands.
        last_forward = self.driven.last_forward
        synchronises = last_forward is LastForward.ARMED
        if last_forward is LastForward.NONE:
            synchronises = getattr(self.driven.wrapper, "require_backward_grad_sync", False)
        return SyncRule.IF_REACHED if synchronises else SyncRule.NEVER

    @override
    def after_synchronising(self, averaged: Averaged) -> None:
        self.driven.disarm()

    @override
    def after_local_backward(self, slots: list[int]) -> None:
        # One who runs it outside the block counts on `forward`, and may have more such backwards to come.
        driven = self.driven
        if slots and driven.last_forward is LastForward.LOCAL and not driven.wrapper.require_backward_grad_sync:
            driven.disarm()


def patch(ddp: Any, version: str) -> None:
    if not isinstance(ddp, DistributedDataParallel):
        raise TypeError(f"patch_ddp takes a torch.nn.parallel.DistributedDataParallel, not {type(ddp).__name__}.")
    mode = read_mode()
    if mode in ("off", "audit", "watch"):
        _excuse_this_rank(ddp)
        return
    if is_driven(ddp) or ddp in _left_stock:
        return
    reason = why_tied_to_torch(ddp) if torch_in(Releases("1.7")) else "it needs torch 1.7 or later"
    if reason:
        _refuse(reason)
    evidence = Evidence.SETTING if wants_full_engine() else None
    coordinator = _meet(ddp, repr((version, evidence)), is_strict=mode == "strict")
    if coordinator is None:
        _left_stock.add(ddp)
        return
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(coordinator.close)
        _drive(ddp, coordinator, evidence).on_uninstall.enter_context(on_failure.pop_all())


def _excuse_this_rank(ddp: Any) -> None:
    """Other ranks may have the package on, and must not wait for this one."""
    if ddp not in _left_stock and torch_in(Releases("1.7")):
        _left_stock.add(ddp)
        roll_call = RollCall(ddp.process_group, "patch_ddp", "off")
        with contextlib.suppress(RuntimeError):  # the rank that hosts the store may have finished
            roll_call.answer()
            roll_call.leave()


def _meet(ddp: Any, settings: str, is_strict: bool) -> Coordinator | None:
    roll_call = RollCall(ddp.process_group, "patch_ddp", settings)
    roll_call.answer()
    is_complete, complaint = roll_call.attendance(ddp.device, follows_barrier=False)
    if is_complete:
        try:
            return Coordinator(ddp.process_group, ddp.device)
        except CannotCoordinate as error:
            complaint = str(error) if ddp.process_group.rank() == 0 else None
    if complaint or is_strict:
        complain(
            f"patch_ddp leaves this wrapper stock on every rank: {complaint or 'another rank says why'}.", is_strict
        )
    return None


def _drive(ddp: Any, coordinator: Coordinator, evidence: Evidence | None) -> DrivenWrapper:
    reason = coordinator.first_objection(why_not_understood(ddp))
    if reason:
        _refuse(reason)
    driven = DrivenWrapper(ddp, on_conflict=_refuse, on_full_engine=_announce_full_engine)
    try:
        driven.install(verified_construction(ddp, coordinator), coordinator, evidence)
    except CannotInstall as error:
        _refuse(str(error))
    driver = _PlainDriver(driven)
    driver.start()
    driven.on_uninstall.callback(driver.stop)
    driven.on_uninstall.callback(weakref.finalize(ddp, _uninstall_at_home, driven, os.getpid()).detach)
    return driven


def _announce_full_engine(evidence: Evidence) -> None:
    log.info("the full engine averages this wrapper's gradients: %s", evidence.value)


def _uninstall_at_home(driven: DrivenWrapper, home: int) -> None:
    """A forked loader worker collects its rank's garbage too, but has none of its threads."""
    if os.getpid() == home:
        if isinstance(driven.engine, TorchEngine):
            driven.engine.wait_for_notice()
        driven.uninstall()


def _refuse(reason: str) -> NoReturn:
    raise RuntimeError(f"{PREFIX}patch_ddp cannot serve this wrapper: {reason}.") from None
