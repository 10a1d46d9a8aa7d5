"""However late a rank is at any hook, a job ends with the same weights, values, files and number of steps.

STALLED_JOBS=first:last picks the seeds, as in `STALLED_JOBS=0:200`.
"""

import os
import random

import pytest
from harness import stalls
from harness.jobs import rank, size
from harness.ranks import SIMULATED, launch, switch
from harness.releases import LIGHTNING, TORCH

pytestmark = pytest.mark.skipif(LIGHTNING < (1, 6), reason="the jobs use later hooks")
FIRST, LAST = map(int, os.environ.get("STALLED_JOBS", "0:2").split(":"))


def runs(seed):
    stalls.use_skipping_clocks()
    outcomes = {"punctual": stalls.outcome(seed, "punctual", lambda: False)}
    for late in range(size()):
        name = f"rank {late} is late"
        outcomes[name] = stalls.outcome(seed, name, lambda late=late: rank() == late)
    switch("strict")
    dice = random.Random(seed * size() + rank())
    outcomes["strict, and all are late at times"] = stalls.outcome(seed, "strict", lambda: dice.random() < 0.3)
    return outcomes


@pytest.mark.parametrize("backend", ["gloo", SIMULATED])
@pytest.mark.parametrize("seed", range(FIRST, LAST))
@pytest.mark.slow
def test_a_late_rank_changes_no_result(seed, backend):
    if backend == SIMULATED and TORCH < (2, 13):
        pytest.skip("torch cannot simulate a device")
    ranks = launch(lambda: runs(seed), 2 + seed % 2, backend=backend, timeout=120, group_timeout=10**6)
    for each in ranks:
        punctual = each.value["punctual"]
        assert punctual["weights"] == ranks[0].value["punctual"]["weights"]
        for name, outcome in each.value.items():
            assert outcome == punctual, name
