"""Whatever stock finishes with equal ranks ends on the same bits, with no warning of ours and nothing left behind.

ORDINARY_JOBS=first:last picks the seeds, as in `ORDINARY_JOBS=0:500`.
"""

import os
import re
from pathlib import Path

import pytest
import torch.distributed as dist
from harness import ordinary_jobs
from harness.leftovers import growth_since, leftovers
from harness.ranks import attempt, errors, launch

FIRST, LAST = map(int, os.environ.get("ORDINARY_JOBS", "0:8").split(":"))


def job(seed, allowed=None):
    result = ordinary_jobs.run(seed)
    dist.barrier()
    left = growth_since(allowed[dist.get_rank()]) if allowed else leftovers()
    files = {re.sub(r"\d+|tfevents.*", "", str(path)) for path in Path().rglob("*") if not path.name[0].isdigit()}
    return result, files, left


@pytest.mark.parametrize("seed", range(FIRST, LAST))
@pytest.mark.slow
def test_an_ordinary_job(seed):
    stock = attempt(lambda: job(seed), mode="off", group_timeout=10)
    if errors(stock).strip():
        pytest.skip(f"stock fails: {errors(stock).strip().splitlines()[-1][:80]}")
    if stock[0].value[0][0] != stock[1].value[0][0]:
        pytest.skip("stock's ranks differ")
    allowed = [rank.value[2] for rank in stock]
    skip = "set_epoch" if stock[0].value[0][2] else ""
    for before, after in zip(stock, launch(lambda: job(seed, allowed), skip=skip)):
        assert after.value[:2] == before.value[:2]
        assert not after.said("lightning_ddp_patches")
        assert after.value[2] == {}
