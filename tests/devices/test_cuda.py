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
from harness.program import SEVERAL_BUCKETS, WIDTH, batch, block, build, checkpoint, mismatch
from harness.ranks import attempt, launch
from harness.releases import TORCH, quiet, running_ranks
from lightning_ddp_patches.gradients.engines.full.streams import GradientStreams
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
STEPS = 8  # enough to reach the steady plan

on_both_engines = pytest.mark.parametrize("enable", ["", "full_engine"], ids=["default", "full_engine"])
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


@on_both_engines
def test_a_healthy_network_ends_on_stocks_bits_and_by_default_on_torchs_reducer(enable):
    def both():
        stock = trained(stock_wrapper(build(HealthyNetwork).to(DEVICE)))
        wrapper = wrapped(build(HealthyNetwork).to(DEVICE))
        return mismatch(stock, trained(wrapper), exact=True), type(wrapper.reducer) is dist.Reducer

    assert [rank.value for rank in launch(both, enable=enable, **ON_THE_DEVICE)] == [([], enable == "")] * 2


@on_both_engines
@pytest.mark.parametrize("as_views", [False, True])
def test_nccl(as_views, enable):
    assert mismatches(lambda model: wrapped(model, gradient_as_bucket_view=as_views), enable) == [[], []]


@needs_gpu
@on_both_engines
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


class TwoBranches(nn.Module):
    """Neither gradient depends on the other, so autograd has no cause to order their streams."""

    def __init__(self):
        super().__init__()
        self.fast, self.slow = nn.Parameter(torch.ones(WIDTH)), nn.Parameter(torch.ones(WIDTH))

    def forward(self, index):
        x = batch(index).to(DEVICE)
        # Backward takes the later branch first. So `fast` fills the bucket, and it is packed on that one's stream.
        return (x * self.fast).pow(2).mean() + (x * self.slow - 1).pow(2).mean()


def written_slowly(gradient):
    """A sleep alone would not do: the accumulator keeps the tensor that it gets, whose values are there already."""
    late = torch.zeros_like(gradient)
    torch.cuda._sleep(200_000_000)  # clock cycles, about a tenth of a second
    return late.copy_(gradient)


def in_one_bucket_from_two_streams(model):
    # An accumulator and its hooks run on the stream on which it was made. The view keeps this one alive.
    with torch.cuda.stream(torch.cuda.Stream()):
        model.view_of_slow = model.slow.view_as(model.slow)
    model.slow.register_hook(written_slowly)
    return wrapped(model, bucket_cap_mb=25)


@needs_gpu
def test_the_full_engine_packs_a_bucket_after_all_streams_that_wrote_it():
    assert mismatches(in_one_bucket_from_two_streams, "full_engine", TwoBranches) == [[], []]


@needs_gpu
def test_without_that_wait_the_slow_gradient_is_lost(monkeypatch):
    monkeypatch.setattr(GradientStreams, "wait", lambda self: None)  # the ranks are forked, and inherit it
    assert mismatches(in_one_bucket_from_two_streams, "full_engine", TwoBranches) == [["slow"], ["slow"]]


@on_both_engines
def test_a_hook_whose_future_is_unfinished(enable):
    def hook(_, bucket):
        future = dist.all_reduce(bucket.buffer().div_(2), async_op=True).get_future()
        return future.then(lambda done: done.value()[0].clone())

    def wrap(model):
        wrapper = wrapped(model)
        wrapper.register_comm_hook(None, hook)
        return wrapper

    assert mismatches(wrap, enable) == [[], []]


@needs_gpu
@pytest.mark.skipif(TORCH < (1, 12), reason="torch does not tell that it is capturing")
def test_capturing_a_backward_of_the_full_engine_is_an_error_that_says_so():
    def capture():
        wrapper, x = wrapped(block().cuda()), batch(0).cuda()
        wrapper(x).sum().backward()
        loss = wrapper(x).sum()
        torch.cuda.is_current_stream_capturing = lambda: True
        loss.backward()

    ranks = attempt(capture, enable="full_engine", **ON_THE_DEVICE)
    assert all("cannot be captured in a CUDA graph" in rank.error for rank in ranks)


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


@on_both_engines
def test_estimated_stepping_batches_and_a_fit(enable):
    def both():
        module = fitted()
        return module.batches, mismatch(
            trained(build(Network).to(DEVICE), average_by_hand), on_the_host(module.network)
        )

    assert [rank.value for rank in launch(both, enable=enable, **ON_THE_DEVICE)] == [(STEPS, [])] * 2


@on_both_engines
@pytest.mark.parametrize("name", [*JOBS, *(pytest.param(name, marks=needs_gpu) for name in CUDA_JOBS)])
def test_a_job_of_the_selftest(name, enable, monkeypatch):
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")
    two_nodes = Cluster(Layout(size=2, per_node=1, on_gpu=HAS_GPU, backend=ON_THE_DEVICE["backend"]))
    with settings(enable=f"{name if name in OFFERED else ''},{enable}") as installation:
        if name not in jobs_for(installation, HAS_GPU):
            pytest.skip("this release does not need it")
        result = run_job({**JOBS, **CUDA_JOBS}[name], pl.__name__, two_nodes, ON_THE_DEVICE["timeout"])
    assert result.result == RIGHT, f"{result.detail}\n{result.log}"
