"""Jobs in which a meeting point could hold a rank that stock lets go, or meet a setting that it does not expect."""

import time

import pytest
from harness.jobs import Job, rank, run, variant
from harness.releases import LIGHTNING
from torch.utils.data import DataLoader


class Evaluates(Job):
    shards, lengths = False, (4, 4)

    def val_dataloader(self):
        return DataLoader(range(self.lengths[rank()]), 2)

    def validation_step(self, ids, index):
        self.log("first", float(ids[0]))

    test_dataloader, test_step = val_dataloader, validation_step


class Tested(Evaluates):
    __test__ = False

    def run(self):
        self.notes["results"] = self.make_trainer().test(self, verbose=False)


@pytest.mark.skipif(LIGHTNING < (2, 0), reason="it takes only whole numbers")
def test_an_accumulation_that_came_from_a_division():
    job = variant(Job, accumulate=128 / 64)
    assert run(job) == run(job, mode="off")


@pytest.mark.skipif(LIGHTNING < (1, 7), reason="it reduces every epoch value, so stock hangs")
@pytest.mark.parametrize("base", [Evaluates, Tested])
def test_a_rank_whose_evaluation_shard_is_empty(base):
    class Empty(base):
        lengths, epochs = (4, 0), 2

        def __init__(self):
            super().__init__()
            self.allow_zero_length_dataloader_with_multiple_devices = True

    assert run(Empty, group_timeout=10) == run(Empty, mode="off")


@pytest.mark.skipif(LIGHTNING < (1, 4), reason="its hooks come before the reductions")
def test_rank_zero_scores_a_test_for_longer_than_the_groups_time_out():
    class Scores(Tested):
        def validation_step(self, ids, index):
            pass

        test_step = validation_step

        def on_test_epoch_end(self):
            time.sleep(5 * (rank() == 0))
            self.notes["scored"] = True

    assert [each["scored"] for each in run(Scores, group_timeout=4)] == [True] * 2
