"""Seeded jobs, broken and healthy, and a callback that makes ranks late in them. For Lightning 1.6 and later."""

import multiprocessing
import os
import random
import time
from pathlib import Path

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, WeightedRandomSampler

from lightning_ddp_patches.diagnostics.hangs import watchdog

from .jobs import Job, Stream, features, rank, size
from .ranks import device

HOOKS = [
    *("on_fit_start", "on_train_start", "on_train_epoch_start", "on_train_batch_start", "on_before_backward"),
    *("on_after_backward", "on_before_optimizer_step", "on_train_batch_end", "on_validation_start"),
    *("on_validation_batch_start", "on_validation_batch_end", "on_validation_epoch_end", "on_validation_end"),
    *("on_train_epoch_end", "on_save_checkpoint", "on_train_end"),
]
STOPPING_HOOKS = ["on_train_epoch_start", "on_train_batch_end", "on_validation_end", "on_train_epoch_end"]
SECONDS_SKIPPED, SECONDS_SLEPT = 320, 0.025
_skipped = multiprocessing.RawValue("d", 0)  # shared by the ranks, which are forked


def use_skipping_clocks():
    """In a rank. Every clock then moves on by minutes whenever some rank stalls, and the watchdog looks often."""
    monotonic, perf_counter = time.monotonic, time.perf_counter
    time.monotonic = lambda: monotonic() + _skipped.value
    time.perf_counter = lambda: perf_counter() + _skipped.value
    watchdog.SECONDS_A_TICK = SECONDS_SLEPT / 3


class Stalls(pl.Callback):
    def __init__(self, is_late):
        self.is_late = is_late

    def stall(self, *_, **__):
        if self.is_late():
            _skipped.value += SECONDS_SKIPPED
            time.sleep(SECONDS_SLEPT)


for _hook in HOOKS:
    setattr(Stalls, _hook, Stalls.stall)


