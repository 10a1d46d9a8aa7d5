"""A fit whose root device is `meta`, with a reduce that, like NCCL, takes tensors only from that device."""

import contextlib

import torch

from .program import build, module_for
from .programs import Healthy
from .releases import LIGHTNING, rank_trainer, strategy_class


class Measured(Exception):
    """Nothing can train on `meta`, so the fit ends here."""


def measure_loader(name="Plain", hook="setup"):
    """(the number of batches, the device of the model's parameters) as a user's hook gets them."""

    def reduce(self, tensor, *_, **__):
        if tensor.device.type != "meta":
            raise RuntimeError("Tensors must be CUDA and dense")
        return torch.tensor(2 * Healthy.steps)

    def measure(self, stage=None):
        if hook == "configure_optimizers":
            batches = self.trainer.estimated_stepping_batches
        else:
            self.trainer.reset_train_dataloader(self)
            batches = self.trainer.num_training_batches
        found.extend([batches, next(self.parameters()).device.type])
        raise Measured

    found = []
    changes = {"root_device": torch.device("meta"), "reduce": reduce, "teardown": lambda self: None}
    changes["reconciliate_processes"] = lambda self, trace: None
    changes["configure_ddp"] = lambda self: None  # gloo cannot broadcast on `meta`
    module = module_for(build(Healthy))
    setattr(type(module), hook, measure)
    trainer = rank_trainer(strategy=type(name, (strategy_class(),), changes))
    if LIGHTNING >= (1, 6):
        trainer.accelerator.setup_environment = lambda device: None  # it insists on the CPU
    with contextlib.suppress(Measured):
        trainer.fit(module)
    return found
