"""The first layer is frozen when DDP is built and trains from the third step. The second is not always used."""

from __future__ import annotations

from typing import Any

from ..job import Job


class Unfreezing(Job):
    finds_unused = True

    def make_net(self) -> Any:
        net = super().make_net()
        net[0].requires_grad_(False)
        return net

    def loss(self, ids: Any, index: int) -> Any:
        self.net[0].requires_grad_(index >= 2)
        return super().loss(ids, index)


class UnusedAndUnfrozen(Unfreezing):
    finds_unused = False

    def loss(self, ids: Any, index: int) -> Any:
        if index != 1:
            return super().loss(ids, index)
        stem, _, head = self.net
        return (head(stem(self.features(ids))) - 1).pow(2).mean()
