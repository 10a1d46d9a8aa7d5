"""Runs a job that may fail."""

import random

import numpy
import torch
from harness.jobs import epochs_of
from harness.ranks import attempt, errors


def seed(number):
    torch.manual_seed(number)
    random.seed(number)
    numpy.random.seed(number)


def batches_of(notes):
    """For each epoch, the batches of all ranks."""
    return [[ids for step in epoch for ids in step if ids] for epoch in epochs_of(notes)]


def outcome(job_class, count, warning=None, **settings):
    """Each rank's notes, or the last line of the error if the job raises."""

    def notes():
        job = job_class()
        job.run()
        return {**job.notes, "steps": job.notes["steps"], "weights": job.weights()}

    ranks = attempt(notes, count, **settings)
    assert not any(each.error.startswith(("HANG", "DIED")) for each in ranks), errors(ranks)
    said = [message for each in ranks for message in each.said("lightning_ddp_patches: ")]
    assert said or not (warning), "there was no warning"
    assert all(warning and warning in message for message in said), said
    failure = errors(ranks).strip()
    return failure.splitlines()[-1] if failure else [each.value for each in ranks]


def on_stock_and_with_package(job_class, count, distances, record_property, **settings):
    """Both outcomes. Their distances from one device go into the summary."""
    stock, ours = outcome(job_class, count, mode="off"), outcome(job_class, count, **settings)

    def summary(result):
        return f"raises {result.partition(':')[0].rpartition('.')[2]}" if has_raised(result) else distances(result)

    record_property("stock", summary(stock))
    record_property("ours", "the same" if ours == stock else summary(ours))
    return stock, ours


def has_raised(result):
    return isinstance(result, str)
