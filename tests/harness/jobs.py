"""Whole jobs that note what they see, for every release, and their replay in plain torch."""

import contextlib
import os
from collections import defaultdict
from pathlib import Path
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Sampler

from lightning_ddp_patches import _startup
from lightning_ddp_patches.catalogue import PATCHES
from lightning_ddp_patches.selftest.job import epochs_of, orders  # noqa: F401
from lightning_ddp_patches.selftest.jobs.progress_bar import total_metric  # noqa: F401
from lightning_ddp_patches.selftest.jobs.uneven_inputs import Stream  # noqa: F401

from .ranks import attempt, launch, switch
from .releases import LIGHTNING, make_manual, quiet, rank_trainer

SAMPLES = list(range(16))
rank, size = dist.get_rank, dist.get_world_size
OFFERED = [patch.name for patch in PATCHES if patch.is_opt_in]


@contextlib.contextmanager
def settings(**chosen):
    """The package applied anew in this process, for the self-test's ranks to inherit. Gives the installation."""
    try:
        with mock.patch.dict(os.environ):
            switch(**chosen)
            yield _startup.installations.get(pl.__name__)
    finally:
        with mock.patch.dict(os.environ):
            switch()


def features(ids):
    return torch.stack([(ids * 0.7).sin(), (ids * 0.3).cos(), ids / 10.0], 1)


def combined(loaders, mode):
    return (pl.utilities if LIGHTNING >= (2, 0) else pl.trainer.supporters).CombinedLoader(loaders, mode)


def checkpoints(**options):
    place = {"dirpath": "saved"} if LIGHTNING >= (1, 0, 4) else {"filepath": "saved/{epoch}"}
    return pl.callbacks.ModelCheckpoint(**place, **options)


class Custom(Sampler):
    def __init__(self, draw, length=16):
        self.draw, self.length = draw, length

    def __iter__(self):
        return iter(self.draw())

    def __len__(self):
        return self.length


class Job(pl.LightningModule):
    epochs, accumulate, shards, is_manual = 1, 1, True, False

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.net = self.make_net()
        self.notes = defaultdict(list)
        if self.is_manual:
            make_manual(self)

    def make_net(self):
        return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))

    def options(self):
        return {}

    def make_trainer(self, **options):
        options = {"max_epochs": self.epochs, "accumulate_grad_batches": self.accumulate, **self.options(), **options}
        saves = any(isinstance(each, pl.callbacks.ModelCheckpoint) for each in options.get("callbacks", ()))
        return rank_trainer(self.is_manual, shards=self.shards, **{**quiet(saves), **options})

    def run(self):
        self.make_trainer().fit(self)

    def resume(self, **options):
        dist.barrier()
        path = str(max(Path("saved").glob("*[0-9].ckpt")))
        if LIGHTNING >= (1, 5):
            self.make_trainer(**options).fit(self, ckpt_path=path)
        else:
            self.make_trainer(resume_from_checkpoint=path, **options).fit(self)

    def configure_optimizers(self):
        return torch.optim.SGD(self.net.parameters(), 0.05, momentum=0.9, weight_decay=0.01)

    def train_dataloader(self):
        return DataLoader(SAMPLES, batch_size=2, shuffle=True)

    def loss(self, ids):
        return (self.net(features(ids)) - 1).pow(2).mean()

    def note(self, ids):
        self.notes["steps"].append((self.current_epoch, ids.reshape(-1).tolist()))
        return ids.reshape(-1)

    def training_step(self, ids, index):
        return self.loss(self.note(ids))

    def weights(self):
        return torch.cat([each.detach().flatten() for each in self.net.parameters()]).tolist()


def _notes_of(job_class):
    job = job_class()
    job.run()
    return {**job.notes, "steps": job.notes["steps"], "weights": job.weights()}


def run(job_class, count=2, warns=False, **settings):
    """Each rank's notes, with what the package said under "said"."""
    ranks = launch(lambda: _notes_of(job_class), count, **settings)
    notes = [{**each.value, "said": each.said("lightning_ddp_patches: ")} for each in ranks]
    assert warns or not any(each["said"] for each in notes), [each["said"] for each in notes]
    return notes


def failure(job_class, count=2, timeout=30, **settings):
    """All that the ranks raised."""
    return "\n".join(each.error for each in attempt(lambda: _notes_of(job_class), count, timeout=timeout, **settings))


def replay(job_class, notes):
    """The weights that one process gets from the same batches. A rank without one counts as zero."""
    job = job_class()
    made = job.configure_optimizers()
    optimizer, schedulers = (made[0][0], made[1]) if isinstance(made, tuple) else (made, [])
    for epoch in epochs_of(notes):
        for number, step in enumerate(epoch, 1):
            (sum(job.loss(torch.tensor(ids)) for ids in step if ids) / len(notes) / job.accumulate).backward()
            if number % job.accumulate == 0 or number == len(epoch):
                optimizer.step()
                optimizer.zero_grad()
                _step(schedulers, "step")
        _step(schedulers, "epoch")
    return job.weights()


def _step(schedulers, interval):
    for each in schedulers:
        if each["interval"] == interval:
            each["scheduler"].step()


def apart(function):
    """In a process of its own, because old torch cannot fork after a backward."""
    return launch(function, 1, mode="off")[0].value


def assert_as_replay(job_class, notes):
    assert all(each["weights"] == notes[0]["weights"] for each in notes)
    assert notes[0]["weights"] == pytest.approx(apart(lambda: replay(job_class, notes)), abs=1e-5)


def variant(base, **changes):
    return type(base.__name__, (base,), changes)
