"""A loop of the user's own under Fabric, with a layer that is unused and one that is unfrozen."""

from __future__ import annotations

import importlib
from typing import Any

import torch
from torch import nn

from .. import trainers
from .rebuild_buckets import UnusedAndUnfrozen


class LossOf(nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self, job: UnusedAndUnfrozen) -> None:
        super().__init__()
        self.net, self.forward = job.net, job.loss


class UnderFabric(UnusedAndUnfrozen):
    def run(self) -> None:
        is_unified = self.lightning.__name__.startswith("lightning.")
        package: Any = importlib.import_module("lightning.fabric" if is_unified else "lightning_fabric")
        trainers.announce_rank(self.lightning, self.layout.per_node)
        fabric = package.Fabric(
            accelerator="cuda" if self.layout.on_gpu else "cpu",
            strategy="ddp",
            devices=self.layout.per_node,
            num_nodes=self.layout.size // self.layout.per_node,
        )
        fabric.launch()
        model, optimizer = fabric.setup(LossOf(self), self.configure_optimizers())
        shard = torch.tensor(self.samples[fabric.global_rank :: self.layout.size])
        for index, ids in enumerate(shard.split(2)):
            self.notes["steps"].append((0, ids.tolist()))
            fabric.backward(model(ids, index))
            optimizer.step()
            optimizer.zero_grad()
        self.notes["weights"] = self.weights()
