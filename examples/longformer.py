"""A tiny Longformer with re-entrant gradient checkpointing, on two ranks. It never mentions the package.

It learns whether a sequence's tokens are mostly low or mostly high. Writes each rank's weights to the
current folder. Needs Lightning 1.6 or later.
"""

import inspect

import pytorch_lightning as pl
import torch
from pytorch_lightning.strategies import DDPStrategy
from torch.utils.data import DataLoader, TensorDataset
from transformers import LongformerConfig, LongformerForSequenceClassification

LENGTH = 16


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        config = LongformerConfig(
            vocab_size=24,
            hidden_size=32,
            num_hidden_layers=2,
            num_attention_heads=2,
            intermediate_size=64,
            attention_window=8,
            max_position_embeddings=LENGTH + 2,
        )
        self.model = LongformerForSequenceClassification(config)
        enable = self.model.gradient_checkpointing_enable
        enable(*([{"use_reentrant": True}] if inspect.signature(enable).parameters else []))
        self.losses = []

    def training_step(self, batch, _):
        loss = self.model(input_ids=batch[0], labels=batch[1]).loss
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 3e-3)

    def on_train_end(self):
        torch.save(self.state_dict(), f"rank{self.global_rank}.pt")
        self.print(f"loss: {self.losses[0]:.3f} -> {self.losses[-1]:.3f}")


def main():
    pl.seed_everything(0)
    labels = torch.randint(2, (512,))
    tokens = 3 + torch.randint(14, (512, LENGTH)) + 7 * labels[:, None]
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=DDPStrategy(find_unused_parameters=True),
        max_epochs=2,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Classifier(), DataLoader(TensorDataset(tokens, labels), batch_size=16))


if __name__ == "__main__":
    main()
