"""patch_ddp."""

import copy
import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from harness import hooks, programs
from harness.program import (
    SEVERAL_BUCKETS,
    Program,
    assert_as_on_stock,
    assert_right,
    average,
    batch,
    block,
    build,
    mismatch,
)
from harness.ranks import attempt, launch
from harness.releases import TORCH
from torch.nn.parallel import DistributedDataParallel

from lightning_ddp_patches import patch_ddp, undo


def gradients(model):
    return {name: each.grad.clone() for name, each in model.named_parameters() if each.grad is not None}


def expected_gradients(program=Program):
    model = build(program)
    model(batch(0)).sum().backward()
    average(model)
    return gradients(model)


def assert_gradients(function, **settings):
    for rank in launch(lambda: (expected_gradients(), function()), **settings):
        assert rank.value[0].keys() == rank.value[1].keys()
        assert not mismatch(*rank.value)


@pytest.mark.parametrize("argument", [None, "ddp", torch.nn.Linear(1, 1), DistributedDataParallel])
def test_anything_else_is_a_type_error(argument):
    with pytest.raises(TypeError, match="DistributedDataParallel"):
        patch_ddp(argument)


def test_returns_the_wrapper_and_twice_is_harmless():
    def twice():
        wrapper = DistributedDataParallel(build(Program))
        assert patch_ddp(patch_ddp(wrapper)) is wrapper
        wrapper(batch(0)).sum().backward()
        return gradients(wrapper.module)

    assert_gradients(twice)


def test_an_unknown_forward_is_refused_and_keeps_working():
    class Custom(DistributedDataParallel):
        def forward(self, x):
            return super().forward(x)

    def refused():
        wrapper = Custom(build(Program))
        with pytest.raises(RuntimeError, match="Custom overrides forward"):
            patch_ddp(wrapper)
        wrapper(batch(0)).sum().backward()
        return gradients(wrapper.module)

    assert_gradients(refused)


def test_join_is_refused():
    def joined():
        wrapper = patch_ddp(DistributedDataParallel(block()))
        with wrapper.join():
            wrapper(batch(0)).sum().backward()

    assert all("Join" in rank.error for rank in attempt(joined))


def test_a_wrapper_without_the_call_is_stock():
    def beside_a_patched_one():
        patched, stock = patch_ddp(DistributedDataParallel(block())), DistributedDataParallel(build(Program))
        assert isinstance(stock.reducer, dist.Reducer)
        stock(batch(0)).sum().backward()
        assert gradients(patched.module) == {}
        return gradients(stock.module)

    assert_gradients(beside_a_patched_one)


def test_no_sync_counts_as_it_stood_at_forward():
    def local_then_synchronised():
        wrapper = patch_ddp(DistributedDataParallel(build(Program)))
        with wrapper.no_sync():
            loss = wrapper(batch(0)).sum()
        loss.backward()
        local = gradients(wrapper.module)
        loss = wrapper(batch(0)).sum() * 0
        with wrapper.no_sync():
            loss.backward()
        return local, gradients(wrapper.module), expected_gradients()

    first, second = launch(local_then_synchronised)
    assert mismatch(first.value[0], second.value[0])
    assert not mismatch(first.value[2], first.value[1])


@pytest.mark.parametrize(("same_graph", "enable"), [(True, ""), (False, "full_engine")])
def test_several_wrappers_in_one_backward(same_graph, enable):
    """To each of them, the others' buckets are collectives inside backward."""

    class Parts(Program):
        def step(self, x, optimizers, run):
            stem, middle, head = getattr(self, "wrappers", (self.stem, self.middle, self.head))
            hidden = stem(x)
            hidden = middle(hidden) if same_graph or run.rank else self.middle[0](hidden)
            programs.descend(run, head(hidden).pow(2).mean(), optimizers[0])

    def how(program):
        model = build(program)
        model.wrappers = [patch_ddp(DistributedDataParallel(part, **SEVERAL_BUCKETS)) for part in model.children()]
        optimizers = model.optimizers()
        for index in range(model.steps):
            run = SimpleNamespace(index=index, rank=dist.get_rank(), backward=lambda loss, _: loss.backward())
            model.step(batch(index), optimizers, run)
        return model

    assert_right(Parts, how, enable=enable)


def test_a_wrapper_on_some_of_the_ranks():
    def on_two_of_three():
        group = dist.new_group([1, 2])
        if dist.get_rank() == 0:
            return None
        model = torch.nn.Linear(1, 1, bias=False)
        wrapper = patch_ddp(DistributedDataParallel(model, process_group=group))
        (wrapper.module.weight.sum() * dist.get_rank()).backward()
        return model.weight.grad.item()

    assert [rank.value for rank in launch(on_two_of_three, 3)] == [None, 1.5, 1.5]


