"""Each program ends on the weights of a naive reference with the package, and fails in a known way without it."""

import importlib.util

import pytest
from harness import programs
from harness.program import Program, assert_right, outcome
from harness.releases import LIGHTNING, TORCH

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
    "NoneFromAFunction": "wrong",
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
NAMES = [name for name in STOCK_FAULTS if not UNAVAILABLE.get(name)]


@pytest.mark.parametrize("name", NAMES)
def test_matches_the_reference(name):
    assert_right(getattr(programs, name))


# The others change to the full engine by themselves.
@pytest.mark.parametrize(
    "name",
    [
        *("Unused", "ConstantLoss", "NoneOnOneRank", "NoneOnEveryRankAfterAccumulating", "SparseEmbedding"),
        *("Experts", "Ppo", "Sac", "PlainThroughAlias", "CollectiveBesideAnUnusedLayer"),
    ],
)
def test_also_on_the_full_engine(name):
    assert_right(getattr(programs, name), enable="full_engine")


@pytest.mark.parametrize("name", NAMES)
def test_stock_fails_in_its_particular_way(name):
    expected = STOCK_FAULTS[name]
    assert outcome(getattr(programs, name), mode="off") in (expected if isinstance(expected, tuple) else [expected])


def after_steady_steps(program, count=12):
    """By then the ranks neither vote on a plan nor walk the graph, and the program is a surprise."""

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


# In the first the plain loss reaches no trainable parameter. The second is looked for in a first backward only.
@pytest.mark.parametrize("name", sorted(set(NAMES) - {"SwitchingAdapters", "SparseByFunction"}))
@pytest.mark.slow
def test_also_as_a_surprise_after_steady_steps(name):
    assert_right(after_steady_steps(getattr(programs, name)))


@pytest.mark.parametrize("name", ["BareBackward", "GradientsAssignedByHand"])
def test_a_bare_backward_gets_one_warning(name):
    ranks = assert_right(getattr(programs, name))
    assert [len(rank.said("manual_backward(loss)")) for rank in ranks] == [1, 0]


@pytest.mark.parametrize(
    "name",
    ["Healthy", "Gan", "GanWithPenaltyAndClosures", "LocalThenSynchronising", "IdleOptimizer", "SwappedParameter"],
)
def test_a_sound_run_gets_no_warning(name):
    for rank in assert_right(getattr(programs, name)):
        assert not rank.said("lightning_ddp_patches")
