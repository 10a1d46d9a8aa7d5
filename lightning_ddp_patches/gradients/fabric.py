"""Under Lightning Fabric, DDP fails on unused, unfrozen and checkpointed parameters as it does under a Trainer.

The wrapper that `fabric.setup` builds gets the same repairs. A backward synchronises only if the wrapper's `forward`
has asked for that, so a healthy job stays as it is. `fabric_runs.py` installs this, also where there is no Trainer.
"""

from __future__ import annotations

from typing import Any, Collection

import torch

from ..fit.listener import override
from ..fit.patch import Patch
from ..fit.run import Run
from ..patching.targets import Target
from ..patching.versions import Releases
from ..releases.lightning import Internals
from ..releases.pytorch import is_static
from .eligibility import why_tied_to_torch
from .faults import Fault
from .plain import PlainOwner, install_averager


class Fabric(Patch):
    name = "fabric"
    repairs = "gradients under Lightning Fabric"
    releases = Releases("1.9")

    @staticmethod
    @override
    def targets(internals: Internals) -> list[Target]:
        return []


class FabricOwner(PlainOwner):
    def __init__(self, run: Run) -> None:
        super().__init__(serves_every_backward=False)
        self._run = run

    @override
    def note_fault(self, fault: Fault, parameters: Collection[torch.Tensor] = ()) -> None:
        is_first = not self._run.changes.has(Fabric.name, fault.name)
        self._run.changes.note(Fabric.name, self.words_for(fault, parameters) if is_first else "", fault.name)


def repair_gradients(ddp: Any, run: Run) -> str | None:
    """Return why the wrapper's gradients stay stock, if they do. All ranks call it together."""
    if is_static(ddp):
        return "it uses static_graph=True"
    return why_tied_to_torch(ddp) or install_averager(ddp, FabricOwner(run))
