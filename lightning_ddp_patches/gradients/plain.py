"""`patch_ddp`: the contract for a DistributedDataParallel that Lightning does not drive."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from typing import Any, Collection, NoReturn

import torch
from torch.nn.parallel import DistributedDataParallel

from ..patching.messages import PREFIX, complain, first_few, log
from ..patching.overriding import override
from ..patching.settings import read_mode, wants_full_engine
from ..patching.versions import Releases
from ..patching.wrapping import SharedWraps, Wraps
from ..ranks.collectives import Ranks
from ..ranks.roll_call import RollCall
from ..releases.pytorch import (
    copy_as_ddp_would,
    default_group,
    is_joining,
    is_static,
    never_compiled,
    store_of,
    torch_in,
)
from . import buffers, wrappers
from .autograd import is_inside_backward
from .averager import Averager, Owner
from .eligibility import why_not_understood, why_tied_to_torch
from .faults import Fault
from .rebuild_buckets import Rebuilder

_left_stock: weakref.WeakSet[Any] = weakref.WeakSet()
_owners: dict[int, PlainOwner] = {}  # by the id of the wrapper


class PlainOwner(Owner):
    """Every backward that reaches a parameter synchronises, unless the user has asked for `no_sync`."""

    averager: Averager
    follows_forward = True

    def __init__(self, serves_every_backward: bool = True) -> None:
        self.serves_every_backward = serves_every_backward  # or only one that `forward` has asked for
        self.forward_synchronises: bool | None = None  # None if there was no forward since the last backward
        self.is_superseded = False  # by another wrapper of the same parameters
        self._logged: set[Fault] = set()

    @override
    def synchronises(self) -> bool:
        if not self.serves_every_backward:
            return self.averager.is_arming_requested
        if self.is_superseded:
            return False
        # As on stock, `no_sync` counts as it stood at `forward`. With no `forward`, it counts as it stands.
        if self.forward_synchronises is None:
            return bool(self.averager.ddp.require_backward_grad_sync)
        return self.forward_synchronises

    @override
    def names_of(self, parameters: Collection[torch.Tensor]) -> str:
        wanted = set(map(id, parameters))
        return first_few([name for name, one in self.averager.ddp.module.named_parameters() if id(one) in wanted], 1)

    @override
    def after_local_backward(self) -> None:
        # One who runs it outside the block counts on `forward`, and may have more such backwards to come.
        if not self.averager.ddp.require_backward_grad_sync:
            self.forward_synchronises = None

    @override
    def after_reduction(self) -> None:
        self.forward_synchronises = None

    @override
    def note_fault(self, fault: Fault, parameters: Collection[torch.Tensor] = ()) -> None:
        if fault not in self._logged:
            self._logged.add(fault)
            log.info("%s%s.", PREFIX, self.words_for(fault, parameters))

    def words_for(self, fault: Fault, parameters: Collection[torch.Tensor]) -> str:
        step = f"on rank {self.averager.ranks.rank} in backward {self.averager.reductions + 1}"
        return str(fault.value.format(names=self.names_of(parameters), step=step))


def wrapper_in(module: Any) -> Any:
    """Return the DistributedDataParallel that this is, or that Fabric or `torch.compile` has put inside it, or None."""
    for name in ("_forward_module", "_orig_mod"):
        module = getattr(module, "__dict__", {}).get("_modules", {}).get(name, module)
    return module if isinstance(module, DistributedDataParallel) else None


def patch(model: Any, version: str) -> None:
    is_of_fabric = type(model).__name__ == "_FabricModule"
    if not (is_of_fabric or isinstance(model, DistributedDataParallel)):
        raise TypeError(f"patch_ddp takes a torch.nn.parallel.DistributedDataParallel, not {type(model).__name__}.")
    ddp = wrapper_in(model)
    if ddp is None:  # Fabric on one device
        return
    mode = read_mode()
    if mode in ("off", "audit", "watch"):
        _excuse_this_rank(ddp)
        return
    averager = wrappers.averagers.get(id(ddp.reducer))
    if averager and isinstance(averager.owner, PlainOwner) and not averager.owner.serves_every_backward:
        _serve_every_backward(ddp, averager.owner)
    if averager or ddp in _left_stock:
        return
    reason = why_tied_to_torch(ddp) if torch_in(Releases("1.7")) else "it needs torch 1.7 or later"
    if reason:
        _refuse(reason)
    roll_call = RollCall(ddp.process_group, "patch_ddp", repr((version, wants_full_engine())))
    roll_call.answer()
    is_complete, complaint = roll_call.attendance(ddp.device, follows_barrier=False)
    if is_complete:
        owner = PlainOwner()
        reason = install_averager(ddp, owner)
        if reason:
            _refuse(reason)
        _serve_every_backward(ddp, owner)
        return
    _left_stock.add(ddp)
    if complaint or mode == "strict":
        reason = complaint or "another rank says why"
        complain(f"patch_ddp leaves this wrapper stock on every rank: {reason}.", fatal=mode == "strict")


def _excuse_this_rank(ddp: Any) -> None:
    """Tell the ranks that have the package on not to wait for this one."""
    if ddp not in _left_stock and torch_in(Releases("1.7")):
        _left_stock.add(ddp)
        with contextlib.suppress(RuntimeError):  # the rank that hosts the store may have finished
            RollCall(ddp.process_group, "patch_ddp", "off").answer(is_excused=True)


def install_averager(ddp: Any, owner: PlainOwner) -> str | None:
    """Return why that cannot be done, if it cannot. All ranks call it together."""
    ranks = Ranks(ddp.process_group, ddp.device)
    store = store_of(ddp.process_group) or (store_of(default_group()) if torch.distributed.is_initialized() else None)
    reason = ranks.first_objection(why_not_understood(ddp) or (None if store else "the job has no store"))
    if reason:
        return reason
    parameters = wrappers.take_parameters(ddp, ranks)
    owner.averager = Averager(weakref.proxy(ddp), parameters, ranks, store, owner, wants_full_engine())
    Rebuilder(owner.averager).start()
    weakref.finalize(ddp, _close_unless_forked, owner.averager, os.getpid()).atexit = False
    return None


def _serve_every_backward(ddp: Any, owner: PlainOwner) -> None:
    owner.serves_every_backward, _owners[id(ddp)] = True, owner
    owner.averager.cleanup.callback(_owners.pop, id(ddp))
    owner.averager.cleanup.enter_context(_watching_forwards)
    owner.averager.cleanup.enter_context(buffers.watching_broadcasts)
    buffers.serve_buffers(ddp)
    _supersede_others(ddp)


def _close_unless_forked(averager: Averager, home: int) -> None:
    """Close the averager, unless this is a forked loader worker, which collects its rank's garbage too."""
    if os.getpid() == home:
        averager.close()


