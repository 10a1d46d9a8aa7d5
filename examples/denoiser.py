"""A denoiser for the digits that finishes on two ranks without an error, though the second rank adds nothing.

Run it with LIGHTNING_DDP_PATCHES=audit to learn why.
"""

import pytorch_lightning as pl
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, IterableDataset


class Stream(IterableDataset):
    def __init__(self, images):
        self.images = images

    def __iter__(self):
        return iter(self.images)


class Denoiser(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))

    def training_step(self, images, index):
        return nn.functional.mse_loss(self.net(images + 0.3 * torch.randn_like(images)), images)

    def validation_step(self, images, index):
        self.log("val_loss", self.training_step(images, index), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.003)


if __name__ == "__main__":
    pl.seed_everything(0)
    training, validation = torch.tensor(load_digits().data / 16, dtype=torch.float32).split(1500)
    trainer = pl.Trainer(max_epochs=2, accelerator="cpu", devices=2, strategy="ddp")
    trainer.fit(Denoiser(), DataLoader(Stream(training), 50), DataLoader(validation, 50))
