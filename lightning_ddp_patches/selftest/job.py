"""What the jobs have in common: a network that notes its batches, and their replay in plain torch."""

from __future__ import annotations

import itertools
from collections import defaultdict
from typing import Any, Dict, List

import torch
from torch import nn
from torch.utils.data import DataLoader

from . import trainers
from .cluster import Layout

Notes = List[Dict[str, Any]]  # each rank's


class WrongResult(Exception):
    """The ranks finished, but not as the reference does."""


def expect(what: str, found: Any, right: Any, tolerance: float | None = None) -> None:
    is_right = found == right if tolerance is None else distance(found, right) <= tolerance
    if not is_right:
        raise WrongResult(f"{what}: {found}, and not {right}")


def distance(first: Any, second: Any) -> float:
    return float((torch.tensor(first, dtype=torch.double) - torch.tensor(second, dtype=torch.double)).abs().max())


def epochs_of(notes: Notes) -> list[list[Any]]:
    """Return the ranks' batches of each step, by epoch. A rank that had none has None."""
    numbers = sorted({epoch for of_rank in notes for epoch, _ in of_rank["steps"]})
    by_rank = [[[ids for epoch, ids in of_rank["steps"] if epoch == number] for of_rank in notes] for number in numbers]
    return [list(itertools.zip_longest(*epoch)) for epoch in by_rank]


def orders(notes: Notes) -> list[list[int]]:
    """Return each epoch's samples, step by step."""
    return [[sample for step in epoch for ids in step for sample in ids or ()] for epoch in epochs_of(notes)]


class Job:
    """The half of a LightningModule that is ours, because the other half may come from either package.

    Each rank calls `run`. A process with no group then calls `check`, on a new instance, with all that they noted.
    """

    epochs, steps, accumulate = 1, 4, 1
    is_manual, shards, finds_unused = False, True, False
    bucket_bytes = 16  # so that gradients leave while backward runs, as those of a large model do
    tolerance = 1e-5
    stays_on_one_host = False  # it runs on two CPU ranks, whatever the cluster has
    trainer: Any
    log: Any
    current_epoch: int
    global_rank: int

    @classmethod
    def build(cls, lightning: Any, layout: Layout) -> Job:
        job: Job = type(cls.__name__, (cls, lightning.LightningModule), {})(lightning, layout)
        return job

    def __init__(self, lightning: Any, layout: Layout) -> None:
        super().__init__()
        self.lightning, self.layout = lightning, layout
        self.samples = list(range(2 * self.steps * layout.size))
        self.notes: dict[str, Any] = defaultdict(list)
        torch.manual_seed(0)
        self.net = self.make_net()
        if self.is_manual:
            trainers.make_manual(lightning, self)

    def make_net(self) -> Any:
        return nn.Sequential(nn.Linear(3, 4), nn.Sequential(nn.Linear(4, 4), nn.Tanh()), nn.Linear(4, 1))

    def features(self, ids: Any) -> Any:
        ids = ids.to(self.net[0].weight)
        return torch.stack([(ids * 0.7).sin(), (ids * 0.3).cos(), ids / len(self.samples)], 1)

    def loss(self, ids: Any, index: int) -> Any:
        return (self.net(self.features(ids)) - 1).pow(2).mean()

    def weights(self) -> list[float]:
        return [value for parameter in self.net.parameters() for value in parameter.flatten().tolist()]

    def configure_optimizers(self) -> Any:
        # Momentum and weight decay tell a gradient that is None from one that is zero.
        return torch.optim.SGD(self.net.parameters(), 0.05, momentum=0.9, weight_decay=0.01)

    def train_dataloader(self) -> Any:
        return DataLoader(self.samples, batch_size=2, shuffle=True)

    def training_step(self, ids: Any, index: int) -> Any:
        self.notes["steps"].append((self.current_epoch, ids.tolist()))
        return self.loss(ids, index)

    def on_train_end(self) -> None:
        self.notes["weights"] = self.weights()
        self.notes["metrics"] = {key: float(value) for key, value in self.trainer.callback_metrics.items()}

    def make_trainer(self, strategy: Any = None, **options: Any) -> Any:
        lightning, layout = self.lightning, self.layout
        ddp = {"find_unused_parameters": self.finds_unused, "bucket_cap_mb": self.bucket_bytes / 2**20}
        vars(torch.distributed)["_DEFAULT_FIRST_BUCKET_BYTES"] = self.bucket_bytes  # older torch ignores the cap there
        trainers.announce_rank(lightning, layout.per_node)
        arguments = trainers.plain(lightning, self.is_manual, self.shards)
        arguments.update(trainers.on_ranks(lightning, layout.per_node, layout.on_gpu, ddp, strategy))
        arguments.update(max_epochs=self.epochs, accumulate_grad_batches=self.accumulate, **options)
        return lightning.Trainer(**arguments)

    def run(self) -> None:
        self.make_trainer().fit(self)

    def check(self, notes: Notes) -> None:
        """Raise WrongResult unless the ranks have noted what one process gets."""
        self.check_samples(notes)
        self.check_weights(notes)

    def check_samples(self, notes: Notes) -> None:
        expect("the samples of each epoch", [sorted(order) for order in orders(notes)], [self.samples] * self.epochs)

    def check_weights(self, notes: Notes) -> None:
        optimizer = Job.configure_optimizers(self)
        for epoch in epochs_of(notes):
            for index, batches in enumerate(epoch):
                self.replay_step([torch.tensor(ids) for ids in batches if ids], index, optimizer)
        for of_rank in notes:
            if of_rank["weights"] != notes[0]["weights"]:
                raise WrongResult(
                    f"the ranks' weights differ by {distance(of_rank['weights'], notes[0]['weights']):.1e}"
                )
        error = distance(notes[0]["weights"], self.weights())
        if not error <= self.tolerance:  # a NaN is wrong too
            raise WrongResult(f"the weights are {error:.1e} from those of one process")

    def replay_step(self, batches: list[Any], index: int, optimizer: Any) -> None:
        """Take one process's step on the batches of all ranks. A rank with no batch or no loss counts as zero."""
        for ids in batches:
            loss = self.loss(ids, index)
            if loss is not None:
                (loss / self.layout.size / self.accumulate).backward()
        if (index + 1) % self.accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
