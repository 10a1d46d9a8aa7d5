"""A fit whose root device is `meta`, with a reduce that, like NCCL, takes tensors only from that device."""

import contextlib

import pytorch_lightning as pl

from lightning_ddp_patches.selftest.jobs.model_to_device import strategy_on_meta

from .program import build, module_for
from .programs import Healthy
from .releases import LIGHTNING, rank_trainer


class Measured(Exception):
    """Nothing can train on `meta`, so the fit ends here."""


def measure_loader(name="Plain", hook="setup"):
    """(the number of batches, the device of the model's parameters) as a user's hook gets them."""

    def measure(self, stage=None):
        if hook == "configure_optimizers":
            batches = self.trainer.estimated_stepping_batches
        else:
            self.trainer.reset_train_dataloader(self)
            batches = self.trainer.num_training_batches
        found.extend([batches, next(self.parameters()).device.type])
        raise Measured

    found = []
    module = module_for(build(Healthy))
    setattr(type(module), hook, measure)
    trainer = rank_trainer(strategy=strategy_on_meta(pl, 2 * Healthy.steps, name))
    if LIGHTNING >= (1, 6):
        trainer.accelerator.setup_environment = lambda device: None  # it insists on the CPU
    with contextlib.suppress(Measured):
        trainer.fit(module)
    return found
