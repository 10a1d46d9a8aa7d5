"""Whatever reaches into torch's reducer or autograd's engine finds them as on stock."""

import pytest
import torch
import torch.distributed as dist
from harness import hooks, programs
from harness.program import WIDTH, assert_as_on_stock, batch, block, build, fit, module_for, train, weights
from harness.ranks import launch
from harness.releases import TORCH
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_ddp_patches import patch_ddp, undo


def plain_steps(wrapper, inputs=batch, steps=6):
    optimizer = torch.optim.SGD(wrapper.parameters(), 0.1)
    for index in range(steps):
        optimizer.zero_grad()
        wrapper(inputs(index)).abs().mean().backward()
        optimizer.step()
    return weights(wrapper.module)


def test_one_rank_reads_everything_that_the_reducer_and_the_logger_show():
    class Curious(programs.Healthy):
        ddp, seen = programs.FIND_UNUSED, None

        def loss(self, x, run):
            wrapper = run.module.trainer.model
            if (run.index, run.rank) == (2, 0):
                names = [name for name in dir(dist.Reducer) if not name.startswith("__")]
                self.seen = [
                    [name for name in names if callable(getattr(wrapper.reducer, name))],
                    hasattr(wrapper.reducer, "no_such_method"),
                    len(wrapper.reducer.get_backward_stats()),
                    hasattr(wrapper.logger, "_set_static_graph"),
                    wrapper._get_ddp_logging_data()["num_parameter_tensors"],
                    wrapper.find_unused_parameters,
                ]
            return super().loss(x, run)

    def run():
        model = train(Curious)
        return weights(model), model.seen

    assert assert_as_on_stock(run)[0].value[1][1:] == [False, 12, True, 12, True]


def test_the_engines_callbacks_see_the_gradients_that_they_see_on_stock():
    """Stock averages in a callback that it queues at the last gradient."""
    queue = torch.autograd.Variable._execution_engine.queue_callback

    def run():
        module, seen = module_for(build(programs.Healthy)), {}
        model = module.program

        def look(name):
            return lambda: seen.setdefault(name, []).append(model.head[0].weight.grad.clone())

        model.head[0].weight.register_hook(lambda _: queue(look("before")))
        model.head[0].weight.register_hook(lambda _: queue(lambda: queue(look("queued twice"))))
        model.stem.register_forward_pre_hook(lambda _, inputs: inputs[0].requires_grad_().mul(1))
        model.stem[0].register_forward_pre_hook(lambda _, x: x[0].register_hook(lambda _: queue(look("last"))) and None)
        fit(None, module)
        return seen

    first, second = (rank.value for rank in assert_as_on_stock(run))
    assert not torch.equal(first["before"][-1], second["before"][-1])
    assert torch.equal(first["queued twice"][-1], second["queued twice"][-1])


def test_adascale():
    adascale = pytest.importorskip("fairscale.optim").AdaScale

    def run():
        wrapper = patch_ddp(DistributedDataParallel(build(programs.Healthy)))
        optimizer = adascale(torch.optim.SGD(wrapper.parameters(), 0.1))
        for index in range(7):
            optimizer.zero_grad()
            wrapper(batch(index)).pow(2).mean().backward()
            optimizer.step()
        return weights(wrapper), optimizer.gain()

    first, second = assert_as_on_stock(run)
    assert first.value[1] == second.value[1] > 1


@pytest.mark.skipif(TORCH < (2, 4), reason="stock cannot compress complex gradients")
def test_complex_weights_under_a_compressing_hook():
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    def run():
        wrapper = patch_ddp(DistributedDataParallel(build(lambda: nn.Linear(WIDTH, 2, dtype=torch.cfloat))))
        wrapper.register_comm_hook(None, fp16_compress_hook)
        before = wrapper.module.weight.imag.clone()
        trained = plain_steps(wrapper, lambda index: torch.fft.fft(batch(index)))
        return trained, (trained["weight"].imag != before).all().item()

    assert assert_as_on_stock(run)[0].value[1]


@pytest.mark.skipif(TORCH >= (2, 0), reason="stock no longer takes a bare backend")
def test_a_process_group_that_was_built_directly():
    def run():
        group = dist.ProcessGroupGloo(dist.FileStore("own.store", 2), dist.get_rank(), 2)
        return plain_steps(patch_ddp(DistributedDataParallel(build(block), process_group=group)))

    assert_as_on_stock(run)


