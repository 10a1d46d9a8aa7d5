"""Tensors on the CPU are gathered through a device whose group refuses them, as NCCL does."""

import pytest
import torch
from harness.jobs import Job, failure, rank, run, variant
from harness.ranks import SIMULATED
from harness.releases import LIGHTNING, TORCH

pytestmark = pytest.mark.skipif(LIGHTNING < (1, 3), reason="it has no torchmetrics")
on_the_device = pytest.mark.skipif(TORCH < (2, 13), reason="torch cannot simulate a device")


def by_all_gather(job):
    return job.trainer.strategy.all_gather(torch.tensor([1.0 + rank()])).flatten()


def by_a_metric_that_is_no_submodule(job):
    from torchmetrics import CatMetric

    metric = CatMetric()
    metric.update(torch.tensor([1.0 + rank()]))
    return metric.compute()


def by_a_metric_that_computes_on_the_cpu(job):
    from torchmetrics import CatMetric

    metric = CatMetric(compute_on_cpu=True).to(job.device)
    metric.update(torch.tensor([1.0 + rank()], device=job.device))
    return metric.compute()


def gathering(gather):
    def on_train_end(job):
        gathered = gather(job)
        job.notes["gathered"] = (gathered.device.type, gathered.tolist())

    return variant(Job, on_train_end=on_train_end)


WAYS = [by_all_gather, by_a_metric_that_is_no_submodule, by_a_metric_that_computes_on_the_cpu]


@on_the_device
@pytest.mark.parametrize("gather", WAYS)
def test_the_result_comes_back_on_the_cpu(gather):
    job = gathering(gather)
    assert "Tensors must be on the device" in failure(job, backend=SIMULATED, skip="cpu_tensors")
    assert [each["gathered"] for each in run(job, backend=SIMULATED)] == [("cpu", [1, 2])] * 2


@pytest.mark.skipif(LIGHTNING < (1, 6), reason="these use later names")
@pytest.mark.parametrize("gather", WAYS)
def test_a_group_that_takes_them_is_left_to_it(gather):
    assert run(gathering(gather)) == run(gathering(gather), mode="off")
