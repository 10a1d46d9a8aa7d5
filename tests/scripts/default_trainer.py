"""usage: default_trainer.py LAUNCHER. A user's script, with nothing of the Trainer's switched off.

It fits, validates, tests and predicts, and each rank saves what it held and saw after each.
"""

import multiprocessing
import os
import re
import sys
import time
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import nn

RELEASE = tuple(map(int, re.match(r"(\d+)\.(\d+)", pl.__version__).groups()))
# A loader worker never starts if it is forked while gloo's thread frees a tensor. Stock's own can do that.
os.register_at_fork(before=lambda: time.sleep(0.03))


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, x):
        return self.save("predict", self.layers(x))

    def training_step(self, x, index):
        loss = self.layers(x).pow(2).mean()
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, x, index):
        self.log("val_loss", self.save("validate", self.layers(x).pow(2).mean()), sync_dist=True)

    def test_step(self, x, index):
        self.log("test_loss", self.save("test", self.layers(x).pow(2).mean()), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)

    def on_train_end(self):
        self.save("fit", torch.zeros(()))

    def save(self, stage, output):
        values = {"output": output.detach(), **{name: each.detach() for name, each in self.named_parameters()}}
        torch.save(values, Path(f"{stage}-rank{torch.distributed.get_rank()}.pt"))
        return output


def run(**ranks):
    samples = torch.randn(16, 4, generator=torch.Generator().manual_seed(1))
    loader = torch.utils.data.DataLoader(samples, batch_size=2, num_workers=1, multiprocessing_context="fork")
    model, trainer = Model(), pl.Trainer(max_epochs=2, **ranks)
    trainer.fit(model, loader, loader)
    if RELEASE >= (1, 3):
        trainer.validate(model, loader)
    trainer.test(model, loader)
    if RELEASE >= (1, 3):
        trainer.predict(model, loader, return_predictions=False)


def main(launcher):
    # Ranks from a fork server get pickled arguments as spawned ones do, without importing torch anew for each stage.
    multiprocessing.set_forkserver_preload(["pytorch_lightning", "torch._dynamo"])
    get_context = multiprocessing.get_context
    multiprocessing.get_context = lambda method=None: get_context("forkserver" if method == "spawn" else method)
    if RELEASE >= (1, 6):
        run(accelerator="cpu", devices=2, strategy=launcher)
    elif RELEASE >= (1, 5):
        run(accelerator="cpu", num_processes=2, strategy=launcher)
    else:
        run(accelerator="ddp_cpu", num_processes=2)


if __name__ == "__main__":
    main(sys.argv[1])
