"""`patch_ddp`: the contract for a DistributedDataParallel that Lightning does not drive."""

from __future__ import annotations

import weakref
from typing import Any, NoReturn

from torch.nn.parallel import DistributedDataParallel

from ..patching.messages import PREFIX
from ..patching.settings import read_mode
from ..patching.versions import Releases
from .eligibility import why_left_stock
from .interception import Claim, Driver
from .takeover import CannotTakeOver, Takeover
from .torch_versions import torch_in


class _PlainDriver(Driver):
    def __init__(self, takeover: Takeover) -> None:
        super().__init__(takeover.averager)
        self._takeover = takeover

    def claim(self) -> Claim:
        # As on stock, `no_sync` counts as it stood at `forward`. With no `forward`, it counts as it stands.
        takeover = self._takeover
        local = takeover.forward_was_local or not getattr(takeover.wrapper, "require_backward_grad_sync", False)
        return Claim.IF_REACHED if takeover.is_armed or not local else Claim.NONE

    def after_backward(self, synchronised: bool) -> None:
        self._takeover.is_armed = self._takeover.forward_was_local = False


def _refuse(reason: str) -> NoReturn:
    raise RuntimeError(f"{PREFIX}patch_ddp cannot serve this wrapper: {reason}.") from None


def patch(ddp: Any) -> None:
    if not isinstance(ddp, DistributedDataParallel):
        raise TypeError(f"patch_ddp takes a torch.nn.parallel.DistributedDataParallel, not {type(ddp).__name__}.")
    reducer = getattr(ddp, "reducer", None)
    if read_mode() in ("off", "audit") or (isinstance(reducer, Takeover) and reducer.is_active):
        return
    del reducer
    reason = why_left_stock(ddp) if torch_in(Releases("1.7")) else "it needs torch 1.7 or later"
    if reason:
        _refuse(reason)
    try:
        takeover = Takeover(ddp, on_conflict=_refuse)
    except CannotTakeOver as error:
        _refuse(str(error))
    takeover.when_retired(_PlainDriver(takeover).close)
    weakref.finalize(ddp, takeover.retire)