class Generated(Job):
    epochs = 2

    def __init__(self, dice, is_late, folder):
        self.style = dice.choice(["healthy", "unused", "none", "accumulating", "manual", "bare", "mixed"])
        self.is_manual = self.style in ("manual", "bare", "mixed")
        super().__init__()
        self.data = dice.choice(["even", "even", "sampler", "uneven stream", "uneven list"])
        self.shards = "uneven" not in self.data
        self.accumulate = 2 if self.style == "accumulating" else 1
        self.logs = dice.sample(["step", "rare step", "epoch", "own key", "torn"], dice.randint(0, 3))
        self.deciders = dice.sample(["checkpoint", "early stop", "plateau"], dice.randint(0, 2))
        self.stops_in = dice.choice([None, None, dice.choice(STOPPING_HOOKS)])
        self.stopping_ranks = dice.sample(range(size()), dice.randint(1, size()))
        self.talk = dice.choice([None, "all", "pair", "message"])
        self.syncs_validation, self.draws_bar = dice.random() < 0.5, dice.random() < 0.3
        self.odd_rank = dice.randrange(size())
        self.stalls, self.folder = Stalls(is_late), folder
        self.pair = dist.new_group([0, 1]) if self.talk == "pair" else None

    def options(self):
        callbacks = [self.stalls]
        if "checkpoint" in self.deciders:
            callbacks.append(pl.callbacks.ModelCheckpoint(self.folder, "{epoch}-{score:.4f}", "score", save_top_k=2))
        if "early stop" in self.deciders:
            callbacks.append(pl.callbacks.EarlyStopping("score", min_delta=0.3, patience=1))
        return {"callbacks": callbacks, "enable_progress_bar": self.draws_bar}

    def configure_optimizers(self):
        if self.is_manual:
            return [torch.optim.SGD(layer.parameters(), 0.05, momentum=0.9) for layer in self.net[::2]]
        optimizer = super().configure_optimizers()
        if "plateau" not in self.deciders:
            return optimizer
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "score"}}

    def train_dataloader(self):
        if self.data == "sampler":
            dice = torch.Generator().manual_seed(rank())
            return DataLoader(range(18), 2, sampler=WeightedRandomSampler(torch.ones(18), 18, False, dice))
        if self.data == "even":
            return DataLoader(range(6 * size()), 2)
        shard = range(4 * rank(), 4 * rank() + (4 if rank() == self.odd_rank else 8))
        return DataLoader(Stream(shard) if "stream" in self.data else shard, 2)

    def val_dataloader(self):
        return DataLoader(Stream(range(rank(), 4 * size(), size())), 2)

    def training_step(self, ids, index):
        is_odd = (rank(), index) == (self.odd_rank, 1)
        ids, value = self.note(ids), ids.float().mean()
        if "step" in self.logs:
            self.log("step", value, sync_dist=True, prog_bar=True)
        if "rare step" in self.logs and not is_odd:
            self.log("rare", value, sync_dist=True)
        if "epoch" in self.logs:
            self.log("mean", value, on_step=False, on_epoch=True, sync_dist=True, prog_bar=True)
        if "own key" in self.logs:
            self.log(f"class {rank() % 2}", value, on_step=False, on_epoch=True, sync_dist=True)
        if "torn" in self.logs and is_odd:
            self.log("torn", value, on_step=False, on_epoch=True, sync_dist=True)
        self.stalls.stall()
        if self.is_manual:
            return self.manual_step(ids)
        if is_odd and self.style == "unused":
            return self.net[0](features(ids)).pow(2).mean()
        return None if is_odd and self.style == "none" else self.loss(ids)

    def manual_step(self, ids):
        for number, optimizer in enumerate(self.optimizers()):
            optimizer.zero_grad()
            is_bare = self.style == "bare" or (self.style == "mixed" and number == 1)
            (torch.Tensor.backward if is_bare else self.manual_backward)(self.loss(ids))
            self.stalls.stall()
            optimizer.step()

    def validation_step(self, ids, index):
        self.log("score", self.loss(ids), sync_dist=self.syncs_validation)

    def on_train_epoch_start(self):
        self.maybe_stop("on_train_epoch_start")

    def on_train_batch_end(self, *_):
        self.notes["step values"].append(self.metrics("step", "rare"))
        self.maybe_stop("on_train_batch_end")

    def on_validation_end(self):
        self.notes["scores"].append(self.metrics("score"))
        self.maybe_stop("on_validation_end")

    def on_train_epoch_end(self):
        number = torch.full((1,), float(rank()), device=device())
        if self.talk == "all" or (self.talk == "pair" and rank() < 2):
            dist.all_reduce(number, group=self.pair or dist.group.WORLD)
        elif self.talk == "message" and rank() < 2 and device().type == "cpu":
            (dist.send, dist.recv)[rank()](number, 1 - rank())
        self.notes["heard"].append(float(number))
        self.log("at the end", number[0] + rank(), sync_dist=True)
        self.maybe_stop("on_train_epoch_end")

    def maybe_stop(self, hook):
        if hook == self.stops_in and rank() in self.stopping_ranks and self.global_step >= 2:
            self.trainer.should_stop = True

    def metrics(self, *keys):
        logged = self.trainer._logger_connector._callback_metrics  # the property could start a reduction
        return {key: float(value) for key, value in logged.items() if key in keys}


class Timid(random.Random):
    """Mostly takes the first choice and the lowest number, which in `Generated` are the healthy ones."""

    def choice(self, choices):
        return choices[0] if self.random() < 0.7 else super().choice(choices)

    def randint(self, lowest, highest):
        return min(super().randint(lowest, highest), super().randint(lowest, highest))


def outcome(seed, name, is_late, mostly_healthy=False):
    """All that a user would see of one run."""
    job = Generated((Timid if mostly_healthy else random.Random)(seed), is_late, name)
    job.run()
    dist.barrier()
    return {
        **job.notes,
        "weights": job.weights(),
        "global_step": job.trainer.global_step,
        "metrics": {key: float(value) for key, value in job.trainer.callback_metrics.items()},
        "files": sorted(os.listdir(name)) if Path(name).exists() else [],
    }
