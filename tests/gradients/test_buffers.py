"""Buffers that DDP's broadcast cannot take."""

import pytest
import torch
from harness.jobs import Job, assert_as_replay, failure, rank, run, variant
from harness.program import batch, block
from harness.ranks import attempt, launch
from harness.releases import TORCH
from harness.verdicts import observe
from torch.nn.parallel import DistributedDataParallel

from lightning_ddp_patches import patch_ddp

ODD = {
    "transposed": lambda values: values.view(2, 3).t(),
    "sparse": lambda values: (values * (values > 2)).to_sparse(),
    "complex": lambda values: torch.complex(values, -values),
    **(
        {"compressed rows": lambda values: (values * (values > 2)).view(2, 3).to_sparse_csr()}
        if TORCH >= (2, 0)
        else {}
    ),
}


def dense(tensor):
    return (tensor if tensor.layout == torch.strided else tensor.to_dense()).tolist()


@pytest.mark.parametrize(
    ("make_buffer", "error"),
    [
        (lambda values: values.view(1, 3, 2).transpose(0, 1), "refer to a single memory location"),
        (ODD["sparse"], "No support for sparse tensors"),
    ],
)
def test_the_only_buffer_is_one_on_which_stock_raises(make_buffer, error):
    class Alone(Job):
        def run(self):
            self.register_buffer("odd", make_buffer(torch.arange(6.0) + rank()))
            super().run()
            self.notes["odd"] = dense(self.odd)

    assert error in failure(Alone, mode="off")
    assert [each["odd"] for each in run(Alone)] == [dense(make_buffer(torch.arange(6.0)))] * 2


@pytest.mark.parametrize("kind", ODD)
def test_an_odd_buffer_gets_rank_zeros_values_and_keeps_its_form(kind):
    class Odd(Job):
        def run(self):
            self.register_buffer("plain", torch.full((2,), float(rank())))
            self.register_buffer("odd", ODD[kind](torch.arange(6.0) + rank()))
            super().run()
            self.notes["buffers"] = dense(self.odd), self.odd.layout == right.layout, self.plain.tolist()

    right = ODD[kind](torch.arange(6.0))
    notes = run(Odd)
    assert [each["buffers"] for each in notes] == [(dense(right), True, [0, 0])] * 2
    assert_as_replay(Job, notes)
    stock_fails = "RuntimeError" in failure(Odd, mode="off", group_timeout=4)
    assert stock_fails or kind in ("transposed", "complex")  # which depends on torch's release
    assert stock_fails == ("changed nothing" not in observe(Odd, "on").logged)


class Rotary(Job):
    """Its table grows with the longest sequence that the rank has seen."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.arange(2.0), persistent=False)
        self.register_buffer("shared", torch.zeros(1))

    def grow(self, length):
        self.table = torch.arange(float(length))

    def training_step(self, ids, index):
        self.notes["shared"].append(self.shared.item())
        self.shared += 1 + 10 * rank()
        if index >= rank():
            self.grow(3 + index + 5 * rank())
        self.notes["table"] = self.table.tolist()
        return super().training_step(ids, index)


class LateRotary(Rotary):
    def grow(self, length):
        self.register_buffer("late", torch.arange(float(length)), persistent=False)


@pytest.mark.skipif(TORCH < (1, 11), reason="its DDP keeps the tensors that it was built with")
@pytest.mark.parametrize("job", [Rotary, LateRotary])
def test_a_cache_stays_the_ranks_own_and_the_other_buffers_are_broadcast(job):
    assert failure(job, mode="off", group_timeout=4).strip()
    notes = run(job)
    assert [each["shared"] for each in notes] == [[0, 1, 2, 3]] * 2
    assert job is LateRotary or [each["table"] for each in notes] == [list(range(6)), list(range(11))]
    assert_as_replay(Job, notes)


def test_two_forwards_before_a_backward_with_the_buffers_still_broadcast():
    def gradient(is_distributed):
        torch.manual_seed(0)
        model = torch.nn.Sequential(block(), torch.nn.BatchNorm1d(16).eval())
        wrapper = patch_ddp(DistributedDataParallel(model)) if is_distributed else model
        model[1].running_mean.fill_(1 + torch.distributed.get_rank() * is_distributed)
        (wrapper(batch(0)) * wrapper(batch(1))).sum().backward()
        return model[1].weight.grad, model[1].running_mean[0].item()

    alone = sum(each.value[0] for each in launch(lambda: gradient(False))) / 2
    for each in launch(lambda: gradient(True)):
        assert torch.allclose(each.value[0], alone, atol=1e-6)
        assert each.value[1] == 1
    assert TORCH >= (2, 1) or "modified by an inplace operation" in attempt(lambda: gradient(True), mode="off")[0].error


class Codebook(Job):
    def __init__(self):
        super().__init__()
        self.register_buffer("codebook", torch.zeros(1))

    def training_step(self, ids, index):
        self.codebook.lerp_(ids.float().mean(), 0.1)
        return super().training_step(ids, index)


def test_the_audit_names_a_buffer_that_the_ranks_update_and_the_broadcast_overwrites():
    outcome = observe(Codebook)
    assert outcome.codes == ["buffers-differ"]
    assert "codebook" in outcome.finding("buffers-differ")


def test_and_one_that_differs_at_the_end():
    outcome = observe(variant(Codebook, options=lambda self: {"ddp": {"broadcast_buffers": False}}))
    assert "codebook" in outcome.finding("buffers-differ")


def test_batch_norms_statistics_are_no_finding():
    layers = lambda self: torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 1))  # noqa: E731
    assert observe(variant(Job, make_net=layers)).codes == []
