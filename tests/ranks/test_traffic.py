"""What the package sends in a steady step, and for a large sampler."""

import pytest
import pytorch_lightning as pl
import torch
from harness.jobs import Job, checkpoints, orders, rank, run, size, variant
from harness.releases import TORCH
from torch.utils.data import DataLoader, WeightedRandomSampler

from lightning_ddp_patches.ranks import collectives
from lightning_ddp_patches.ranks.collectives import Ranks
from lightning_ddp_patches.ranks.mailbox import Folder
from lightning_ddp_patches.releases.pytorch import collectives_issued


class Counted(Job):
    """Notes the size of each of the package's all-reduces and gathers, and each of its calls of the store."""

    def run(self):
        self.sent, self.store_calls = [], []
        collectives.MOST_RANKS = 1  # as in a large job, whose small all-reduces are the group's own
        self.count(Ranks, "_start_all_reduce", self.sent, lambda tensor, _: tensor.numpy().nbytes)
        self.count(Ranks, "gather", self.sent, lambda value: len(repr(value)))
        self.count(Folder, "__getattr__", self.store_calls, lambda *_: 0)
        super().run()
        self.notes["bytes"] = sum(self.sent)

    def count(self, owner, name, sizes, size_of):
        method = getattr(owner, name)
        setattr(owner, name, lambda itself, *args: sizes.append(size_of(*args)) or method(itself, *args))


class Steady(Counted):
    on_step = False

    def options(self):
        return {"callbacks": [checkpoints(monitor="loss"), pl.callbacks.EarlyStopping("loss", mode="min")]}

    def train_dataloader(self):
        return DataLoader(range(80))

    def training_step(self, ids, index):
        issued = collectives_issued(self.trainer.model.process_group)
        self.notes["counts"].append((len(self.sent), len(self.store_calls), issued))
        self.log("loss", self.loss(ids), on_step=self.on_step, on_epoch=True, sync_dist=True)
        return super().training_step(ids, index)


def most_in_a_step(notes):
    """Of our collectives, our calls of the store, and all collectives, between two of the guard's checks."""
    counts = torch.tensor(notes[0]["counts"][15:35])
    return (counts[1:] - counts[:-1]).max(0).values.tolist()


@pytest.mark.skipif(TORCH < (1, 9), reason="its group counts nothing")
def test_a_steady_step_has_one_collective_more_than_stock():
    stock_collectives = most_in_a_step(run(Steady, mode="off"))[2]
    assert most_in_a_step(run(Steady, enable="all")) == [1, 0, stock_collectives + 1]


def test_a_value_that_is_reduced_in_every_step_stays_off_the_store():
    value, no_more, notice = 1, 1, 1
    assert most_in_a_step(run(variant(Steady, on_step=True)))[:2] == [value + no_more + notice, 0]


def test_what_a_rank_sends_does_not_grow_with_the_number_of_ranks():
    job = variant(Steady, epochs=2, train_dataloader=lambda self: DataLoader(range(4 * size())))
    on_two, on_five = (run(job, count)[0]["bytes"] for count in (2, 5))
    assert on_five == on_two > 0


def test_no_list_of_indices_travels():
    class Large(Counted):
        def options(self):
            return {"limit_train_batches": 2}

        def train_dataloader(self):
            torch.manual_seed(rank())
            return DataLoader(range(200_000), 500, sampler=WeightedRandomSampler(torch.ones(200_000), 200_000, False))

    notes = run(Large)
    assert len(set(orders(notes)[0])) == 2000
    assert max(each["bytes"] for each in notes) < 40_000
