"""Gradient programs and whole jobs, run in one way and compared with a reference from plain CPU ranks.

`how(function, count)` is that way. It returns what `launch` does.
"""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from .jobs import Job, Stream, assert_as_replay, orders, rank
from .program import judge, naive, train, weights
from .ranks import device, launch
from .releases import manual_backward, optimizers_of

SOUND_PROGRAMS = ["Healthy", "Accumulating", "HarmlessFunction", "CollectiveInBackward"]
# Steady steps take time, so only one program of each kind also runs after them.
SURPRISES = ["Unused", "ConstantLoss", "NoneOnOneRank", "UnfrozenAndUsedOnOneRank", "SharedCheckpointAsViews", "Ppo"]


def in_groups(names, size=10):
    """Parameters of a test, so that several programs share the cost of a launch."""
    groups = [names[start : start + size] for start in range(0, len(names), size)]
    return [pytest.param(group, id=f"{group[0]}..{group[-1]}") for group in groups]


def assert_programs_right(programs, how):
    """`programs` is a dictionary by name."""
    verdicts = {}
    for count in sorted({program.ranks for program in programs.values()}):
        verdicts.update(_verdicts({name: each for name, each in programs.items() if each.ranks == count}, count, how))
    assert verdicts == dict.fromkeys(programs, "right")


def _verdicts(programs, count, how):
    references = launch(lambda: _in_turn(naive, programs), count, mode="off")
    ranks = how(lambda: _in_turn(trained_weights, programs), count)
    assert not [message for each in ranks for message in each.said("diverged")]
    verdicts = {}
    for name, program in programs.items():
        pairs = [each._replace(value=(right.value[name], each.value[name])) for right, each in zip(references, ranks)]
        verdicts[name] = judge(pairs, getattr(program, "kept_local", ()))
    return verdicts


def _in_turn(function, cases):
    results = {}
    for name, case in cases.items():
        try:
            results[name] = function(case)
        except Exception as error:
            raise RuntimeError(f"{name} failed") from error
    return results


def trained_weights(program):
    if device().type == "cpu":
        return weights(train(program))
    # Programs make their parameters on the CPU, and some do so in the middle of a fit.
    with nn.modules.module.register_module_parameter_registration_hook(_move_to_device):
        return {name: value.cpu() for name, value in weights(train(program)).items()}


def _move_to_device(module, name, parameter):
    if parameter is not None and parameter.device != device():
        return nn.Parameter(parameter.detach().to(device()), parameter.requires_grad)
    return None  # which leaves it as it is


class Uneven(Job):
    epochs, shards, lengths, make_shard = 2, False, (5, 3), Stream

    def own_samples(self):
        start = 2 * sum(self.lengths[: rank()])
        return range(start, start + 2 * self.lengths[rank()])

    def train_dataloader(self):
        return DataLoader(self.make_shard(self.own_samples()), batch_size=2)

    def note(self, ids):
        step = (self.current_epoch, ids.tolist())
        is_repeat = step in self.notes["steps"] or step[1][0] not in self.own_samples()
        self.notes["repeats" if is_repeat else "steps"].append(step)
        return ids


class UnevenAndAccumulating(Uneven):
    lengths, accumulate, make_shard = (1, 6), 2, list


class UnevenAfterSteadySteps(Uneven):
    epochs, lengths = 1, (19, 16)

    def loss(self, ids):
        return super().loss(ids % 16)  # larger features would make training unstable


class UnevenAndManual(Uneven):
    is_manual = True

    def training_step(self, ids, index):
        (optimizer,) = optimizers_of(self)
        optimizer.zero_grad()
        manual_backward(self, self.loss(self.note(ids)), optimizer)
        optimizer.step()


UNEVEN_JOBS = [Uneven, UnevenAndAccumulating, UnevenAfterSteadySteps, UnevenAndManual]


def assert_uneven_shards_right(how):
    ranks = how(lambda: _in_turn(_notes_of, {job.__name__: job for job in UNEVEN_JOBS}), 2)
    for job in UNEVEN_JOBS:
        notes = [each.value[job.__name__] for each in ranks]
        assert [sorted(epoch) for epoch in orders(notes)] == [list(range(2 * sum(job.lengths)))] * job.epochs
        assert_as_replay(job, notes)


def _notes_of(job_class):
    job = job_class()
    job.run()
    return {**job.notes, "weights": job.weights()}


class Logging(Uneven):
    """Rank 0 trains on the samples 0 to 9, and rank 1 on 10 to 15. Each validates on its row of `values`."""

    epochs, values = 1, ([0.0, 1.0, 2.0, 3.0], [10.0])

    def val_dataloader(self):
        return DataLoader(Stream(torch.tensor(self.values[rank()])), batch_size=2)

    def training_step(self, ids, index):
        self.log("step", ids.float().mean(), sync_dist=True)
        self.log("epoch", ids.float().mean(), on_step=False, on_epoch=True, sync_dist=True)
        return super().training_step(ids, index)

    def on_train_batch_end(self, *_):
        self.notes["step"].append(float(self.trainer.callback_metrics["step"]))

    def validation_step(self, values, index):
        self.log("mean", values.mean(), sync_dist=True)
        self.log("max", values.max(), sync_dist=True, reduce_fx=torch.max)
        self.log("number", float(values.mean()), sync_dist=True)
        if rank() == 1:
            self.log("rare", values.mean(), sync_dist=True)

    def on_train_end(self):
        self.notes["metrics"] = {key: float(value) for key, value in self.trainer.callback_metrics.items()}


def assert_logged_values_right(how):
    notes = [each.value for each in how(lambda: _notes_of(Logging), 2)]
    assert_as_replay(Logging, notes)
    assert notes[0]["step"] == [5.5, 7.5, 9.5, 6.5, 8.5]  # the last two are rank 0's alone
    right = {"epoch": 7.5, "mean": 3.2, "max": 10, "number": 3.2, "rare": 10}
    for each in notes:
        assert {key: each["metrics"][key] for key in right} == pytest.approx(right)
