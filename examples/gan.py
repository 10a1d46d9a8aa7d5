"""A least-squares GAN on scikit-learn's 8x8 digits, on two ranks. It never mentions the package.

As in a vocoder there are two discriminators, two `manual_backward` calls, and clipping after each.
Writes samples.png, and each rank's weights, to the current folder. Needs Lightning 1.6 or later.
"""

import argparse

import pytorch_lightning as pl
import torch
from PIL import Image
from pytorch_lightning.strategies import DDPStrategy
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

NOISE, CLASSES = 16, 10


def network(inputs, hidden, outputs):
    layers = [nn.Linear(inputs + CLASSES, hidden), nn.LeakyReLU(0.2), nn.Linear(hidden, hidden), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, nn.Linear(hidden, outputs))


class DigitGan(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = network(NOISE, 128, 64)
        self.discriminators = nn.ModuleList([network(64, 128, 1), network(16, 32, 1)])

    def forward(self, labels):
        noise = torch.randn(len(labels), NOISE, device=self.device)
        return self.generator(torch.cat([noise, labels], 1)).sigmoid()

    def loss(self, images, labels, target):
        halved = nn.functional.avg_pool2d(images.view(-1, 1, 8, 8), 2).flatten(1)
        scores = [judge(torch.cat([view, labels], 1)) for judge, view in zip(self.discriminators, (images, halved))]
        return sum((score - target).pow(2).mean() for score in scores)

    def update(self, optimizer, part, loss):
        optimizer.zero_grad()
        self.manual_backward(loss)
        nn.utils.clip_grad_norm_(part.parameters(), 1.0)
        optimizer.step()

    def training_step(self, batch, _):
        real, labels = batch
        for_generator, for_discriminators = self.optimizers()
        fake = self(labels)
        loss = self.loss(real, labels, 1) + self.loss(fake.detach(), labels, 0)
        self.update(for_discriminators, self.discriminators, loss)
        self.update(for_generator, self.generator, self.loss(fake, labels, 1))

    def configure_optimizers(self):
        return [
            torch.optim.Adam(part.parameters(), 2e-3, (0.5, 0.999)) for part in (self.generator, self.discriminators)
        ]

    def on_train_start(self):
        torch.manual_seed(self.global_rank)  # each rank draws its own noise

    def on_train_end(self):
        torch.save(self.state_dict(), f"rank{self.global_rank}.pt")
        if self.trainer.is_global_zero:
            with torch.no_grad():
                digits = self(torch.eye(CLASSES, device=self.device).repeat(5, 1))
            sheet = nn.functional.pad(digits.view(5, CLASSES, 8, 8), (1, 1, 1, 1)).transpose(1, 2).reshape(50, 100)
            Image.fromarray((255 - 255 * sheet).byte().cpu().numpy()).resize((600, 300), 0).save("samples.png")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=60)
    parser.add_argument("--nodes", type=int, default=1, choices=[1, 2])
    options = parser.parse_args()
    pl.seed_everything(0)
    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(images / 16).float(), torch.eye(CLASSES)[labels])
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=2 // options.nodes,
        num_nodes=options.nodes,
        strategy=DDPStrategy(find_unused_parameters=False),
        max_epochs=options.epochs,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(DigitGan(), DataLoader(digits, batch_size=32, shuffle=True))


if __name__ == "__main__":
    main()