def _supersede_others(ddp: Any) -> None:
    """Of several wrappers around the same parameters, the one that was patched or called last counts."""
    first = next(filter(lambda parameter: parameter.requires_grad, ddp.module.parameters()), None)
    for key, owner in list(_owners.items()):
        if key == id(ddp) or id(first) in owner.averager.reducer_of:
            owner.is_superseded = key != id(ddp)


@never_compiled
def _before_forward(ddp: Any) -> PlainOwner | None:
    owner = _owners.get(id(ddp))
    if not torch.is_grad_enabled():
        return owner
    if owner is None or len(_owners) > 1:
        _supersede_others(ddp)
    if owner:
        averager = owner.averager
        if is_joining(ddp):
            _refuse("it is inside Join")
        averager.refuse_retry()
        if owner.forward_synchronises is None:
            buffers.note_backward(ddp)
        if not is_inside_backward():  # on CUDA a checkpoint calls it again from another thread
            averager.thread = threading.get_ident()
        owner.forward_synchronises = ddp.require_backward_grad_sync
        if is_static(ddp) and averager.rebuilder:  # a static reducer serves only one backward for each forward
            averager.rebuilder.rebuild(averager.parameters)
    return owner


def _forward(wrapped: Any, ddp: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if _before_forward(ddp) is None:
        return wrapped(*args, **kwargs)
    # The reducer is armed from each backward's own graph. With this flag `forward` would search its outputs for
    # nothing, and join them in one node, so that a backward of one output would use up the graphs of the others.
    finds_unused, ddp.find_unused_parameters = ddp.find_unused_parameters, False
    try:
        output = wrapped(*args, **kwargs)
    finally:
        ddp.find_unused_parameters = finds_unused
    return copy_as_ddp_would(output, ddp) if finds_unused and torch.is_grad_enabled() else output


def _watch_forwards(wraps: Wraps) -> None:
    wraps.wrap(DistributedDataParallel, "forward", _forward)


_watching_forwards = SharedWraps(_watch_forwards)


def _refuse(reason: str) -> NoReturn:
    raise RuntimeError(f"{PREFIX}patch_ddp cannot serve this wrapper: {reason}.") from None
