"""What the package sends in a steady step, and for a large sampler."""

import pytest
import pytorch_lightning as pl
import torch
from harness.jobs import Job, Stream, checkpoints, orders, rank, run
from harness.releases import TORCH
from lightning_ddp_patches.ranks.board import Board
from torch.utils.data import DataLoader, WeightedRandomSampler

from lightning_ddp_patches.ranks.collectives import Collectives
from lightning_ddp_patches.releases.pytorch import collectives_issued


class Counted(Job):
    """Notes the size of each agreement over the group, and of each question that is put through the store."""

    def run(self):
        self.agreements, self.questions, start, ask = [], [], Collectives._start, Board.ask
        Collectives._start = lambda *args: self.agreements.append(args[1].numpy().nbytes) or start(*args)
        Board.ask = lambda *args: self.questions.append(len(repr(args[2]))) or ask(*args)
        super().run()
        self.notes["bytes"] = sum(self.agreements + self.questions)


class Steady(Counted):
    on_step = False

    def options(self):
        return {"callbacks": [checkpoints(monitor="loss"), pl.callbacks.EarlyStopping("loss", mode="min")]}

    def train_dataloader(self):
        return DataLoader(Stream(range(rank(), 80, 2)))

    def training_step(self, ids, index):
        collectives = collectives_issued(self.trainer.model.process_group)
        self.notes["counts"].append((len(self.agreements), len(self.questions), collectives))
        self.log("loss", self.loss(ids), on_step=self.on_step, on_epoch=True, sync_dist=True)
        return super().training_step(ids, index)


def most_in_a_step(notes):
    """Of agreements, questions and collectives, between two of the guard's checks."""
    counts = torch.tensor(notes[0]["counts"][15:35])
    return (counts[1:] - counts[:-1]).max(0).values.tolist()


@pytest.mark.skipif(TORCH < (1, 9), reason="its group counts nothing")
def test_a_steady_step_has_no_agreement_and_one_collective_more_than_stock():
    stock_collectives = most_in_a_step(run(Steady, mode="off"))[2]
    assert most_in_a_step(run(Steady, enable="all")) == [0, 0, stock_collectives + 1]


def test_a_value_that_is_reduced_in_every_step_stays_off_the_store():
    assert most_in_a_step(run(type("EachStep", (Steady,), {"on_step": True})))[:2] == [2, 0]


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
