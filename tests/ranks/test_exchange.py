"""Named numbers are reduced by their names, against sums that are worked out in one process."""

import random
from collections import defaultdict

import pytest
import torch
from harness.jobs import rank
from harness.ranks import launch

from lightning_ddp_patches.ranks.collectives import Ranks
from lightning_ddp_patches.ranks.exchange import Tally, exchange
from lightning_ddp_patches.releases.pytorch import default_group

RANKS, CASES = 3, 60


def logged(case, by_rank):
    """Return (key, value, weight) in this rank's order. In half of the cases all ranks have the same keys."""
    shared, own = random.Random(case), random.Random(f"{case} {by_rank}")
    keys = [f"key{number}" for number in range(shared.choice([0, 1, 8, 9, 30]))]
    if case % 2:
        keys = own.sample(keys, own.randint(0, len(keys)))
    return [(key, own.uniform(-5, 5), own.randint(1, 9)) for key in keys]


def test_keys_in_any_order_and_on_any_ranks():
    def run():
        ranks, results = Ranks(default_group(), torch.device("cpu")), []
        for case in range(CASES):
            mine = {key: Tally.of(value, weight) for key, value, weight in logged(case, rank())}
            merged = exchange(ranks, mine, with_extremes=True).tallies
            results.append({key: [*map(tally.reduced, ("mean", "min", "max"))] for key, tally in merged.items()})
        return results

    of_ranks = [each.value for each in launch(run, RANKS)]
    assert of_ranks == [of_ranks[0]] * RANKS
    for case, result in enumerate(of_ranks[0]):
        pairs = defaultdict(list)
        for key, value, weight in (entry for number in range(RANKS) for entry in logged(case, number)):
            pairs[key].append((value, weight))
        assert result.keys() == pairs.keys()
        for key, entries in pairs.items():
            mean = sum(value * weight for value, weight in entries) / sum(weight for _, weight in entries)
            assert result[key] == pytest.approx([mean, min(entries)[0], max(entries)[0]])
