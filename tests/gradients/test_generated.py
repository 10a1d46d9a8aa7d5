"""Seeded random training programs against the naive reference.

GENERATED_PROGRAMS=first:last picks the seeds, as in `GENERATED_PROGRAMS=0:1000`.
GENERATED_ENABLE=full_engine holds every backward.
"""

import os

import pytest
import torch
from harness.generated import generate
from harness.program import mismatch, naive, train, weights
from harness.ranks import launch

FIRST, LAST = map(int, os.environ.get("GENERATED_PROGRAMS", "50:75").split(":"))
ENABLE = os.environ.get("GENERATED_ENABLE", "")
SEEDS_PER_LAUNCH = 25


def failures(seeds, ranks):
    found = {}
    for seed in seeds:
        program = generate(seed, ranks, holds_all=bool(ENABLE))
        try:
            expected, trained = naive(program), weights(train(program))
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
        wrong = [name for name, value in expected.items() if not torch.allclose(trained[name], value, 1e-9, 1e-11)]
        found[seed] = (wrong, trained)
    return found


@pytest.mark.parametrize("first", range(FIRST, LAST, SEEDS_PER_LAUNCH))
@pytest.mark.slow
def test_generated_programs_match_the_reference(first):
    seeds = range(first, min(first + SEEDS_PER_LAUNCH, LAST))
    count = 3 if first // SEEDS_PER_LAUNCH % 4 == 3 else 2
    ranks = launch(lambda: failures(seeds, count), count, timeout=240, enable=ENABLE)
    for rank in ranks:
        assert {seed: wrong for seed, (wrong, _) in rank.value.items() if wrong} == {}
        assert not [seed for seed in seeds if mismatch(ranks[0].value[seed][1], rank.value[seed][1], exact=True)]
        assert not rank.said("diverged")
