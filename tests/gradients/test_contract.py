"""Each program ends on the weights of a naive reference with the package, and fails in a known way without it."""

import pytest
from harness import programs
from harness.program import assert_right, outcome
from harness.stock_faults import FAULTY, REPAIRED, STOCK_FAULTS, after_steady_steps


@pytest.mark.parametrize("name", REPAIRED)
def test_matches_the_reference(name):
    assert_right(getattr(programs, name))


@pytest.mark.parametrize("name", FAULTY)
@pytest.mark.slow
def test_stock_fails_in_its_particular_way(name):
    expected = STOCK_FAULTS[name]
    assert outcome(getattr(programs, name), mode="off") in (expected if isinstance(expected, tuple) else [expected])


# In the first the plain loss reaches no trainable parameter. The second has to show in the first backward.
@pytest.mark.parametrize("name", sorted(set(REPAIRED) - {"SwitchingAdapters", "CheckpointOnOneRankBesideCollective"}))
@pytest.mark.slow
def test_also_as_a_surprise_after_steady_steps(name):
    assert_right(after_steady_steps(getattr(programs, name)))


@pytest.mark.parametrize(
    "name",
    ["Healthy", "Gan", "GanWithPenaltyAndClosures", "LocalThenSynchronising", "IdleOptimizer", "SwappedParameter"],
)
def test_a_sound_run_gets_no_warning(name):
    for rank in assert_right(getattr(programs, name)):
        assert not rank.said("lightning_ddp_patches")
