"""Rank 0's bar reads an epoch's values before the module's `on_train_epoch_end`."""

import pytest
import torch.distributed as dist
from harness.jobs import SAMPLES, Job, failure, rank, run, total_metric
from harness.releases import LIGHTNING

pytestmark = pytest.mark.skipif(LIGHTNING < (1, 5, 6), reason="its bar does not")


class WithBar(Job):
    epochs = 2

    def __init__(self):
        super().__init__()
        self.total = total_metric()

    def options(self):
        return {"enable_progress_bar": True}

    def training_step(self, ids, index):
        self.total.update(ids.float())
        self.log("total", self.total, on_step=False, on_epoch=True)
        return super().training_step(ids, index)

    def on_train_end(self):
        self.notes["total"] = float(self.trainer.callback_metrics["total"])


def test_a_metric_that_the_module_resets():
    class Resets(WithBar):
        def on_train_epoch_end(self):
            self.total.reset()

    assert run(Resets, skip="progress_bar")[0]["total"] < sum(SAMPLES)
    assert [each["total"] for each in run(Resets)] == [sum(SAMPLES)] * 2


def test_a_collective_in_the_modules_hook():
    class Waits(WithBar):
        def on_train_epoch_end(self):
            dist.all_reduce(self.net[0].weight.detach().clone())

    assert failure(Waits, skip="progress_bar", group_timeout=3).strip()
    assert [each["total"] for each in run(Waits)] == [sum(SAMPLES)] * 2


def test_without_a_bar_nothing_is_read_early():
    class Adds(WithBar):
        def options(self):
            return {}

        def on_train_epoch_end(self):
            self.total.update(self.total.total.new_ones(1))

    assert run(Adds) == run(Adds, mode="off")


@pytest.mark.skipif(LIGHTNING >= (2, 0), reason="it has no such hook")
def test_rank_zero_reads_the_values_in_training_epoch_end():
    class Prints(WithBar):
        def training_epoch_end(self, outputs):
            if rank() == 0:
                self.notes["printed"].append(float(self.trainer.callback_metrics["total"]))

        def on_train_epoch_end(self):
            pass

    stock = run(Prints, mode="off")
    assert stock[0]["printed"] == [sum(SAMPLES)] * 2
    assert run(Prints, group_timeout=10) == stock


def test_a_collective_after_the_bars_hook_in_the_next_epochs_first_batch():
    class Talks(WithBar):
        def on_train_epoch_end(self):
            pass

        def on_train_batch_end(self, *_):
            dist.all_reduce(self.net[0].weight.detach().clone())

    assert run(Talks, group_timeout=10) == run(Talks, mode="off")
