"""A wrapper with a static graph, whose first backward is local because gradients accumulate."""

from __future__ import annotations

from ..job import Job


class StaticGraph(Job):
    epochs, accumulate = 2, 2

    def on_train_start(self) -> None:
        self.trainer.model._set_static_graph()  # the constructor takes it only from torch 1.11
