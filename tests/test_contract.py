"""Each program ends on the weights of a naive reference with the package, and not without it."""

import importlib.util

import pytest
from harness import programs
from harness.program import assert_right, outcome
from harness.releases import LIGHTNING, TORCH


def only_if(condition, reason, name):
    return pytest.param(name, marks=pytest.mark.skipif(not condition, reason=reason))


BROKEN_ON_STOCK = [
    "SharedCheckpoint",
    "SharedCheckpointAsViews",
    "NestedCheckpoints",
    "DeepCheckpoints",
    "FunctionThatStartsToReenter",
    "LateGradientAsViews",
    "CheckpointOnOneRankBesideCollective",
    "LayerDrop",
    "Unused",
    "Unfreezing",
    "UnfreezingOnOneRank",
    "SwitchingAdapters",
    "ConstantLoss",
    "NoneOnOneRank",
    "NoneOnEveryRankAfterAccumulating",
    only_if(LIGHTNING < (2, 0), "2.0 has one automatic optimizer", "AlternatingOptimizers"),
    "SparseEmbedding",
    "TiedWeights",
    "ChannelsLastAndTwoDtypes",
    "Experts",
    "CheckpointedGan",
    only_if(importlib.util.find_spec("fairscale"), "needs fairscale", "FairscaleGan"),
    "GanWithPenaltyAndClosures",
    "RetainedGraph",
    only_if(TORCH >= (1, 8), "inputs= came in torch 1.8", "Inputs"),
    only_if(TORCH[:2] != (1, 8), "stock is right here", "LocalThenSynchronising"),
    "BareBackward",
    "BareBackwardInClosure",
    "BareAfterManualBackward",
    "GradientsAssignedByHand",
    "AddedParameter",
    "CastMidway",
    "Ppo",
    "Sac",
    "PlainWithEverythingHidden",
    "PlainThroughAlias",
]


@pytest.mark.parametrize("name", [*BROKEN_ON_STOCK, "Gan", "ThrownAwayGradients", "SecondOrder"])
def test_matches_the_reference(name):
    assert_right(getattr(programs, name))


@pytest.mark.parametrize("name", BROKEN_ON_STOCK)
def test_stock_does_not(name):
    assert outcome(getattr(programs, name), timeout=5, mode="off") != "right"


@pytest.mark.parametrize("name", ["BareBackward", "GradientsAssignedByHand"])
def test_a_bare_backward_gets_one_warning(name):
    ranks = assert_right(getattr(programs, name))
    assert [len(rank.said("manual_backward(loss)")) for rank in ranks] == [1, 0]


@pytest.mark.parametrize(
    "name", ["Healthy", "Gan", "GanWithPenaltyAndClosures", "LocalThenSynchronising", "IdleOptimizer"]
)
def test_a_sound_run_gets_no_warning(name):
    for rank in assert_right(getattr(programs, name)):
        assert not rank.said("lightning_ddp_patches")
        assert not rank.said("did not find any unused parameters")
