"""The simulated device and its group are as strict as they claim to be, and each of their detectors can fire."""

import inspect
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from harness.ranks import SIMULATED, device, launch
from harness.releases import TORCH

if TORCH < (2, 13):
    pytest.skip("torch cannot simulate a device", allow_module_level=True)

from harness.simulated.timeline import log


def on_ranks(count):
    """Makes a test of a function that asserts inside each rank."""

    def decorate(function):
        def test():
            launch(function, count, backend=SIMULATED, mode="off", timeout=30)

        return test

    return decorate


def line_above():
    return f"{'/'.join(Path(__file__).parts[-3:])}:{inspect.currentframe().f_back.f_lineno - 1}"


@on_ranks(1)
def test_backward_runs_on_the_devices_thread():
    weight, threads = torch.ones(2, device=device(), requires_grad=True), []
    weight.register_hook(lambda _: threads.append(threading.get_ident()))
    weight.sum().backward()
    assert len(threads) == 1
    assert threads != [threading.get_ident()]


@on_ranks(1)
def test_devices_do_not_mix():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=device()) + torch.ones(2)


@on_ranks(1)
def test_a_module_that_moves_keeps_its_parameters():
    layer = torch.nn.Linear(2, 2)
    weight, values = layer.weight, layer.weight.tolist()
    assert layer.to(device()).weight is weight
    assert (weight.device, weight.tolist()) == (device(), values)
    assert layer.cpu().weight is weight


@on_ranks(1)
def test_the_group_refuses_what_nccl_does():
    refused = {
        "on the device": torch.ones(2),
        "dense": torch.ones(2).to_sparse(),
        "contiguous": torch.ones(4, device=device())[::2],
    }
    for reason, tensor in refused.items():
        with pytest.raises(RuntimeError, match=reason):
            dist.all_reduce(tensor)
        with pytest.raises(RuntimeError, match=reason):
            dist.broadcast(tensor, 0)
        with pytest.raises(RuntimeError, match=reason):
            dist.all_gather([tensor], tensor)
    with pytest.raises(RuntimeError, match="bitwise"):
        dist.all_reduce(torch.ones(2, dtype=torch.uint8, device=device()), dist.ReduceOp.BOR)
    assert len(log.refusals) == 10


@on_ranks(1)
def test_a_use_before_wait_is_logged():
    buffer = torch.ones(4, device=device())
    dist.all_reduce(buffer[:2], async_op=True).wait()
    buffer.mul_(2)
    dist.all_reduce(buffer[:2], async_op=True)
    buffer[2:].mul_(2)
    assert log.races == []
    buffer[1:].mul_(2)
    assert log.races == [line_above()]
    dist.all_reduce(buffer, async_op=True)
    torch.empty(4).copy_(buffer, non_blocking=True)
    assert log.races[1:] == [line_above()]


@on_ranks(1)
def test_each_kind_of_host_synchronisation_is_counted_by_its_line():
    values = torch.ones(2, device=device())
    values.mul(2).sum().add_(torch.ones(2).to(device(), non_blocking=True)[0])
    assert not log.host_syncs
    values[0].item()
    assert log.host_syncs == {line_above(): 1}
    kinds = {
        "tolist": values.tolist,
        "bool": lambda: bool(values[0]),
        "to the host": values.cpu,
        "to the device": lambda: values.copy_(torch.ones(2)),
        "from a list": lambda: torch.tensor([1.0], device=device()),
        "nonzero": values.nonzero,
        "a mask": lambda: values[values > 0],
        "the device": torch.simulated.synchronize,
        "the accelerator": torch.accelerator.synchronize,
        "the stream": torch.accelerator.current_stream().synchronize,
        "a barrier": dist.barrier,
    }
    for name, synchronise in kinds.items():
        log.host_syncs.clear()
        synchronise()
        assert sum(log.host_syncs.values()) == 1, name


@on_ranks(2)
def test_the_host_runs_ahead_of_a_late_peer_and_reads_the_result_after_an_event():
    # Rank 1 joins only when rank 0 is past all of it, so anything that blocked would hang.
    while dist.get_rank() == 1 and not Path("ahead").exists():
        time.sleep(0.01)
    mine = [[1, 0, 0], [0, 2, 0]][dist.get_rank()]
    host, flags = torch.tensor(mine, dtype=torch.uint8), torch.empty(3, dtype=torch.uint8, device=device())
    options = dist.AllreduceOptions()
    options.reduceOp = dist.ReduceOp.MAX
    too_early, event = torch.simulated.Event(), torch.simulated.Event()

    flags.copy_(host, non_blocking=True)
    too_early.record()
    dist.group.WORLD.allreduce([flags], options).wait()
    torch._assert_async(flags[1])
    host.copy_(flags, non_blocking=True)
    event.record()
    too_early.synchronize()
    assert dist.get_rank() == 1 or not event.query()
    Path("ahead").touch()

    flags.zero_()  # later on the stream than the copy
    assert host.tolist() == mine
    log.step += 1
    event.synchronize()
    assert host.tolist() == [1, 2, 0]
    assert event.query()
    assert [(wait.collectives_since, wait.steps_since) for wait in log.event_waits] == [(1, 0), (0, 1)]
    assert not log.host_syncs
    assert not log.races


@on_ranks(1)
def test_any_host_synchronisation_lands_copies_and_assertions():
    host, values = torch.ones(1), torch.zeros(1, device=device())
    host.copy_(values, non_blocking=True)
    assert host.item() == 1
    torch.ones(1, device=device()).item()
    assert host.item() == 0
    torch._assert_async(values[0], "it was zero")
    with pytest.raises(RuntimeError, match="it was zero"):
        torch.simulated.synchronize()


@on_ranks(1)
def test_memory_can_be_pinned():
    assert not torch.ones(2).is_pinned()
    assert torch.ones(2).pin_memory().is_pinned()
    assert torch.empty(2, pin_memory=True).is_pinned()
    assert torch.zeros(2, pin_memory=True).is_pinned()
