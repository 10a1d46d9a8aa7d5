"""How the ranks find each other, and that nothing of it is left behind."""

import gc
import os

import pytest
import torch
import torch.distributed as dist
from harness import programs
from harness.leftovers import growth_since, leftovers
from harness.program import assert_as_on_stock, assert_right, batch, block, build, fit, judge, naive, train, weights
from harness.ranks import attempt, launch, switch
from harness.releases import TORCH
from torch.nn.parallel import DistributedDataParallel

from lightning_ddp_patches import patch_ddp, undo
from lightning_ddp_patches.ranks import roll_call
from lightning_ddp_patches.ranks.roll_call import RollCall
from lightning_ddp_patches.releases.pytorch import default_group


class Samples(torch.utils.data.Dataset):
    def __init__(self, on_read):
        self.on_read = on_read

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.on_read(index)
        return 0


def collecting_worker():
    return torch.utils.data.DataLoader(Samples(lambda _: gc.collect()), num_workers=1)


def test_a_worker_that_collects_garbage_after_a_fit():
    def run():
        gc.disable()  # so that the worker is the first to meet the fit's garbage
        return weights(fit(programs.Healthy)), len(list(collecting_worker()))

    assert assert_as_on_stock(run, timeout=30)[0].value[1] == 4


def test_a_worker_that_collects_an_earlier_wrapper():
    def run():
        gc.disable()
        for _ in range(2):
            fold = {"wrapper": patch_ddp(DistributedDataParallel(build(block)))}
            fold["cycle"] = fold
            for index, _ in enumerate(collecting_worker()):
                fold["wrapper"](batch(index)).sum().backward()
        return fold["wrapper"].module[0].weight.grad

    assert_as_on_stock(run, timeout=30)


@pytest.mark.parametrize("program", [programs.Healthy, programs.Gan, programs.Ppo])
def test_many_fits_leave_no_thread_socket_or_tensor(program):
    def run():
        train(program)
        before = leftovers()
        for _ in range(5):
            train(program)
        return growth_since(before)

    assert [rank.value for rank in launch(run)] == [{}, {}]


@pytest.mark.skipif(TORCH < (1, 11), reason="a FileStore cannot delete")
def test_no_key_stays_in_the_store():
    written, prefix_store = set(), dist.PrefixStore

    class Watched:
        def __init__(self, prefix, store):
            self.store = prefix_store(prefix, store)
            self.get, self.delete_key = self.store.get, self.store.delete_key

        def set(self, key, value):
            written.add((self.store, key))
            self.store.set(key, value)

        def add(self, key, amount):
            written.add((self.store, key))
            return self.store.add(key, amount)

    def run():
        dist.PrefixStore = lambda prefix, store: (Watched if "lightning" in prefix else prefix_store)(prefix, store)
        train(programs.Healthy), train(type("Sound", (programs.Ppo,), {"ddp": programs.STRICT}))
        gc.collect()
        dist.barrier()
        return len(written), [key for store, key in written if store.compare_set(key, "none", "none") != b"none"]

    for rank in launch(run):
        assert rank.value[0] > 0
        assert rank.value[1] == []


def the_one_warning(ranks):
    (message,) = [message for rank in ranks for message in rank.said("lightning_ddp_patches")]
    return message


def on_rank(rank, change, program=programs.Healthy):
    def run():
        if dist.get_rank() == rank and os.environ["LIGHTNING_DDP_PATCHES"] != "off":
            change()
        return weights(train(program))

    return run


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_without_the_package_leaves_all_stock(rank):
    message = the_one_warning(assert_as_on_stock(on_rank(rank, undo), may_warn=True))
    assert f"left stock on every rank: the package is missing or switched off on rank {rank}." in message


@pytest.mark.parametrize(
    "settings", [{"mode": "on", "skip": "skipped_batch"}, {"mode": "on", "skip": "manual_backward"}]
)
def test_so_does_a_rank_with_other_settings(settings):
    ranks = assert_as_on_stock(on_rank(1, lambda: switch(**settings)), may_warn=True)
    assert "settings on rank 1 are not those of rank 0" in the_one_warning(ranks)


def test_and_under_patch_ddp_one_that_has_it_switched_off():
    sound = type("Sound", (programs.Ppo,), {"ddp": programs.STRICT})
    ranks = assert_as_on_stock(on_rank(1, lambda: switch("off"), sound), may_warn=True)
    assert "patch_ddp leaves this wrapper stock on every rank" in the_one_warning(ranks)
    assert "rank 1" in the_one_warning(ranks)


def test_strict_makes_a_missing_package_an_error():
    assert "missing or switched off on rank 1" in attempt(on_rank(1, undo), mode="strict")[0].error


def test_what_only_one_rank_finds_odd_leaves_all_stock():
    def run():
        wrapper = DistributedDataParallel(block())
        if dist.get_rank() == 1:
            wrapper.forward = wrapper.forward
        patch_ddp(wrapper)

    for rank in attempt(run):
        assert "cannot serve this wrapper: on rank 1, DistributedDataParallel overrides forward" in rank.error


@pytest.mark.slow
def test_five_ranks():
    for program in (programs.LayerDrop, programs.NoneOnOneRank, programs.BareBackward):
        assert_right(type("OnFive", (program,), {"ranks": 5}))


@pytest.mark.parametrize("answered", [(0,), (1,), (0, 1)])
def test_keys_that_an_attempt_before_a_restart_has_left_change_nothing(answered):
    """torchrun's store outlives the ranks, which start to count their roll calls anew."""

    def run():
        for occasion in ("setup", "fit") if dist.get_rank() in answered else ():
            RollCall(default_group(), occasion, "").answer()
        roll_call._calls.clear()
        dist.barrier()
        return naive(programs.Gan), weights(train(programs.Gan))

    ranks = launch(run)
    assert judge(ranks) == "right"
    assert not [message for rank in ranks for message in rank.said("lightning_ddp_patches")]
