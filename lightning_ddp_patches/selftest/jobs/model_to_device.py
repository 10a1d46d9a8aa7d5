"""`setup` asks for the number of batches, which the ranks reduce before the model is on its device."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from ..job import Job, Notes, expect
from ..trainers import release, strategy_class


class Measured(Exception):
    """Nothing can train on `meta`, so the fit ends here."""


def strategy_on_meta(lightning: Any, total: int, name: str = "OnMeta") -> Any:
    """Return a strategy whose root device is `meta`. Like NCCL it reduces only what is there, always to `total`."""

    def reduce(self: Any, tensor: Any, *_: Any, **__: Any) -> Any:
        if tensor.device.type != "meta":
            raise RuntimeError("Tensors must be CUDA and dense")
        return torch.tensor(total)

    left_out = dict.fromkeys(("teardown", "reconciliate_processes", "configure_ddp"), lambda *_: None)
    return type(name, (strategy_class(lightning),), {"root_device": torch.device("meta"), "reduce": reduce, **left_out})


class EarlyLength(Job):
    def setup(self, stage: str | None = None) -> None:
        if release(self.lightning) >= (2, 0):
            self.trainer.fit_loop.setup_data()
        else:
            self.trainer.reset_train_dataloader(self)
        self.notes["batches"] = self.trainer.num_training_batches
        self.notes["device"] = self.net[0].weight.device.type
        raise Measured

    def run(self) -> None:
        on_meta = not self.layout.on_gpu and release(self.lightning) >= (1, 5)  # earlier ones reduce nothing here
        trainer = self.make_trainer(strategy_on_meta(self.lightning, len(self.samples) // 2) if on_meta else None)
        if on_meta and release(self.lightning) >= (1, 6):
            # It insists on the CPU, under either name.
            trainer.accelerator.setup_environment = trainer.accelerator.setup_device = lambda device: None
        with contextlib.suppress(Measured):
            trainer.fit(self)

    def check(self, notes: Notes) -> None:
        for of_rank in notes:
            expect("the number of batches", of_rank["batches"], len(self.train_dataloader()) // self.layout.size)
            if (1, 5) <= release(self.lightning) < (1, 8):  # the others have no need to move it yet
                expect("the model's device", of_rank["device"], "cuda" if self.layout.on_gpu else "meta")
