"""What the patches for data and metrics send."""

from multiprocessing.connection import Connection

import pytorch_lightning as pl
import torch
from harness.jobs import Job, Stream, checkpoints, orders, rank, run
from torch.utils.data import DataLoader, WeightedRandomSampler

from lightning_ddp_patches.releases.pytorch import collectives_issued


class Counted(Job):
    def run(self):
        self.sent, send = [], Connection.send_bytes
        Connection.send_bytes = lambda link, data: self.sent.append(len(data)) or send(link, data)
        super().run()
        self.notes["bytes"] = sum(self.sent)


def test_a_steady_step_has_no_vote_and_one_collective_more_than_stock():
    class Steady(Counted):
        def options(self):
            return {"callbacks": [checkpoints(monitor="loss"), pl.callbacks.EarlyStopping("loss", mode="min")]}

        def train_dataloader(self):
            return DataLoader(Stream(range(rank(), 80, 2)))

        def training_step(self, ids, index):
            self.notes["counts"].append((len(self.sent), collectives_issued(self.trainer.model.process_group)))
            self.log("loss", self.loss(ids), on_step=False, on_epoch=True, sync_dist=True)
            return super().training_step(ids, index)

    def fewest_in_a_step(notes):
        """A heartbeat may speak in any step."""
        counts = torch.tensor(notes[0]["counts"][15:35])
        return (counts[1:] - counts[:-1]).min(0).values.tolist()

    votes, collectives = fewest_in_a_step(run(Steady, enable="all"))
    assert votes == 0
    assert collectives == fewest_in_a_step(run(Steady, mode="off"))[1] + 1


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
