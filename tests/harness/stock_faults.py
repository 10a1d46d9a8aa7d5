"""How each program of `programs.py` fails on stock."""

import importlib.util

from .program import Program
from .releases import LIGHTNING, TORCH

TWICE, UNFINISHED, DIVERGED, WAITS = "marked twice", "unfinished reduction", "diverged", "waits in vain"
REFUSES_NONE = LIGHTNING >= (2, 3)
# On the two stacks that run these tests. compat/ has the others.
STOCK_FAULTS = {
    "SharedCheckpoint": TWICE,
    "SharedCheckpointAsViews": TWICE,
    "NestedCheckpoints": TWICE,
    "DeepCheckpoints": TWICE,
    "FunctionThatStartsToReenter": TWICE,
    "LateGradientAsViews": TWICE,
    "CheckpointOnOneRankBesideCollective": (TWICE, "mispaired collectives"),  # whichever rank is first
    "CollectiveBesideAnUnusedLayer": ("mispaired collectives", UNFINISHED),
    "LateSharingOnOneRank": TWICE,
    "UnfrozenAndUsedOnOneRank": DIVERGED,
    "BranchInTheLocalMicroBatch": DIVERGED if (1, 9) <= TORCH < (2, 4) else "right",
    "SparseByFunction": "sparse gradient",
    "IdleBranchIsCast": DIVERGED,
    "AutomaticCast": DIVERGED,
    "LayerDrop": UNFINISHED,
    "Unused": UNFINISHED,
    "Unfreezing": DIVERGED,
    "UnfreezingOnOneRank": DIVERGED,
    "SwitchingAdapters": TWICE,
    "ConstantLoss": WAITS,
    "NoneOnOneRank": "None refused" if REFUSES_NONE else WAITS,
    "NoneOnEveryRankAfterAccumulating": "None refused" if REFUSES_NONE else TWICE,
    "AlternatingOptimizers": TWICE,
    "SparseEmbedding": "undefined gradient",
    "TiedWeights": TWICE,
    "ChannelsLastAndTwoDtypes": TWICE,
    "Experts": UNFINISHED,
    "Gan": UNFINISHED,
    "CheckpointedGan": TWICE,
    "FairscaleGan": TWICE,
    "GanWithPenaltyAndClosures": TWICE,
    "RetainedGraph": TWICE,
    "SecondOrder": "in-place on a leaf",
    "Inputs": UNFINISHED,
    "LocalThenSynchronising": UNFINISHED,
    "ThrownAwayGradients": UNFINISHED,
    "PlaceholderLossThenClipping": WAITS,
    "NoParameterReachedOnOneRank": WAITS,
    "BareBackward": DIVERGED,
    "BareBackwardInClosure": DIVERGED,
    "BareAfterManualBackward": DIVERGED,
    "GradientsAssignedByHand": DIVERGED,
    "ExpandedGradientsAssignedByHand": DIVERGED,
    "AddedParameter": DIVERGED,
    "SwappedParameter": DIVERGED,
    "OnlyUnfrozenLayerTrains": DIVERGED,
    "CastMidway": DIVERGED,
    "RoundTripInsideCheckpoint": UNFINISHED,
    "Ppo": TWICE,
    "Sac": UNFINISHED,
    "TwoOutputsTwoBackwards": "graph freed",
    "PlainWithEverythingHidden": DIVERGED,
    "PlainThroughAlias": TWICE,
}
UNAVAILABLE = {
    "AlternatingOptimizers": LIGHTNING >= (2, 0),
    "FairscaleGan": not importlib.util.find_spec("fairscale"),
    "Inputs": TORCH < (1, 8),
}


# These stay loud by default. `test_holding.py` shows how each fails.
NOT_REPAIRED = [
    *("FunctionThatStartsToReenter", "LateGradientAsViews", "LateSharingOnOneRank"),
    *("CollectiveBesideAnUnusedLayer", "SparseByFunction", "UnfreezingOnOneRank", "NoParameterReachedOnOneRank"),
]
FAULTY = [name for name in STOCK_FAULTS if not UNAVAILABLE.get(name)]
REPAIRED = [name for name in FAULTY if name not in NOT_REPAIRED]


def after_steady_steps(program, count=12):
    """Return a program that is healthy at first, so that its fault comes as a surprise."""

    def plain_loss(self, x):
        return Program.forward(self, x).pow(2).mean()

    def loss(self, x, run):
        if run.index < count:
            return plain_loss(self, x)
        run.index -= count
        try:
            return program.loss(self, x, run)
        finally:
            run.index += count

    def step(self, x, optimizers, run):
        run.index -= count
        if run.index >= 0:
            return program.step(self, x, optimizers, run)
        self.zero_grad()
        run.backward(plain_loss(self, x), optimizers[0])
        return optimizers[0].step()

    method = {"step": step} if hasattr(program, "step") else {"loss": loss}
    return type("Surprising", (program,), {"steps": count + program.steps, **method})
