"""A check cannot fail a job."""

import json
import os
import time
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from harness.jobs import Job, Stream, rank, run
from harness.releases import LIGHTNING, TORCH
from torch.utils.data import DataLoader

from lightning_ddp_patches.diagnostics import selection
from lightning_ddp_patches.diagnostics.checks.check import Check
from lightning_ddp_patches.diagnostics.checks.gathers import GatherCheck
from lightning_ddp_patches.fit.listener import MOMENTS


def kinds_of(base):
    return [each for kind in base.__subclasses__() for each in (kind, *kinds_of(kind))]


CHECKS = {kind: kind.code for kind in kinds_of(Check) if hasattr(kind, "code") and kind is not selection.PartialResult}


class Sound(Job):
    epochs = 2

    def make_net(self):
        return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1))

    def options(self):
        return {"callbacks": [pl.callbacks.EarlyStopping("score", mode="min")]}

    def val_dataloader(self):
        return DataLoader(range(4), 2)

    def validation_step(self, ids, index):
        self.log("score", self.loss(ids), sync_dist=True)
        if LIGHTNING >= (1, 2):
            self.all_gather(ids)


def break_every_method(kind):
    def fail(*_, **__):
        raise ValueError("cannot read this")

    for name in [*MOMENTS, "facts", "judge", "look_at", "_note", "_compare"]:
        if name in vars(kind):
            setattr(kind, name, fail)


@pytest.mark.parametrize("kind", CHECKS)
@pytest.mark.slow
def test_a_check_that_raises_on_one_rank_is_not_checked(kind, monkeypatch):
    code = CHECKS[kind]
    if issubclass(kind, GatherCheck) and LIGHTNING < (1, 2):
        pytest.skip("it has no all_gather")

    class Broken(Sound):
        def run(self):
            # That one gathers beside the user's own gather, so it can only fail on all ranks.
            if rank() == 1 or kind is selection.ShapesDiffer:
                break_every_method(kind)
            super().run()
            dist.barrier()
            self.notes["verdict"] = json.loads(Path(os.environ["LIGHTNING_DDP_PATCHES_REPORT"]).read_text())["runs"][0]

    monkeypatch.setenv("LIGHTNING_DDP_PATCHES_REPORT", "verdict.json")
    notes = run(Broken, mode="audit")
    assert [each["weights"] for each in notes] == [each["weights"] for each in run(Sound, mode="off")]
    verdict = notes[0]["verdict"]
    assert "which raised ValueError('cannot read this') on rank 1" in verdict["not_checked"][code]
    assert code not in verdict["checked"]
    assert code == "weights-differ" or "weights-differ" in verdict["checked"]


@pytest.mark.skipif(TORCH < (1, 10), reason="it has no lazy conjugates")
def test_conjugated_named_and_freed_tensors_are_read_or_passed_over(monkeypatch):
    class Exotic(Job):
        def train_dataloader(self):
            spectra = [torch.fft.fft(torch.arange(4.0) + n + 9 * rank()).conj() for n in range(4)]
            names = {"names": ("time",)} if hasattr(torch.Tensor, "names") else {}
            batches = [(each, torch.ones(2, **names)) for each in spectra]
            return DataLoader(Stream(batches), batch_size=None)

        def setup(self, stage=None):
            self.frozen = torch.nn.Linear(64, 64).requires_grad_(False)

        def on_train_start(self):
            self.frozen.weight.storage().resize_(0)

        def training_step(self, batch, index):
            return self.loss(batch[0].real)

        def run(self):
            super().run()
            dist.barrier()
            self.notes["checked"] = list(json.loads(Path("verdict.json").read_text())["runs"][0]["checked"])

    monkeypatch.setenv("LIGHTNING_DDP_PATCHES_REPORT", "verdict.json")
    assert {"weights-differ", "same-batches"} <= set(run(Exotic)[0]["checked"])


@pytest.mark.skipif(not (1, 6) <= LIGHTNING < (2, 0), reason="stock goes on to use the group")
def test_a_group_that_the_user_destroys_at_the_end():
    class Destroys(Sound):
        def on_train_end(self):
            time.sleep(0.3)  # stock can hang if the group goes right after a collective
            dist.destroy_process_group()
            self.notes["score"] = float(self.trainer.callback_metrics["score"])

    assert run(Destroys) == run(Destroys, mode="off")
