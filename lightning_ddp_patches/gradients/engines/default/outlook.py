"""What the default engine expects of later backwards: from this rank's own, and from all ranks' notices."""

from __future__ import annotations

from ....patching.messages import PREFIX
from ....ranks.collectives import Alike
from ....ranks.coordinator import Bulletin, Coordinator
from ..engine import USE_FULL_ENGINE, Averaged, Evidence, Fault
from .notices import Holding, Notice, Notices
from .torch_pass import TorchPass

_EVIDENCE = list(Evidence)
_LARGEST = (1 << 31) - 1
# For so many backwards after one with unused parameters, we walk the graph. That saves time, and changes no result.
_WARY_BACKWARDS = 100


class Outlook:
    def __init__(self, coordinator: Coordinator, notices: Notices, on_cpu: bool) -> None:
        self._coordinator, self.notices, self._on_cpu = coordinator, notices, on_cpu
        # This rank's own.
        self.evidence: Evidence | None = None
        self.has_functions = False  # or another rank's notice has said so
        self._suspects_collectives = False
        self._usual_collectives: int | None = None  # in an armed backward
        self._backwards = self._armed_backwards = 0
        self._walks_until = 0
        # The same on all ranks, from the start of the backward after the notice.
        self.has_collectives = False
        self.agreed_evidence: Evidence | None = None
        self._heard = Notice()  # the notices of the backward before

    def keeps_order(self, backward: TorchPass) -> bool:
        """Whether its buckets have to meet other collectives in one order. A static graph's are sure to."""
        return (self.has_collectives or self._suspects_collectives or backward.has_company) and not backward.is_static

    def is_calm(self, backward: TorchPass) -> bool:
        """Whether it needs neither a vote nor a walk of its graph."""
        is_wary = self._backwards < self._walks_until
        return not (is_wary or self.agreed_evidence or self.keeps_order(backward))

    def note(self, evidence: Evidence) -> None:
        self.evidence = self.evidence or evidence

    def note_unused(self) -> None:
        self._walks_until = self._backwards + _WARY_BACKWARDS

    def note_collectives(self) -> None:
        self._suspects_collectives = True

    def note_armed_backward(self, collectives: int) -> None:
        """More collectives than usual are not the reducer's."""
        self._armed_backwards += 1
        if self._armed_backwards > 2 and collectives > (self._usual_collectives or collectives):  # buckets are final
            self.note_collectives()
        self._usual_collectives = collectives

    def should_listen(self, has_dormant_parameters: bool) -> bool:
        """Whether a healthy rank waits for the notices. It does where that is free, if a peer may need it to."""
        # On the CPU, torch's reducer has just waited for the peers, unless a hook sends nothing.
        has_waited = self._on_cpu and (self._usual_collectives != 0 or not self._coordinator.counts_collectives)
        return has_waited and (self.has_functions or has_dormant_parameters)

    def post(
        self,
        is_deaf: bool = False,
        is_late: bool = False,
        has_failed: bool = False,
        has_newcomers: bool = False,
        holdings: list[Holding] | None = None,
    ) -> None:
        coordinator = self._coordinator
        step, length = hash(coordinator.step) & _LARGEST, coordinator.epoch_length & _LARGEST
        notice = Notice(
            is_deaf=is_deaf,
            has_ended=not has_failed,
            has_newcomers=has_newcomers,
            late_rank=coordinator.rank + 1 if is_late else 0,
            failed_rank=coordinator.rank + 1 if has_failed else 0,
            evidence=_EVIDENCE.index(self.evidence) + 1 if self.evidence else 0,
            has_functions=self.has_functions,
            has_collectives=self._suspects_collectives,
            step=step,
            minus_step=-step,
            epoch_length=length,
            minus_epoch_length=-length,
            **vars(coordinator.bulletin),
        )
        self._backwards += 1
        self.notices.post(notice, holdings, guards_device=is_deaf and self.has_functions)

    def read(self) -> Notice | None:
        """The last notices. Raises if they show that some rank has a wrong gradient."""
        merged = self.notices.read()
        if merged is None:
            return None
        if merged.evidence:
            self.agreed_evidence = _EVIDENCE[merged.evidence - 1]
        if merged.late_rank and merged.is_deaf:
            raise RuntimeError(
                f"{PREFIX}on rank {merged.late_rank - 1}, a gradient came after its bucket had left, as when a "
                f"Function starts to run a backward of its own, and other ranks had gone on. {USE_FULL_ENGINE}"
            )
        if merged.failed_rank and merged.has_ended:
            raise RuntimeError(
                f"{PREFIX}backward raised on rank {merged.failed_rank - 1} after some of its buckets had left, and "
                f"they cannot be taken back from the other ranks. {USE_FULL_ENGINE}"
            )
        return merged

    def catch_up(self) -> None:
        """Before a backward. What the last notices ask for takes effect here, alike on all ranks."""
        merged = self.read()
        if merged is None:
            return
        self.has_functions |= bool(merged.has_functions)
        self.has_collectives |= bool(merged.has_collectives)
        self._heard = merged

    def averaged(self, mask: int, fault: Fault | None) -> Averaged:
        heard = self._heard
        length = Alike(heard.epoch_length, heard.epoch_length == -heard.minus_epoch_length)
        same_step = heard.step == -heard.minus_step
        return Averaged(mask, True, same_step, length, Bulletin.heard_in(heard), is_delayed=True, fault=fault)