@pytest.mark.parametrize("finds_unused", [False, True])
def test_a_hook_is_handed_stocks_buckets(finds_unused):
    """What a hook computes may depend on them, as with one scale for each bucket."""

    class Large(programs.Gan):
        ddp = (("find_unused_parameters", finds_unused), ("bucket_cap_mb", 2))

        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(*(nn.Linear(*shape) for shape in [(WIDTH, 450), *[(450, 450)] * 5, (450, WIDTH)]))
            self.log = []

        def prepare(self, wrapper):
            def hook(_, bucket):
                self.log.append((bucket.index(), bucket.is_last(), bucket.buffer().sum().item(), len(bucket.buffer())))
                return hooks.logging_hook([], bucket)

            hooks.register(wrapper, None, hook)

        def step(self, x, optimizers, run):
            hidden = self.stem(x)
            self.update(run, (hidden if finds_unused and run.index == 3 else self.score(hidden)).mean(), optimizers[0])

    assert len({size for *_, size in assert_as_on_stock(lambda: train(Large).log)[0].value}) >= 2


def test_a_hook_on_one_rank_only():
    class Watched(programs.Healthy):
        steps = 8

        def loss(self, x, run):
            if (run.index, run.rank) == (5, 0):
                hooks.register(run.module.trainer.model, [], hooks.logging_hook)
            return super().loss(x, run)

    assert_as_on_stock(lambda: weights(train(Watched)))


@pytest.mark.skipif(TORCH < (1, 10), reason="a hook has to come after patch_ddp")
def test_a_sparse_embedding_with_a_hook_from_before_patch_ddp():
    def doubling(_, bucket):
        flat = bucket.buffer()
        dist.all_reduce(flat)
        return hooks.finished(bucket, flat)

    def run():
        undo()  # without Lightning's patches nothing sees the hook registered
        model = build(lambda: nn.Sequential(nn.Embedding(WIDTH, WIDTH, sparse=True), block()))
        wrapper = DistributedDataParallel(model)
        hooks.register(wrapper, None, doubling)
        return plain_steps(patch_ddp(wrapper), lambda index: batch(index).argmax(1))

    assert_as_on_stock(run)


def test_a_user_who_rebuilds_torchs_reducer_gets_it_alone():
    def run():
        wrapper, log = patch_ddp(DistributedDataParallel(build(block))), []
        wrapper.__setstate__(wrapper.__getstate__())
        hooks.register(wrapper, log, hooks.logging_hook)
        plain_steps(wrapper, steps=1)
        return sum(log) == sum(each.numel() for each in wrapper.parameters())

    assert all(rank.value for rank in launch(run))


def test_an_output_may_be_changed_in_place():
    def run():
        wrapper = patch_ddp(
            DistributedDataParallel(build(lambda: nn.Sequential(block(), nn.Tanh())), find_unused_parameters=True)
        )
        wrapper(batch(0)).mul_(2).sum().backward()
        return wrapper.module[0][0].weight.grad

    assert_as_on_stock(run)


@pytest.mark.parametrize("program", [programs.Healthy, programs.HarmlessFunction])
def test_a_gradient_that_is_a_view_can_be_read_during_backward(program):
    class Watched(program):
        ddp = (("gradient_as_bucket_view", True),)

        def prepare(self, wrapper):
            self.shapes = []
            self.stem[0].weight.register_hook(lambda _: self.shapes.append(self.head[2].weight.grad.shape))

    assert_as_on_stock(lambda: train(Watched).shapes)


def test_an_earlier_wrapper_of_the_same_module_is_idle():
    def run():
        model = build(block)
        earlier = patch_ddp(DistributedDataParallel(model))
        plain_steps(earlier, steps=2)
        wrapper = patch_ddp(DistributedDataParallel(model))
        if dist.get_rank() == 0:
            del earlier
        with wrapper.no_sync():
            wrapper(batch(0)).sum().backward()
        return model[0].weight.grad.clone(), plain_steps(wrapper)

    assert_as_on_stock(run)


def test_several_local_forwards_and_then_their_backwards():
    def run():
        wrapper = patch_ddp(DistributedDataParallel(build(block)))
        with wrapper.no_sync():
            losses = [wrapper(batch(index)).sum() for index in range(2 + dist.get_rank())]
        for loss in losses:
            loss.backward()
        wrapper(batch(9)).sum().backward()
        return wrapper.module[0].weight.grad

    assert_as_on_stock(run)
