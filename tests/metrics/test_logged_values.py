"""What `self.log` reduces, against values that were worked out by hand."""

import time

import pytest
import pytorch_lightning as pl
import torch
from harness.device_cases import assert_logged_values_right
from harness.jobs import Job, Stream, assert_as_replay, rank, run, total_metric, variant
from harness.ranks import launch
from harness.releases import LIGHTNING
from torch.utils.data import DataLoader


class Logs(Job):
    """Each rank validates on its row of `values`."""

    values, batch_size, shards = ([0.0, 1.0, 2.0], [10.0]), 2, False

    def val_dataloader(self):
        return DataLoader(Stream(torch.tensor(self.values[rank()])), self.batch_size)

    def run(self):
        super().run()
        self.notes["metrics"] = {key: round(float(value), 5) for key, value in self.trainer.callback_metrics.items()}


class Odd(Logs):
    """Five samples, a count that Lightning floors from 2.0.7 when it averages it over two ranks."""

    values = ([0.0, 1.0, 2.0, 3.0], [10.0])


def metrics(job, count=2, **settings):
    return [each["metrics"] for each in run(job, count, **settings)]


def test_each_reduction_with_uneven_batches():
    class Reduces(Odd):
        def validation_step(self, values, index):
            self.log("mean", values.mean(), sync_dist=True)
            self.log("max", values.max(), sync_dist=True, reduce_fx=torch.max)
            self.log("min", values.min(), sync_dist=True, reduce_fx=torch.min)
            if LIGHTNING[:2] != (1, 4):  # which multiplies a sum by the batch size, on one device too
                over_ranks = {"sync_dist_op": "sum"} if LIGHTNING < (1, 4) else {}
                self.log("sum", values.sum(), sync_dist=True, reduce_fx=torch.sum, **over_ranks)

    right = {"mean": 3.2, "max": 10, "min": 0, **({} if LIGHTNING[:2] == (1, 4) else {"sum": 16})}
    assert metrics(Reduces) == [right] * 2


def test_keys_in_another_order_or_on_some_ranks():
    class ByClass(Logs):
        values, batch_size = ([1.0, 20.0, 3.0], [22.0, 2.0], [30.0]), 1

        def validation_step(self, values, index):
            self.log(f"class{int(values) // 10}", values[0], sync_dist=True)

    assert metrics(ByClass, 3) == [{"class0": 2, "class2": 21, "class3": 30}] * 3


@pytest.mark.skipif(LIGHTNING < (1, 4), reason="the key reaches only callback_metrics there")
def test_rank_zeros_logger_gets_a_key_that_only_another_rank_has():
    class OnRankOne(Logs):
        def options(self):
            logger = pl.loggers.CSVLogger("logs")
            logger.log_metrics = lambda metrics, step=None: self.notes["logged"].append(metrics.get("rare"))
            return {"logger": logger}

        def validation_step(self, values, index):
            if rank() == 1:
                self.log("rare", values.mean(), sync_dist=True)

    assert 10 in run(OnRankOne)[0]["logged"]


@pytest.mark.skipif(LIGHTNING < (1, 1), reason="it names them in another way")
def test_several_loaders():
    class Two(Logs):
        def val_dataloader(self):
            return [super().val_dataloader(), DataLoader(Stream(torch.tensor([[5.0], [6.0, 10.0]][rank()])))]

        def validation_step(self, values, index, dataloader_idx):
            self.log("mean", values.mean(), sync_dist=True)

    for each in metrics(Two):
        assert (each["mean/dataloader_idx_0"], each["mean/dataloader_idx_1"]) == (3.25, 7)


@pytest.mark.skipif((1, 4) <= LIGHTNING < (1, 7), reason="these releases reduce every epoch value")
def test_a_value_without_sync_dist_stays_the_ranks_own():
    class Own(Logs):
        def validation_step(self, values, index):
            self.log("mean", values.mean())

    assert metrics(Own) == [{"mean": 1}, {"mean": 10}]


