"""What the two engines have in common. One drives torch's reducer, and the full one takes that reducer's place."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any, Callable, Collection, NamedTuple, Sequence

import torch

from ...patching.messages import PREFIX
from ...patching.settings import ENABLE_VARIABLE, FULL_ENGINE
from ...ranks.collectives import Alike
from ...ranks.coordinator import Bulletin, Coordinator
from .admission import Admission
from .graph import Graph
from .local_gradients import LocalGradients
from .parameter_index import ParameterIndex

USE_FULL_ENGINE = f"Set {ENABLE_VARIABLE}={FULL_ENGINE}, which repairs this."
CANNOT_CAPTURE = (
    f"{PREFIX}this backward cannot be captured in a CUDA graph, because the ranks have to talk in it. "
    "Set LIGHTNING_DDP_PATCHES_SKIP=manual_backward,automatic_backward, or leave patch_ddp out."
)


class SyncRule(enum.Enum):
    """When a backward synchronises."""

    NEVER = enum.auto()
    IF_REACHED = enum.auto()  # if it gives one of the wrapper's parameters a gradient
    IF_REACHED_AND_DUE = enum.auto()  # the same, and the other ranks are sure to have one that does
    IF_REACHED_OR_PLACEHOLDER = enum.auto()  # or if its loss says that this rank sits it out
    ALWAYS = enum.auto()


class State(enum.Enum):
    TENTATIVE = enum.auto()  # it may yet turn out not to concern this wrapper, and then the ranks never hear of it
    COMMITTED = enum.auto()  # the other ranks count on this one's buckets
    SUSPENDED = enum.auto()  # it raised. The others wait, and this rank's next backward meets them
    DISCARDED = enum.auto()
    FINISHED = enum.auto()


class Evidence(enum.Enum):
    """Why a wrapper needs the full engine."""

    SETTING = f"{ENABLE_VARIABLE} names it"
    MANUAL_OPTIMIZATION = "the module optimizes manually"
    SEVERAL_NETWORKS = "its backwards train different networks in turn"
    REENTRY = "a backward runs inside another, as in a re-entrant checkpoint"
    NEW_PARAMETERS = "parameters have begun to train that did not when DDP was built"
    MISFIT = "some gradients do not fit torch's buckets, as after a cast"
    NONE_FROM_FUNCTION = "an autograd Function gives a parameter None for a gradient"
    NOT_STATIC = "its backwards are not all alike, though it has static_graph=True"
    SKIPS_BUCKETS = "skip_all_reduce_unused_params=True leaves a rank no way to know which buckets its peers send"
    EXCEPTION = "a backward raised, and training goes on"
    EARLIER_FIT = "an earlier fit of this wrapper needed it"


class Fault(enum.Enum):
    """What stock would have got wrong in a backward."""

    NO_GRADIENT = "a loss reached no parameter, and counted as zero"
    UNUSED = "some parameters got no gradient, and counted as zero"
    NEW_PARAMETERS = "parameters that DDP was not built with were averaged"
    REENTRY = "gradients from a backward inside another were averaged"
    LEFT_LOCAL = "earlier local gradients were averaged, of parameters that this backward left out"
    UNANNOUNCED = "a backward that no forward had announced, or that has `inputs`, was averaged"
    ORDER = "the ranks' graphs differed, and buckets were kept in order with backward's own collectives"
    MISFIT = "gradients that torch's reducer cannot take were averaged"


class NeedsFullEngine(Exception):
    """Raised in the same backward on every rank. What is still to be averaged is among the local gradients."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence


class Averaged(NamedTuple):
    """What a synchronising backward came to."""

    mask: int  # of the slots that were averaged
    same_gradients: bool  # no rank is known to have had others
    # The rest is the same on every rank.
    same_step: bool
    epoch_length: Alike
    bulletin: Bulletin
    is_delayed: bool = False  # those three are of the backward before
    fault: Fault | None = None  # on this rank


@dataclass
class Parts:
    """What outlasts a change of engines."""

    coordinator: Coordinator
    index: ParameterIndex
    local: LocalGradients
    admission: Admission
    optimizers: Callable[[], Sequence[Any]]


class Pass:
    """One backward, as one wrapper sees it."""

    def __init__(self, graph: Graph, sync_rule: SyncRule, has_company: bool) -> None:
        self.state = State.TENTATIVE
        self.graph, self.sync_rule = graph, sync_rule
        self.has_company = has_company  # it reaches another wrapper, whose buckets are foreign collectives too
        self.ends_in_callback = True  # of autograd's. If not, torch's reducer has queued its own
        self.on_last_gradient: Callable[[], None] = _nothing  # and at each that comes after what seemed the last

    def note_reentry(self, nested: Graph) -> bool:
        """Another backward starts inside this one. Returns whether its gradients have to go to `take`."""
        raise NotImplementedError

    def take(self, leaf: torch.Tensor, gradient: torch.Tensor) -> bool:
        """Returns whether it has, in which case autograd must not accumulate that gradient."""
        return False

    def is_awaited(self, has_functions: bool, has_collectives: bool) -> bool:
        """A rank must not enter a collective inside backward while the others wait for it in a vote."""
        is_lightnings = self.sync_rule in (SyncRule.IF_REACHED_AND_DUE, SyncRule.IF_REACHED_OR_PLACEHOLDER)
        may_block = has_functions and has_collectives and self.graph.inputs is None
        return self.sync_rule is SyncRule.ALWAYS or (is_lightnings and may_block)


class Engine:
    """A synchronising backward goes through `begin`, `send_rest` and `finish`, or `abort` if it raises."""

    def __init__(self, parts: Parts) -> None:
        self.coordinator, self.index = parts.coordinator, parts.index
        self.local, self.admission = parts.local, parts.admission

    @property
    def is_running(self) -> bool:
        raise NotImplementedError

    @property
    def is_suspended(self) -> bool:
        """Backward raised here, and the other ranks wait for another try."""
        raise NotImplementedError

    @property
    def has_collectives(self) -> bool:
        """Some backward has had collectives of its own."""
        raise NotImplementedError

    def sees(self, graph: Graph) -> bool:
        """Whether the graph shows one of the averaged parameters."""
        raise NotImplementedError

    def before_local_backward(self, graph: Graph) -> None:
        self.admission.note_unfrozen()  # a layer may be frozen again by the time that its gradient is due

    def begin(self, graph: Graph, sync_rule: SyncRule, has_company: bool = False) -> Any:
        """Returns a `Pass`."""
        raise NotImplementedError

    def send_rest(self, backward: Any) -> None:
        """Backward has ended. If it concerns the other ranks, commit it, and send the buckets that are left."""
        raise NotImplementedError

    def finish(self, backward: Any) -> Averaged:
        raise NotImplementedError

    def abort(self, backward: Any, error: BaseException) -> None:
        raise NotImplementedError

    def flush(self, only: Collection[int] | None = None) -> Averaged:
        """A synchronising backward with no graph: average the local gradients, or those of some slots."""
        raise NotImplementedError

    def check(self) -> None:
        """Before the weights are used outside training: raise if the last backward went wrong on another rank."""

    def close(self) -> None:
        raise NotImplementedError


def _nothing() -> None:
    pass
