"""A job whose ranks log different values, which a plateau scheduler follows."""

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader

from .jobs import Job, Stream, rank


class Noting(ReduceLROnPlateau):
    def step(self, metrics):
        self.seen = [*getattr(self, "seen", []), float(metrics)]
        super().step(metrics)


class Monitored(Job):
    """Rank 0 has three samples and rank 1 has one, so the means are 4, 2.75, 4 and 5."""

    values, reduce_fx, epochs, shards = ([4, 2, 5, 5], [4, 5, 1, 5]), staticmethod(torch.mean), 4, False

    def val_dataloader(self):
        return DataLoader(Stream([0.0] * (3 - 2 * rank())), batch_size=2)

    def validation_step(self, batch, index):
        value = self.values[rank()][self.current_epoch]
        if value is not None:
            self.log("value", torch.tensor(float(value)), reduce_fx=self.reduce_fx, prog_bar=True)
        self.log("other", torch.tensor(float(rank())))

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        self.plateau = Noting(optimizer, factor=0.5, patience=0)
        return [optimizer], [{"scheduler": self.plateau, "monitor": "value"}]

    def run(self):
        super().run()
        self.notes["seen"] = self.plateau.seen
        self.notes["rate"] = self.trainer.optimizers[0].param_groups[0]["lr"]
        self.notes["other"] = float(self.trainer.callback_metrics.get("other", -1))