@pytest.mark.parametrize("before", [True, False])
def test_a_communication_hook_from_before_or_after(before):
    def hooked():
        wrapper, log = DistributedDataParallel(build(Program), **SEVERAL_BUCKETS), []
        if before:
            hooks.register(wrapper, log, hooks.logging_hook)
        patch_ddp(wrapper)
        if not before:
            hooks.register(wrapper, log, hooks.logging_hook)
        wrapper(batch(0)).sum().backward()
        assert sum(log) == sum(each.numel() for each in wrapper.parameters())
        return gradients(wrapper.module)

    def without_lightning():
        undo()  # Lightning's patches see every hook registered. A plain program has none of them
        return hooked()

    assert_gradients(hooked)
    assert_gradients(without_lightning, enable="full_engine")
    assert_gradients(without_lightning)


@pytest.mark.skipif(TORCH < (1, 10), reason="the hook needs NCCL")
def test_torchs_own_compression_hook():
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    def compressed(patch):
        wrapper = patch(DistributedDataParallel(build(Program)))
        wrapper.register_comm_hook(None, fp16_compress_hook)
        wrapper(batch(0)).sum().backward()
        return gradients(wrapper.module)

    for rank in launch(lambda: (compressed(lambda wrapper: wrapper), compressed(patch_ddp))):
        assert not mismatch(*rank.value, exact=True)


def test_a_deep_copy_is_a_working_stock_wrapper():
    def copied():
        wrapper = copy.deepcopy(patch_ddp(DistributedDataParallel(build(Program))))
        wrapper(batch(0)).sum().backward()
        return gradients(wrapper.module)

    assert_gradients(copied)


@pytest.mark.parametrize("mode", ["off", "audit"])
def test_does_nothing_when_switched_off(mode):
    def gradient_without_a_forward():
        wrapper = patch_ddp(DistributedDataParallel(torch.nn.Linear(1, 1)))
        (wrapper.module.weight.sum() * dist.get_rank()).backward()
        return wrapper.module.weight.grad.item()

    assert [rank.value for rank in launch(gradient_without_a_forward, mode=mode)] == [0, 1]


@pytest.mark.skipif(TORCH < (1, 9), reason="its group does not count the other wrapper's buckets")
def test_beside_a_stock_wrapper_in_the_same_backward():
    def run():
        model = build(programs.Program)
        stem = DistributedDataParallel(model.stem, **SEVERAL_BUCKETS)
        middle = patch_ddp(DistributedDataParallel(model.middle, **SEVERAL_BUCKETS))
        for index in range(6):
            hidden = stem(batch(index))
            middle(programs.Identity.apply(hidden) if (index, dist.get_rank()) == (4, 0) else hidden).sum().backward()
        return [each.grad for each in (*stem.parameters(), *middle.parameters())]

    assert_as_on_stock(run, timeout=20)


def test_a_local_gradient_that_is_thrown_away_before_a_backward_that_leaves_its_layer_out():
    class Discards(programs.Program):
        plain, ddp = True, programs.FIND_UNUSED

        def forward(self, x, is_whole):
            return self.head(self.middle(x) if is_whole else x)

        def step(self, x, optimizers, run):
            if run.index == 3:
                with run.no_sync():
                    run.backward(run.model(x, True).sum())
            for parameter in self.parameters():
                parameter.grad = None
            programs.descend(run, run.model(x, False).pow(2).mean(), optimizers[0])

    assert_right(Discards)


def test_one_rank_asks_for_the_gradients_graph():
    class SecondOrder(programs.PlainHealthy):
        def step(self, x, optimizers, run):
            for parameter in self.parameters():
                parameter.grad = None
            makes_graph = (run.index, run.rank) == (2, 1)
            run.backward(run.model(x).pow(2).mean(), create_graph=makes_graph)
            assert run.model is self or self.head[2].bias.grad.requires_grad == makes_graph
            optimizers[0].step()

    assert_right(SecondOrder)


def test_all_of_ours_goes_with_the_wrapper():
    def freed():
        stock_engine = torch.autograd.Variable._execution_engine
        wrapper = DistributedDataParallel(block())
        parameter = weakref.ref(wrapper.module[0].weight)
        patch_ddp(wrapper)(batch(0)).sum().backward()
        del wrapper
        gc.collect()
        return parameter() is None and torch.autograd.Variable._execution_engine is stock_engine

    assert all(rank.value for rank in launch(freed))


def test_a_head_that_is_replaced():
    class NewHead(programs.PlainHealthy):
        def optimizers(self):
            return [torch.optim.SGD(self.parameters(), lr=0.05)]

        def step(self, x, optimizers, run):
            if run.index == 2:
                torch.manual_seed(1)
                self.head = block(1)
                optimizers[0].param_groups[0]["params"] = list(self.parameters())
            super().step(x, optimizers, run)

    assert_right(NewHead)
