"""A hang gets one report that points at the user's line. A rank that is merely busy does not."""

import logging
import os
import time
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from harness.jobs import Job, failure, rank, run, total_metric
from harness.ranks import SIMULATED, attempt, device, unwrapped
from harness.releases import LIGHTNING, TORCH
from harness.verdicts import line_of
from torch.utils.data import DataLoader

from lightning_ddp_patches.diagnostics.hangs import report, watchdog
from lightning_ddp_patches.diagnostics.hangs.stacks import Activity, Site


@pytest.fixture(autouse=True)
def quick_ticks(monkeypatch):
    monkeypatch.setattr(watchdog, "SECONDS_A_TICK", 0.04)  # so 30 s take 0.6 s, and five minutes 6 s


def report_of(job_class, folder, count=2, **settings):
    """What rank 0 logs first. It then leaves, which ends the others."""

    class Leaves(logging.Handler):
        def emit(self, record):
            (folder / "report").write_text(record.getMessage())
            os._exit(0)

    def hang():
        if rank() == 0:
            logging.getLogger("lightning_ddp_patches").addHandler(Leaves(logging.WARNING))
        job_class().run()

    ranks = attempt(hang, count, timeout=30, **settings)
    assert (folder / "report").exists(), [each.error for each in ranks]
    return unwrapped((folder / "report").read_text())


class Barrier(Job):
    def on_train_batch_end(self, *_):
        if rank() == 0 and len(self.notes["steps"]) == 2:
            dist.barrier()


@pytest.mark.parametrize("mode", ["on", "watch", "audit", "strict"])
def test_a_collective_of_rank_zero_alone(mode, tmp_path):
    said = report_of(Barrier, tmp_path, count=3, mode=mode)
    assert "[ranks-stuck] all ranks have waited for each other for 30 s." in said
    assert f"rank 0: {line_of(Barrier, 'dist.barrier')}, in on_train_batch_end: dist.barrier() (barrier)" in said
    assert "ranks 1-2: Lightning's own code" in said
    assert "call `barrier` on every rank" in said


@pytest.mark.skipif(LIGHTNING < (1, 3), reason="its log_dir is no broadcast")
@pytest.mark.parametrize("hook", ["on_fit_start", "on_train_start"])
def test_log_dir(hook, tmp_path):
    def read(self):
        if rank() == 0:
            Path(self.trainer.log_dir)

    said = report_of(type("Reads", (Job,), {hook: read}), tmp_path)
    assert line_of(read, "log_dir") in said
    assert "reading `trainer.log_dir` is a broadcast" in said


@pytest.mark.skipif(LIGHTNING < (1, 3), reason="it has no torchmetrics")
def test_compute(tmp_path):
    class Computes(Job):
        epochs = 2

        def on_train_epoch_start(self):
            if rank() == 0 and self.current_epoch:
                total_metric().compute()

    said = report_of(Computes, tmp_path)
    assert f"{line_of(Computes, '.compute')}, in on_train_epoch_start" in said
    assert "a metric's `compute()` gathers its state" in said


def test_callbacks_that_differ(tmp_path):
    class Waits(pl.Callback):
        def on_train_batch_end(self, *_):
            dist.barrier()

    job = type("Odd", (Job,), {"options": lambda self: {"callbacks": [Waits()] if rank() == 0 else []}})
    assert "only some ranks have the callbacks Waits" in report_of(job, tmp_path)


@pytest.mark.skipif(TORCH < (2, 13), reason="torch cannot simulate a device")
def test_a_host_that_is_stuck_in_a_later_item(tmp_path):
    class Reduces(Job):
        def on_train_batch_end(self, *_):
            total = torch.ones(1, device=device())
            if rank() == 0 and len(self.notes["steps"]) == 2:
                total = self.trainer.strategy.reduce(total, reduce_op="sum")
            self.notes["total"] = total.item()

    said = report_of(Reduces, tmp_path, backend=SIMULATED)
    assert f"Its last collective: {line_of(Reduces, 'strategy.reduce')}" in said


