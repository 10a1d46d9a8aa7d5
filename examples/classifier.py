"""An ordinary classifier on the digits: a weighted sampler, a plateau scheduler, early stopping and a best checkpoint.

It trains on one device, on two ranks of stock Lightning, and on two ranks with the package, and prints a table.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytorch_lightning as pl
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

RUNS = {"one device": (1, "off"), "stock, two ranks": (2, "off"), "package, two ranks": (2, "on")}
TRAINING_SAMPLES = 1197  # which leaves 600 for validation


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))

    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log("val_loss", self.training_step(batch, index))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.03)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return [optimizer], [{"scheduler": plateau, "monitor": "val_loss"}]


def train(ranks):
    pl.seed_everything(0)
    digits = load_digits()
    images, labels = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
    training, validation = (
        TensorDataset(*each) for each in zip(*(x.split(TRAINING_SAMPLES) for x in (images, labels)))
    )
    classes = training.tensors[1]
    sampler = WeightedRandomSampler(1 / classes.bincount()[classes], len(classes))
    best = pl.callbacks.ModelCheckpoint("checkpoints", monitor="val_loss")
    trainer = pl.Trainer(
        max_epochs=30,
        callbacks=[best, pl.callbacks.EarlyStopping("val_loss", patience=4)],
        accelerator="cpu",
        devices=ranks,
        **({"strategy": "ddp"} if ranks > 1 else {}),
    )
    model = Classifier()
    trainer.fit(model, DataLoader(training, 64 // ranks, sampler=sampler), DataLoader(validation, 100))

    result = {
        "epochs": trainer.current_epoch,
        "last rate": f"{trainer.optimizers[0].param_groups[0]['lr']:.3g}",
        "sum of weights": f"{sum(each.sum() for each in model.parameters()):.4f}",
        "best loss, as Lightning has it": f"{best.best_model_score:.4f}",
    }
    if trainer.is_global_zero:
        model.load_state_dict(torch.load(best.best_model_path)["state_dict"])
        result["true loss of that checkpoint"] = f"{model.training_step(validation.tensors, 0):.4f}"
    Path(f"rank{trainer.global_rank}.json").write_text(json.dumps(result))
    trainer.strategy.barrier()


def column(name):
    ranks, mode = RUNS[name]
    folder = Path(re.sub(r"\W+", "-", name))
    folder.mkdir(exist_ok=True)
    command = [sys.executable, str(Path(__file__).resolve()), str(ranks)]
    environment = {**os.environ, "LIGHTNING_DDP_PATCHES": mode}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)
    if done.returncode:
        errors = re.findall(r"\w+(?:Error|Exception)(?=: )", done.stderr)
        return {"epochs": f"none: {errors[0] if errors else 'it failed'}"}
    results = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(ranks)]
    # A value that differs between the ranks is shown for each.
    return {key: " / ".join(dict.fromkeys(str(each[key]) for each in results if key in each)) for key in results[0]}


def main():
    columns = [column(name) for name in RUNS]
    rows = [["", *RUNS], *([key, *(each.get(key, "-") for each in columns)] for key in columns[0])]
    widths = [max(map(len, cells)) for cells in zip(*rows)]
    print(*("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows), sep="\n")


if __name__ == "__main__":
    train(int(sys.argv[1])) if sys.argv[1:] else main()
