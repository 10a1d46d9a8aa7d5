"""Runs a job, and returns all that the package said of it."""

import contextlib
import inspect
import io
import json
import logging
import os
from pathlib import Path
from typing import NamedTuple

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, DistributedSampler

from .jobs import SAMPLES, Job, rank
from .ranks import launch, switch, unwrapped


class Outcome(NamedTuple):
    printed: str
    report: dict
    raised: str
    logged: str
    notes: dict
    warnings: list

    @property
    def codes(self):
        return [each["code"] for each in self.report["findings"]]

    @property
    def run(self):
        return self.report["runs"][-1]

    def finding(self, code):
        return " ".join(self.report["findings"][self.codes.index(code)].values())


def log_to(stream):
    """In a rank. Lightning's logger has had several names, and does not always pass records on."""
    for name in ("lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities", "lightning_ddp_patches"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [logging.StreamHandler(stream)], False
        logger.setLevel(logging.INFO)


def observe(job_class, mode="audit", count=2, skip="", enable=""):
    """What rank 0 printed, wrote, raised, logged and warned of. The others must say nothing."""

    def watch():
        os.environ["LIGHTNING_DDP_PATCHES_REPORT"] = " new folder/report.json "
        switch(mode, skip, enable)
        printed, logged, raised, job = io.StringIO(), io.StringIO(), "", job_class()
        log_to(logged)
        with contextlib.redirect_stderr(printed):
            try:
                job.run()
            except (RuntimeError, ZeroDivisionError) as error:
                raised = str(error)
        report = None if rank() else json.loads(Path("new folder/report.json").read_text())
        notes = {**job.notes, "weights": job.weights()}
        return unwrapped(printed.getvalue()), report, unwrapped(raised), logged.getvalue(), notes

    first, *others = launch(watch, count)
    for each in others:
        assert "lightning_ddp_patches" not in each.value[0] + each.value[3]
        assert not each.said("lightning_ddp_patches: ")
    return Outcome(*first.value, first.said("lightning_ddp_patches: "))


def logged(function):
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    for name in ("lightning", "pytorch_lightning"):
        logging.getLogger(name).addHandler(handler)
    return function(), [line for line in lines if line.startswith("lightning_ddp_patches")]


def line_of(function, words):
    lines, first = inspect.getsourcelines(function)
    offset = next(number for number, line in enumerate(lines) if words in line)
    return f"{inspect.getsourcefile(function)}:{first + offset}"


class Sound(Job):
    """With batch norm, a frozen layer, and noise from seeds of each rank's own."""

    epochs = 2

    def make_net(self):
        frozen = torch.nn.Linear(3, 3).requires_grad_(False)
        return torch.nn.Sequential(frozen, torch.nn.BatchNorm1d(3), torch.nn.Dropout(0.1), torch.nn.Linear(3, 1))

    def on_train_start(self):
        torch.manual_seed(rank())

    def train_dataloader(self):
        return DataLoader(SAMPLES, 2, sampler=DistributedSampler(SAMPLES))

    def val_dataloader(self):
        return DataLoader(SAMPLES[:4])

    def validation_step(self, ids, index):
        self.log("loss", self.loss(ids), sync_dist=True)

    def options(self):
        return {"callbacks": [pl.callbacks.EarlyStopping("loss", mode="min")]}
