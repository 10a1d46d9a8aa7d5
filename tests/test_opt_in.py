"""The patches that are off until they are named."""

import random

import numpy
import pytest
import pytorch_lightning as pl
import torch
from harness.jobs import SAMPLES, Job, assert_as_replay, features, orders, rank, run, total_metric
from harness.ranks import attempt, launch
from harness.releases import LIGHTNING
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, random_split

import lightning_ddp_patches


def noise():
    return [torch.rand(1).item(), random.random(), numpy.random.rand()]


class Augmented(list):
    def __getitem__(self, index):
        return index, torch.tensor(noise())


def constant_seed(worker):
    numpy.random.seed(0)


class Noisy(Job):
    epochs = 2

    def run(self):
        pl.seed_everything(3)
        super().run()
        self.notes["afterwards"] = noise()

    def train_dataloader(self):
        generator = torch.Generator().manual_seed(0)
        return DataLoader(
            Augmented(SAMPLES), 2, shuffle=True, num_workers=2, worker_init_fn=constant_seed, generator=generator
        )

    def val_dataloader(self):
        self.notes["split"] = list(random_split(SAMPLES, [8, 8])[0])
        return DataLoader(SAMPLES[:2])

    def training_step(self, batch, index):
        self.notes["noise"] += noise() + batch[1].flatten().tolist()
        return super().training_step(batch[0], index)

    def validation_step(self, ids, index):
        pass


def test_rank_seeds_gives_reproducible_streams_and_keeps_the_split():
    first, second = notes = run(Noisy, enable="rank_seeds")
    assert len(set(first["noise"] + second["noise"])) == 2 * 2 * (4 + 8) * 3
    assert (first["split"], first["afterwards"]) == (second["split"], second["afterwards"])
    assert [sorted(each) for each in orders(notes)] == [SAMPLES] * 2
    assert run(Noisy, enable="rank_seeds") == notes


def test_rank_seeds_leaves_one_rank_alone():
    assert run(Noisy, 1, enable="rank_seeds") == run(Noisy, 1, mode="off")


def test_keep_order_leaves_a_shuffled_loader_alone():
    assert run(Job, enable="keep_order") == run(Job, mode="off")


class Evaluated(Job):
    """With batch norm, whose buffers DDP broadcasts in a forward."""

    epochs, count = 2, 5

    def make_net(self):
        return torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 1))

    def val_dataloader(self):
        return DataLoader(SAMPLES[1 : 1 + self.count])

    def test_dataloader(self):
        return self.val_dataloader()

    predict_dataloader = test_dataloader

    def validation_step(self, ids, index):
        self.notes["means"].append(self.net[0].running_mean.tolist())
        self.net(features(ids))
        self.log("mean", ids.float().mean(), sync_dist=True)

    def test_step(self, ids, index):
        self.log("tested", ids.float().mean(), on_step=True, on_epoch=True, sync_dist=True)

    def forward(self, ids):
        self.notes["predicted"] += ids.tolist()

    def run(self):
        trainer = self.make_trainer()
        trainer.fit(self)
        self.notes["mean"] = float(trainer.callback_metrics["mean"])
        trainer = self.make_trainer()
        trainer.test(self, verbose=False)
        self.notes["tested"] = float(trainer.callback_metrics["tested_epoch"])
        if LIGHTNING >= (1, 3):
            self.make_trainer().predict(self)


class OwnSampler(Evaluated):
    def val_dataloader(self):
        return DataLoader(SAMPLES[1:6], sampler=DistributedSampler(SAMPLES[1:6], shuffle=False))


class OwnBatches(Evaluated):
    def val_dataloader(self):
        return DataLoader(SAMPLES, batch_sampler=BatchSampler(range(1, 6), 2, False))


class TwoSamples(Evaluated):
    count = 2


@pytest.mark.parametrize(
    ("job", "ranks"), [(Evaluated, 2), (Evaluated, 3), (OwnBatches, 2), (OwnSampler, 2), (TwoSamples, 3)]
)
def test_exact_evaluation(job, ranks):
    notes, samples = run(job, ranks, enable="exact_evaluation"), SAMPLES[1 : 1 + job.count]
    assert [(each["mean"], each["tested"]) for each in notes] == [(pytest.approx(numpy.mean(samples)),) * 2] * ranks
    assert notes[0]["means"][-1] == notes[1]["means"][-1] != [0, 0, 0]
    if LIGHTNING >= (1, 3) and job is not OwnSampler:
        assert sorted(sample for each in notes for sample in each.get("predicted", ())) == samples
    assert_as_replay(job, notes)


@pytest.mark.skipif(LIGHTNING < (1, 4), reason="its own metrics came before torchmetrics")
def test_exact_evaluation_with_torchmetrics_and_a_rank_that_has_nothing():
    class Measured(Job):
        epochs = 2

        def __init__(self):
            super().__init__()
            self.total = total_metric()

        def val_dataloader(self):
            return DataLoader([3, 4])

        def validation_step(self, ids, index):
            self.total(ids + self.current_epoch)
            self.log("total", self.total)

        def on_train_end(self):
            self.notes["total"] = (rank(), float(self.trainer.callback_metrics["total"]))

    assert [each["total"] for each in run(Measured, 3, enable="exact_evaluation")] == [(0, 9), (1, 9), (2, 9)]


def test_exact_evaluation_makes_no_list_of_batches_that_are_as_good_as_endless():
    class Endless(Evaluated):
        def options(self):
            return {"limit_val_batches": 2, "limit_test_batches": 2}

        def predict_dataloader(self):
            return DataLoader(SAMPLES)

        def val_dataloader(self):
            return DataLoader(SAMPLES, batch_sampler=BatchSampler(range(10**10), 2, False))

    assert [each["mean"] for each in run(Endless, enable="exact_evaluation", timeout=20)] == [3.5, 3.5]


@pytest.mark.parametrize(
    ("typed", "skip", "applied"),
    [
        ("", "", []),
        (" Keep_Order , RANK_SEEDS ", "", ["rank_seeds", "keep_order"]),
        (" All ", "keep_order", ["rank_seeds", "exact_evaluation"]),
        ("all", "samplers logged_values", ["keep_order"]),
    ],
)
def test_naming_them(typed, skip, applied):
    def states():
        return lightning_ddp_patches.status()["lightning"][0]["patches"]

    found = launch(states, 1, enable=typed, skip=skip)[0].value
    offered = ("rank_seeds", "keep_order", "exact_evaluation")
    assert [name for name in offered if found[name]["state"] == "applied"] == applied


def test_a_name_that_is_no_patch():
    error = attempt(lambda: None, 1, enable="rank_seed")[0].error
    assert "LIGHTNING_DDP_PATCHES_ENABLE names no patch called 'rank_seed'. The valid names are: " in error