def test_even_batches_keep_stocks_bits():
    class Even(Job):
        epochs = 2

        def val_dataloader(self):
            return DataLoader(range(12), batch_size=3)

        def validation_step(self, ids, index):
            self.log("validation", self.loss(ids), sync_dist=True)

        def training_step(self, ids, index):
            loss = super().training_step(ids, index)
            self.log("step", loss.detach().clone(), sync_dist=True)
            self.log("epoch_mean", loss, on_step=False, on_epoch=True, sync_dist=True)
            return loss

        def on_train_end(self):
            self.notes["metrics"] = {key: float(value) for key, value in self.trainer.callback_metrics.items()}

    assert run(Even) == run(Even, mode="off")


@pytest.mark.skipif(LIGHTNING < (1, 4), reason="it reduces as it logs")
def test_rank_zero_reads_early_while_the_other_is_slow():
    class Reads(Logs):
        def __init__(self):
            super().__init__()
            self.count = total_metric()

        def validation_step(self, values, index):
            self.count(torch.ones_like(values))
            self.log("count", self.count)

        def on_validation_epoch_end(self):
            time.sleep(0.5 * rank())
            self.log("late", 1.0 + rank(), sync_dist=True)
            if rank() == 0:
                self.notes["early"] = {key: float(value) for key, value in self.trainer.callback_metrics.items()}

    first, second = run(Reads)
    assert first["early"] == first["metrics"] == second["metrics"] == {"count": 4, "late": 1.5}


def test_a_step_value_that_one_rank_logs_gets_a_warning_with_its_key():
    class Alone(Job):
        def training_step(self, ids, index):
            if rank() == 1:
                self.log("lonely", torch.tensor(float(index)), sync_dist=True)
            return super().training_step(ids, index)

    notes = run(Alone, warns=True)
    (said,) = notes[0]["said"] + notes[1]["said"]
    assert "'lonely' is logged with sync_dist=True, but only 1 of 2 ranks logged" in said
    assert_as_replay(Alone, notes)


class LogsInSteps(Job):
    """The `loggers` log their rank plus one, and note what Lightning then shows."""

    loggers, how = (0, 1), "mean"

    def training_step(self, ids, index):
        if rank() in self.loggers:
            self.log("value", 1.0 + rank(), sync_dist=True, reduce_fx=self.how)
        return super().training_step(ids, index)

    def on_train_batch_end(self, *_):
        if rank() in self.loggers:
            self.notes["shown"].append(float(self.trainer.callback_metrics["value"]))


@pytest.mark.skipif(LIGHTNING < (1, 5), reason="reduce_fx says nothing of the ranks there")
@pytest.mark.parametrize(
    ("how", "shown", "outcome"), [("mean", [1.5, 1.5], "It was reduced over"), ("max", [1, 2], "Each kept its own")]
)
def test_the_warning_says_what_became_of_a_step_value_that_two_of_three_ranks_log(how, shown, outcome):
    notes = run(variant(LogsInSteps, how=how), 3, warns=True)[:2]
    assert [set(each["shown"]) for each in notes] == [{value} for value in shown]
    assert all(outcome in each["said"][0] for each in notes)


@pytest.mark.skipif(LIGHTNING < (1, 5), reason="reduce_fx says nothing of the ranks there")
def test_a_step_value_that_only_a_rank_without_data_logs_is_a_number():
    class RunsOut(LogsInSteps):
        loggers, shards = (0,), False

        def train_dataloader(self):
            return DataLoader(range(4 + 4 * rank()), 2)

        def make_net(self):
            net = super().make_net()
            net[0].bias.requires_grad_(False)  # so the rank repeats its step, and does not skip it
            return net

    assert run(RunsOut, warns=True)[0]["shown"] == [1.0] * 4