def test_the_report_comes_with_the_error_of_a_peer_that_has_left():
    class Gathers(Job):
        def run(self):
            self.make_trainer().test(self, DataLoader(range(4)), verbose=False)

        def test_step(self, ids, index):
            if rank() == 1:
                os._exit(0)
            dist.all_reduce(torch.ones(1))

    said = failure(Gathers)
    assert "by peer" in said
    assert "[ranks-stuck] a rank has gone while another waited for it" in said
    assert f"rank 0: {line_of(Gathers, 'all_reduce')}, in test_step" in said
    assert "rank 1: has left the run, or has died" in said


class Listens(Job):
    def run(self):
        handler = logging.Handler(logging.WARNING)
        handler.emit = lambda record: self.notes["log"].append(record.getMessage())
        logging.getLogger("lightning_ddp_patches").addHandler(handler)
        self.notes["log"] = []
        super().run()


def test_a_busy_rank_gets_one_line_after_five_minutes(monkeypatch):
    monkeypatch.setattr(watchdog, "_TICKS_TO_NAME_BUSY", 40)

    class Busy(Listens):
        def on_train_batch_end(self, *_):
            time.sleep(4 * (rank() == 1 and len(self.notes["steps"]) == 2))

    first, second = (each["log"] for each in run(Busy))
    assert (len(first), second) == (1, [])
    assert f"rank 0 waited for rank 1, at {line_of(Busy, 'time.sleep')}, in on_train_batch_end" in first[0]


def test_ranks_that_are_all_slow_or_in_collectives_that_move_get_none():
    class Slow(Listens):
        def on_train_start(self):
            time.sleep(1.5)
            for _ in range(30):
                time.sleep(0.05 * rank())
                dist.barrier()

    assert [each["log"] for each in run(Slow)] == [[], []]


@pytest.mark.skipif(TORCH < (2, 13), reason="torch cannot simulate a device")
def test_a_host_that_waits_on_one_line_for_a_device_that_works_gets_none():
    from harness.simulated import timeline

    class Kernel:
        def __init__(self):
            self.end = time.monotonic() + 0.01

        def is_ready(self):
            return time.monotonic() > self.end

        def finish(self):
            pass

    class Samples(Listens):
        def on_train_start(self):
            for _ in range(300 * (rank() == 0)):
                timeline._stream.append(Kernel())
                time.sleep(0.008)
            dist.barrier()

    assert [each["log"] for each in run(Samples, backend=SIMULATED)] == [[], []]


def test_a_report_of_1024_ranks_fits_a_screen():
    def whereabouts(rank):
        site = Site(f"/project/train.py:{rank % 40}", "self.all_gather(scores)", "validation_step", ("all_gather",))
        return report.Whereabouts(site, Activity.COLLECTIVE, True, None, (), 0)

    lines = str(report.stuck([*map(whereabouts, range(1024))], "all ranks have waited.")).splitlines()
    assert sum(-(-len(line) // 120) for line in lines) <= 24
    assert any("more ranks at other places" in line for line in lines)


def test_a_rank_that_skips_a_meeting_point(tmp_path):
    class SkipsOne(Job):
        epochs = 2

        def on_train_epoch_start(self):
            if rank() == 1 and self.current_epoch == 1:
                dist.barrier()

    said = report_of(SkipsOne, tmp_path)
    assert "the meeting point before an epoch's batches" in said
    assert line_of(SkipsOne, "dist.barrier") in said


def test_ranks_that_are_all_in_one_slow_first_barrier_get_no_report():
    """As while NCCL makes its communicator."""

    class Connects(Listens):
        def run(self):
            barrier, pauses = dist.ProcessGroup.barrier, [2.0]

            def slow_barrier(*args, **kwargs):
                time.sleep(pauses.pop() if pauses else 0)
                return barrier(*args, **kwargs)

            dist.ProcessGroup.barrier = slow_barrier
            super().run()
            self.notes["was slow"] = not pauses

    assert [(each["log"], each["was slow"]) for each in run(Connects)] == [([], True)] * 2
