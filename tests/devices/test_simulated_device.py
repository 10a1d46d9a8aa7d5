"""The path that a job takes on an accelerator, on a simulated device whose group behaves as NCCL's."""

from collections import Counter
from functools import partial

import pytest
import pytorch_lightning as pl
import torch
from harness import device_cases, programs
from harness.jobs import assert_as_replay, run
from harness.program import build, fit, mismatch, module_for, naive
from harness.ranks import SIMULATED, launch
from harness.releases import TORCH
from harness.stock_faults import REPAIRED, after_steady_steps

from lightning_ddp_patches.gradients import reducer

if TORCH < (2, 13):
    pytest.skip("torch cannot simulate a device", allow_module_level=True)

from harness.simulated.side_stream import fill_zeros_late
from harness.simulated.timeline import log

FAULTY_PROGRAMS = [name for name in REPAIRED if name != "SparseEmbedding"]  # NCCL reduces no sparse gradient


def on_the_device(function, count, **settings):
    """Every rank must succeed, with no buffer used before its `wait()` and nothing that NCCL would refuse."""

    def checked():
        value = function()
        assert not log.races, f"used before wait(): {log.races}"
        assert not log.refusals, f"refused by the group: {log.refusals}"
        return value

    return launch(checked, count, backend=SIMULATED, timeout=120, group_timeout=30, **settings)


@pytest.mark.parametrize("names", device_cases.in_groups([*device_cases.SOUND_PROGRAMS, *FAULTY_PROGRAMS]))
@pytest.mark.slow
def test_gradients(names):
    device_cases.assert_programs_right({name: getattr(programs, name) for name in names}, on_the_device)


@pytest.mark.slow
def test_gradients_as_a_surprise_after_steady_steps():
    surprises = {name: after_steady_steps(getattr(programs, name)) for name in device_cases.SURPRISES}
    device_cases.assert_programs_right(surprises, on_the_device)


@pytest.mark.slow
def test_with_every_backward_held():
    chosen = {name: getattr(programs, name) for name in ("Healthy", "NoneOnOneRank", "LateSharingOnOneRank")}
    chosen["late"] = programs.starts_to_reenter(ranks=(1,))
    device_cases.assert_programs_right(chosen, partial(on_the_device, enable="full_engine"))


def test_uneven_shards():
    device_cases.assert_uneven_shards_right(on_the_device)


def test_uneven_shards_with_a_collective_in_the_step():
    class Gathers(device_cases.Uneven):
        def training_step(self, ids, index):
            total = ids.float().sum()
            torch.distributed.all_reduce(total)
            self.notes["totals"].append(total.item())  # where the host would be stuck, on such a group
            return super().training_step(ids, index)

    assert_as_replay(Gathers, run(Gathers, warns=True, backend=SIMULATED))


@pytest.mark.parametrize("synchronises", [True, False])
def test_a_mark_reads_zeros_only_because_the_stream_is_synchronised_first(synchronises):
    def train_on_a_side_stream():
        fill_zeros_late()
        if not synchronises:
            reducer.synchronize_stream = lambda device: None
        return device_cases.trained_weights(programs.NoneOnOneRank)

    reference = launch(lambda: naive(programs.NoneOnOneRank), mode="off")[0].value
    for rank in on_the_device(train_on_a_side_stream, 2):
        assert (mismatch(reference, rank.value) == []) == synchronises


def test_logged_values():
    device_cases.assert_logged_values_right(on_the_device)


FIRST_STEADY_STEP, STEADY_STEPS = 16, 4


class SteadySteps(pl.Callback):
    """Notes where the host waited, from the start of the first steady step to the start of the one after the last."""

    def on_train_batch_start(self, trainer, module, batch, index):
        log.step = index
        if index == FIRST_STEADY_STEP:
            log.host_syncs.clear()
            log.event_waits.clear()
        if index == FIRST_STEADY_STEP + STEADY_STEPS:
            self.host_syncs, self.event_waits = Counter(log.host_syncs), list(log.event_waits)


def waits_in_steady_steps(program):
    module, watcher = module_for(build(program)), SteadySteps()
    module.program.steps = FIRST_STEADY_STEP + STEADY_STEPS + 3  # the ranks meet when they fetch the last batch
    fit(program, module, callbacks=[watcher])
    return watcher.host_syncs, watcher.event_waits


class Strict(programs.Healthy):
    ddp = programs.STRICT


class FindsUnused(programs.Healthy):
    ddp = programs.FIND_UNUSED


class BucketViews(programs.Healthy):
    ddp = (("gradient_as_bucket_view", True),)


class PartlyFrozen(programs.Healthy):
    def __init__(self):
        super().__init__()
        self.stem.requires_grad_(False)


@pytest.mark.slow
def test_a_healthy_step_adds_no_host_synchronisation():
    healthy = [Strict, FindsUnused, programs.Accumulating, BucketViews, programs.HarmlessFunction, PartlyFrozen]

    def waits():
        return {program.__name__: waits_in_steady_steps(program) for program in healthy}

    for stock, patched in zip(on_the_device(waits, 2, mode="off"), on_the_device(waits, 2)):
        for name, (host_syncs, event_waits) in patched.value.items():
            stock_syncs, _ = stock.value[name]
            # By number, since a wait inside torch goes to the line that called torch, which may be one of ours.
            assert sum(host_syncs.values()) <= sum(stock_syncs.values()), f"{name}: {host_syncs - stock_syncs}"
            assert [wait for wait in event_waits if wait.steps_since == 0] == [], name


def test_a_step_that_reads_its_loss_shows_in_the_count():
    class Reads(programs.Healthy):
        def loss(self, x, run):
            loss = super().loss(x, run)
            loss.item()
            return loss

    host_syncs, _ = on_the_device(lambda: waits_in_steady_steps(Reads), 1, mode="off")[0].value
    assert [count for line, count in host_syncs.items() if "test_simulated_device.py" in line] == [STEADY_STEPS]
