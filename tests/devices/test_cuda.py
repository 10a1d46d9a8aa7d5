"""NCCL, SyncBatchNorm, fp16 and streams, with two ranks on one GPU. For Lightning 1.6 and later.

REHEARSE_ON_CPU=1 runs those that can do without one on gloo, which checks the tests and not CUDA.
"""

import os
import shutil

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from harness.jobs import OFFERED, settings
from harness.program import SEVERAL_BUCKETS, batch, block, build, checkpoint, mismatch
from harness.ranks import launch
from harness.releases import quiet, running_ranks
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_ddp_patches import patch_ddp
from lightning_ddp_patches.selftest.cluster import Cluster, Layout
from lightning_ddp_patches.selftest.command import jobs_for
from lightning_ddp_patches.selftest.jobs import CUDA_JOBS, JOBS
from lightning_ddp_patches.selftest.runner import RIGHT, run_job

# Asking torch would start CUDA, and then no rank could be forked.
HAS_GPU = bool(torch.version.cuda and shutil.which("nvidia-smi"))
DEVICE = "cuda" if HAS_GPU else "cpu"
ON_THE_DEVICE = {"backend": "nccl" if HAS_GPU else "gloo", "timeout": 120}
STEPS = 8

overlapped_and_held = pytest.mark.parametrize("enable", ["", "full_engine"], ids=["default", "full_engine"])
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
pytestmark = pytest.mark.skipif(not HAS_GPU and not os.environ.get("REHEARSE_ON_CPU"), reason="needs a GPU")


class Network(nn.Module):
    """Stock cannot train it: one layer is checkpointed twice, and another is unfrozen at step 2."""

    def __init__(self):
        super().__init__()
        self.stem, self.shared, self.head = block().requires_grad_(False), block(), block(1)

    def forward(self, index):
        self.stem.requires_grad_(index >= 2)
        hidden = self.stem(batch(index).to(DEVICE))
        return self.head(checkpoint(self.shared, checkpoint(self.shared, hidden))).float().pow(2).mean()


class HealthyNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(block(), block(), block(1))

    def forward(self, index):
        return self.layers(batch(index).to(DEVICE)).pow(2).mean()


def average_by_hand(model):
    for parameter in model.parameters():
        if parameter.grad is not None:
            dist.all_reduce(parameter.grad.div_(2))


def trained(model, after_backward=lambda model: None):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for index in range(STEPS):
        optimizer.zero_grad()
        model(index).backward()
        after_backward(model)
        optimizer.step()
    return on_the_host(getattr(model, "module", model))


def on_the_host(model):
    return {name: each.detach().cpu() for name, each in model.named_parameters()}


def stock_wrapper(model, **options):
    return DistributedDataParallel(model, device_ids=[0] if HAS_GPU else None, **{**SEVERAL_BUCKETS, **options})


def wrapped(model, **options):
    return patch_ddp(stock_wrapper(model, **options))


def mismatches(wrap, enable, make=Network):
    """For each rank, the parameters that end elsewhere than with gradients averaged by hand."""

    def both():
        return trained(build(make).to(DEVICE), average_by_hand), trained(wrap(build(make).to(DEVICE)))

    return [mismatch(*rank.value) for rank in launch(both, enable=enable, **ON_THE_DEVICE)]


@overlapped_and_held
def test_a_healthy_network_ends_on_stocks_bits_and_on_torchs_reducer(enable):
    def both():
        stock = trained(stock_wrapper(build(HealthyNetwork).to(DEVICE)))
        wrapper = wrapped(build(HealthyNetwork).to(DEVICE))
        return mismatch(stock, trained(wrapper), exact=True), type(wrapper.reducer) is dist.Reducer

    assert [rank.value for rank in launch(both, enable=enable, **ON_THE_DEVICE)] == [([], True)] * 2


@overlapped_and_held
@pytest.mark.parametrize("as_views", [False, True])
def test_nccl(as_views, enable):
    assert mismatches(lambda model: wrapped(model, gradient_as_bucket_view=as_views), enable) == [[], []]


@needs_gpu
@overlapped_and_held
def test_a_wrapper_that_was_built_on_a_side_stream(enable):
    """Its accumulators stay on that stream, and the unfrozen layer's are on the default one."""

    def wrap(model):
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            wrapper = wrapped(model)
        torch.cuda.current_stream().wait_stream(stream)
        return wrapper

    assert mismatches(wrap, enable) == [[], []]


@overlapped_and_held
def test_a_hook_whose_future_is_unfinished(enable):
    def hook(_, bucket):
        future = dist.all_reduce(bucket.buffer().div_(2), async_op=True).get_future()
        return future.then(lambda done: done.value()[0].clone())

    def wrap(model):
        wrapper = wrapped(model)
        wrapper.register_comm_hook(None, hook)
        return wrapper

    assert mismatches(wrap, enable) == [[], []]


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = build(Network)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(range(2 * STEPS))

    def configure_optimizers(self):
        self.batches = self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 0.1)

    def training_step(self, _, index):
        return self.network(index)


def fitted():
    ranks, module = running_ranks(), Module()
    if HAS_GPU:  # each rank is a node of its own
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", GROUP_RANK=str(dist.get_rank()))
        ranks.update(accelerator="gpu", devices=1, num_nodes=2)
    pl.Trainer(max_epochs=1, **quiet(), **ranks).fit(module)
    return module


@overlapped_and_held
def test_estimated_stepping_batches_and_a_fit(enable):
    def both():
        module = fitted()
        return module.batches, mismatch(
            trained(build(Network).to(DEVICE), average_by_hand), on_the_host(module.network)
        )

    assert [rank.value for rank in launch(both, enable=enable, **ON_THE_DEVICE)] == [(STEPS, [])] * 2


@overlapped_and_held
@pytest.mark.parametrize("name", [*JOBS, *(pytest.param(name, marks=needs_gpu) for name in CUDA_JOBS)])
def test_a_job_of_the_selftest(name, enable, monkeypatch):
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")
    two_nodes = Cluster(Layout(size=2, per_node=1, on_gpu=HAS_GPU, backend=ON_THE_DEVICE["backend"]))
    with settings(enable=f"{name if name in OFFERED else ''},{enable}") as installation:
        if name not in jobs_for(installation, HAS_GPU):
            pytest.skip("this release does not need it")
        result = run_job({**JOBS, **CUDA_JOBS}[name], pl.__name__, two_nodes, ON_THE_DEVICE["timeout"])
    assert result.result == RIGHT, f"{result.detail}\n{result.log}"