@pytest.mark.skipif(LIGHTNING < (1, 5), reason="the hook has other arguments there")
def test_another_ranks_key_stays_in_sight_while_a_hook_logs():
    class LogsLater(Job):
        epochs = 2

        def training_step(self, ids, index):
            if rank() == 1:
                self.log("rare", 10.0 + self.current_epoch, on_step=False, on_epoch=True, sync_dist=True)
            return super().training_step(ids, index)

        def on_train_epoch_end(self):
            self.log("late", 1.0 + rank(), sync_dist=True)
            self.notes["seen"].append({key: float(value) for key, value in self.trainer.callback_metrics.items()})

    right = [{"rare": 10, "late": 1.5}, {"rare": 11, "late": 1.5}]
    assert [each["seen"] for each in run(LogsLater)] == [right] * 2


def test_in_a_test_run():
    class Tested(Odd):
        def test_step(self, values, index):
            self.log("mean", values.mean(), sync_dist=True)

        def test_dataloader(self):
            return self.val_dataloader()

        def run(self):
            trainer = self.make_trainer()
            trainer.test(self, verbose=False)
            self.notes["metrics"] = float(trainer.callback_metrics["mean"])

    assert metrics(Tested) == [pytest.approx(3.2)] * 2
    if LIGHTNING >= (2, 0, 7):
        assert metrics(Tested, skip="logged_values") == [4, 4]


@pytest.mark.skipif(LIGHTNING < (1, 4), reason="its own metrics came before torchmetrics")
def test_a_metric_that_rank_zero_logs_and_all_ranks_compute():
    class ByHand(Logs):
        epochs = 2

        def __init__(self):
            super().__init__()
            self.count = total_metric()

        def validation_step(self, values, index):
            self.count(torch.ones_like(values))
            if rank() == 0:
                self.log("count", self.count)

        def on_validation_epoch_end(self):
            self.notes["by hand"].append(float(self.count.compute()))

        def on_validation_end(self):
            self.count.reset()

    first, second = run(ByHand, timeout=20)
    assert (first["by hand"], second["by hand"], first["metrics"]) == ([4, 4], [4, 4], {"count": 4})


@pytest.mark.skipif(not (1, 5) <= LIGHTNING < (2, 0), reason="only these log a dict by its parts")
def test_the_parts_of_a_dict_in_another_order_on_each_rank():
    class Part(str):
        """As with each process's own hash seed."""

        def __hash__(self):
            return (self == "a") == rank()

    class Nested(Job):
        def training_step(self, ids, index):
            self.log("both", {Part("a"): 1.0 + rank(), Part("b"): 10.0 + rank()}, sync_dist=True)
            return super().training_step(ids, index)

        def on_train_batch_end(self, *_):
            self.notes["both"] = {str(key): float(each) for key, each in self.trainer.callback_metrics["both"].items()}

    assert [each["both"] for each in run(Nested)] == [{"a": 1.5, "b": 10.5}] * 2


@pytest.mark.skipif(LIGHTNING < (1, 4), reason="it keeps no totals")
def test_a_rank_without_data_in_an_epoch_adds_nothing_from_the_last():
    class Dwindling(Stream):
        def __iter__(self):
            return iter(self.samples.pop(0))

    class Idles(Job):
        epochs, shards = 2, False

        def train_dataloader(self):
            return DataLoader(Dwindling([[[0, 1], [2, 4]], [[8, 9], []]][rank()]))

        def training_step(self, ids, index):
            self.log("mean", ids.float().mean(), on_step=False, on_epoch=True, sync_dist=True)
            return super().training_step(ids, index)

        def on_train_end(self):
            self.notes["mean"] = float(self.trainer.callback_metrics["mean"])

    assert [each["mean"] for each in run(Idles, warns=True)] == [3, 3]


@pytest.mark.skipif(LIGHTNING < (1, 4), reason="it keeps no totals")
def test_a_rank_that_has_run_out_of_training_data_still_counts_in_the_validation():
    assert_logged_values_right(launch)
