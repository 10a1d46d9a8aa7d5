"""Votes, gathers and questions on real ranks, and the time-outs that hold for them."""

import os
import signal
import time
from datetime import timedelta
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from harness.jobs import rank
from harness.life_cycle import free_port
from harness.ranks import attempt, launch

from lightning_ddp_patches.ranks import board
from lightning_ddp_patches.ranks.collectives import Alike
from lightning_ddp_patches.ranks.coordinator import Coordinator
from lightning_ddp_patches.ranks.positions import Topic
from lightning_ddp_patches.ranks.tallies import tallies_of
from lightning_ddp_patches.releases import pytorch


def connected(seconds=1800):
    return Coordinator(dist.new_group(timeout=timedelta(seconds=seconds)), torch.device("cpu"))


class Vote(NamedTuple):
    flag: int
    mask: int
    same: Alike
    different: Alike


def test_a_vote_and_a_gather():
    def run():
        coordinator = connected()
        vote = coordinator.vote(Vote(rank() == 1, 1 << 700 * rank(), Alike.of("same"), Alike.of(rank() == 2)))
        held = coordinator.group_ranks("x" * 999 * (rank() % 2))
        return vote.flag, vote.mask, vote.same.is_unanimous, vote.different.is_unanimous, held

    right = (1, 1 | 1 << 700 | 1 << 1400, True, False, {"": 0b101, "x" * 999: 0b010})
    assert [each.value for each in launch(run, 3)] == [right] * 3


def test_a_rank_that_goes_to_a_collective_in_place_of_a_steady_question_is_not_awaited():
    def run():
        coordinator, means = connected(), []
        coordinator.progress.next_stage(is_among_batches=True)
        for step in range(8):
            if (step, rank()) != (5, 2):
                answer = coordinator.ask(Topic.STEP_VALUE, "key", tallies_of(value=rank()))
                means.append(answer.tallies["value"].reduced("mean"))
            dist.all_reduce(torch.ones(1))
        coordinator.close()
        return means

    assert [each.value for each in launch(run, 3)] == [[1] * 5 + [0.5] + [1] * 2] * 2 + [[1] * 7]


def asking_a_rank_that(behaves, stock_waits):
    def run():
        coordinator = connected(seconds=1)
        if rank() == 1:
            behaves()
        return coordinator.ask(Topic.STEP_VALUE, stock_waits=stock_waits).all_came

    return attempt(run, timeout=20)[0]


def test_where_stock_would_wait_a_question_meets_the_groups_time_out():
    error = asking_a_rank_that(lambda: time.sleep(2.5), stock_waits=True).error
    assert "rank 0 is logging a value with sync_dist, and has waited 1 s for rank 1" in error


def test_elsewhere_it_waits_for_a_rank_that_lives():
    assert asking_a_rank_that(lambda: time.sleep(2.5), stock_waits=False).value is True


@pytest.mark.parametrize("dies_while_asking", [False, True])
def test_a_rank_that_is_killed_is_not_awaited(dies_while_asking):
    def run():
        coordinator = connected()
        if rank() == 1:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            coordinator.ask(Topic.REPORT) if dies_while_asking else time.sleep(9)
        time.sleep(0.5)
        return coordinator.ask(Topic.STEP_VALUE).all_came

    assert attempt(run, timeout=20)[0].value is False


def test_a_rank_that_is_only_silent_notices_nothing_of_being_probed():
    def run():
        coordinator = connected()
        if rank() == 1:
            coordinator._board._stopped.set()  # as when native code holds the GIL
            time.sleep(3)
        all_came, total = coordinator.ask(Topic.STEP_VALUE).all_came, torch.ones(1)
        dist.all_reduce(total, group=coordinator.group)
        return all_came, total.item()

    assert [each.value for each in launch(run)] == [(True, 2)] * 2


@pytest.mark.parametrize(
    ("release", "variables", "times_out"),
    [
        ("1.7.1", {}, False),
        ("2.0.1", {}, False),
        ("2.0.1", {"NCCL_ASYNC_ERROR_HANDLING": "1"}, True),
        ("2.0.1", {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}, False),
        ("1.7.1", {"NCCL_BLOCKING_WAIT": "1"}, True),
        ("2.1.0", {}, True),
        ("2.1.0", {"NCCL_ASYNC_ERROR_HANDLING": "0"}, False),
        ("2.3.1", {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}, False),
        ("2.3.1", {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_BLOCKING_WAIT": "1"}, True),
    ],
)
def test_when_nccl_has_a_time_out(release, variables, times_out, monkeypatch):
    monkeypatch.setattr(torch, "__version__", release)
    for name in [name for name in os.environ if "NCCL" in name]:
        monkeypatch.delenv(name)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert pytorch.nccl_times_out() == times_out


def test_many_questions_over_tcp_while_the_boards_thread_reads_too(monkeypatch):
    monkeypatch.setattr(board, "_SHORTEST_PERIOD", 0.0002)
    monkeypatch.setattr(board, "_PERIOD_PER_RANK", 0)
    address = f"tcp://127.0.0.1:{free_port()}"

    def run():
        number = rank()
        dist.destroy_process_group()
        dist.init_process_group("gloo", init_method=address, rank=number, world_size=2)
        coordinator = connected()
        return all(coordinator.ask(Topic.REPORT).all_came for _ in range(20))

    assert [each.value for each in launch(run, timeout=30)] == [True, True]
