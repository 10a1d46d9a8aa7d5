"""A sparse buffer and a transposed one, which each rank has built with values of its own."""

from __future__ import annotations

from typing import Any

import torch

from ..job import Job, Notes, expect


class OddBuffers(Job):
    def register_buffers(self, rank: int) -> None:
        self.net.register_buffer("adjacency", (torch.eye(3) * (1 + rank)).to_sparse())
        self.net.register_buffer("projection", (torch.arange(6.0).view(2, 3) + rank).t())

    def values_of_buffers(self) -> list[Any]:
        return [self.net.adjacency.to_dense().tolist(), self.net.projection.tolist()]

    def run(self) -> None:
        self.register_buffers(torch.distributed.get_rank())
        super().run()
        self.notes["buffers"] = self.values_of_buffers()

    def check(self, notes: Notes) -> None:
        self.register_buffers(rank=0)
        for of_rank in notes:
            expect("the buffers", of_rank["buffers"], self.values_of_buffers())
        super().check(notes)
