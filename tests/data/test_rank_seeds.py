"""Each rank and each loader worker gets random numbers of its own."""

import random

import numpy
import pytorch_lightning as pl
import torch
from harness.jobs import SAMPLES, Job, orders, run
from torch.utils.data import DataLoader, random_split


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
