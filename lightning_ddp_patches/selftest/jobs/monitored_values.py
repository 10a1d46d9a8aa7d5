"""A plateau scheduler follows a value that gets worse on rank 0, and better on average."""

from __future__ import annotations

from typing import Any

import torch

from ..job import Job, Notes, expect


class Plateau(Job):
    epochs = 2

    def monitored(self, epoch: int, rank: int) -> float:
        if epoch == 0:
            return 4.0
        return 5.0 if rank == 0 else 1.0

    def configure_optimizers(self) -> Any:
        optimizer = super().configure_optimizers()
        self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return [optimizer], [{"scheduler": self.plateau, "monitor": "value"}]

    def training_step(self, ids: Any, index: int) -> Any:
        # A step's value, because 1.4 to 1.6 reduce every epoch's.
        value = self.monitored(self.current_epoch, self.global_rank)
        self.log("value", torch.tensor(value, device=ids.device), prog_bar=True)
        return super().training_step(ids, index)

    def run(self) -> None:
        super().run()
        self.notes.update(best=float(self.plateau.best), rate=self.plateau.optimizer.param_groups[0]["lr"])

    def check(self, notes: Notes) -> None:
        size = self.layout.size
        self.configure_optimizers()
        for epoch in range(self.epochs):
            self.plateau.step(sum(self.monitored(epoch, rank) for rank in range(size)) / size)
        rate = self.plateau.optimizer.param_groups[0]["lr"]
        expect("the ranks' rates", [of_rank["rate"] for of_rank in notes], [rate] * size)
        expect("the ranks' best values", [of_rank["best"] for of_rank in notes], [self.plateau.best] * size, 1e-5)
        super().check(notes)
