"""A user's script that never imports the package: validation, sync_dist, a checkpoint, a resumed fit and test.

usage: life_cycle.py ddp|ddp_spawn|ddp_cpu|reference. The reference is one process that sees both ranks' data.
"""

import os
import re
import sys

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

RELEASE = tuple(map(int, re.match(r"(\d+)\.(\d+)", pl.__version__).groups()))


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.early, self.late, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1)
        self.late.requires_grad_(False)

    def loss(self, index):
        ranks = [self.global_rank] if self.trainer.world_size > 1 else [0, 1]
        x = torch.cat([torch.randn(2, 4, generator=torch.Generator().manual_seed(10 * index + r)) for r in ranks])
        return self.head(self.late(self.early(x)).tanh()).pow(2).mean()

    def training_step(self, _, index):
        self.late.requires_grad_(index > 0)  # stock never averages this layer
        loss = self.loss(index)
        self.log("loss", loss.detach(), sync_dist=True)
        return loss

    def validation_step(self, _, index):
        self.log("validation", self.loss(index), sync_dist=True)

    def test_step(self, _, index):
        self.log("test", self.loss(index), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def on_train_end(self):
        torch.save(self.state_dict(), f"epoch{self.trainer.max_epochs}-rank{self.global_rank}.pt")
        self.trainer.save_checkpoint(f"epoch{self.trainer.max_epochs}.ckpt")

    def on_test_epoch_end(self):
        torch.save(self.state_dict(), f"tested-rank{self.global_rank}.pt")


def trainer(launcher, **arguments):
    arguments.update({"use_distributed_sampler" if RELEASE >= (2, 0) else "replace_sampler_ddp": False}, logger=False)
    if launcher == "reference":
        return pl.Trainer(**arguments)
    if RELEASE >= (1, 6):
        return pl.Trainer(accelerator="cpu", devices=2, strategy=launcher, **arguments)
    if RELEASE >= (1, 5) and launcher != "ddp_cpu":
        return pl.Trainer(accelerator="cpu", num_processes=2, strategy=launcher, **arguments)
    return pl.Trainer(accelerator=launcher, num_processes=2, **arguments)


def main(launcher):
    loader, model = DataLoader(range(3)), Model()
    trainer(launcher, max_epochs=1).fit(model, loader, loader)
    if os.environ.get("LOCAL_RANK", "0") == "0":
        torch.save(model.state_dict(), "returned.pt")
    if sys.argv[2:] == ["fit-only"]:
        return
    model = Model()
    if RELEASE >= (1, 5):
        resumed = trainer(launcher, max_epochs=3)
        resumed.fit(model, loader, loader, ckpt_path="epoch1.ckpt")
    else:
        resumed = trainer(launcher, max_epochs=3, resume_from_checkpoint="epoch1.ckpt")
        resumed.fit(model, loader, loader)
    # A new trainer, because in 1.4 the resumed one would load its old checkpoint again.
    (resumed if RELEASE >= (1, 5) else trainer(launcher)).test(model, loader)


if __name__ == "__main__":
    main(sys.argv[1])
