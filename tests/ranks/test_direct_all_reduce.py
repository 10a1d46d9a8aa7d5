"""The direct all-reduce gives what gloo's own does, and only small groups and rows take it."""

import math

import pytest
import torch
import torch.distributed as dist
from harness.jobs import rank
from harness.ranks import launch

from lightning_ddp_patches.ranks import collectives
from lightning_ddp_patches.ranks.direct_all_reduce import MOST_NUMBERS, DirectAllReduce
from lightning_ddp_patches.releases.pytorch import default_group

RANKS = 3
COUNTS = (2, MOST_NUMBERS, MOST_NUMBERS + 1)


def row_of(number, count):
    return [(-1) ** place * (place + 1) * (number - 0.75) for place in range(count)]


@pytest.mark.parametrize(("most_ranks", "are_direct"), [(RANKS, [True, True, False]), (RANKS - 1, [False] * 3)])
def test_sums_and_maxima(most_ranks, are_direct):
    def run():
        collectives.MOST_RANKS = most_ranks
        ranks = collectives.Ranks(default_group(), torch.device("cpu"))
        works = [ranks.start_reducing_numbers(torch.ones(count), dist.ReduceOp.SUM) for count in COUNTS]
        rows = [row_of(rank(), count) for count in COUNTS]
        reduced = [(ranks.total(row), ranks.highest(row)) for row in rows]  # while the others are in flight
        for work in works:
            work.wait()
        return [isinstance(work, DirectAllReduce) for work in works], reduced

    columns = [list(zip(*(row_of(number, count) for number in range(RANKS)))) for count in COUNTS]
    expected = [(list(map(sum, of_count)), list(map(max, of_count))) for of_count in columns]
    assert [one.value for one in launch(run, RANKS)] == [(are_direct, expected)] * RANKS


def test_all_ranks_round_alike_and_a_second_wait_changes_nothing():
    def run():
        numbers = torch.tensor([[1e16, math.inf], [1.0, 1.0], [-1e16, 1.0]][rank()], dtype=torch.float64)
        work = DirectAllReduce(default_group(), numbers, dist.ReduceOp.SUM)
        work.wait()
        work.wait()
        return numbers.tolist()

    assert [one.value for one in launch(run, RANKS)] == [[1e16 + 1.0 - 1e16, math.inf]] * RANKS
