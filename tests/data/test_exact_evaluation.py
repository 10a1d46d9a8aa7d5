"""Each sample is evaluated once, also where gathers meet the uneven shares that follow."""

import re

import numpy
import pytest
import torch
import torch.distributed as dist
from harness.jobs import SAMPLES, Job, assert_as_replay, failure, features, rank, run, total_metric
from harness.releases import LIGHTNING
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

pytestmark = pytest.mark.skipif(LIGHTNING < (1, 4), reason="it logs no metric of torchmetrics by its state")


class Evaluates(Job):
    samples, batch_size, epochs = 5, 1, 2

    def val_dataloader(self):
        return DataLoader(range(self.samples), self.batch_size)


def list_metric(reduction):
    import torchmetrics

    class SumOfSquares(torchmetrics.Metric):
        full_state_update = False

        def __init__(self):
            super().__init__()
            self.add_state("values", [], reduction)
            self.add_state("count", torch.tensor(0), "sum")

        def update(self, values):
            self.values.append(values.view(-1, 1))
            self.count += len(values)

        def compute(self):
            return (self.values if torch.is_tensor(self.values) else torch.cat(self.values)).pow(2).sum() / self.count

    return SumOfSquares()


@pytest.mark.parametrize("reduction", [None, "cat"])
@pytest.mark.parametrize(("samples", "ranks", "right"), [(5, 2, 6), (2, 3, 0.5)])
def test_a_metric_whose_state_is_a_list(reduction, samples, ranks, right):
    class Scores(Evaluates):
        def __init__(self):
            super().__init__()
            self.samples, self.score = samples, list_metric(reduction)

        def validation_step(self, ids, index):
            self.score.update(ids)

        def on_validation_epoch_end(self):
            self.notes["scores"].append(float(self.score.compute()))
            self.score.reset()

    assert [each["scores"] for each in run(Scores, ranks, enable="exact_evaluation")] == [[right] * 2] * ranks


def test_a_gather_in_the_step_gets_an_error():
    class Gathers(Evaluates):
        def validation_step(self, ids, index):
            self.all_gather(ids)

    said = failure(Gathers, enable="exact_evaluation")
    assert re.search(r"rank 0 gathers .* where another rank has no batch", said)


class GathersAtTheEnd(Evaluates):
    def on_validation_epoch_start(self):
        self.kept = []

    def validation_step(self, ids, index):
        self.kept.append(ids)

    def on_validation_epoch_end(self):
        self.all_gather(torch.cat(self.kept))


def test_so_does_one_of_all_outputs():
    assert re.search(r"gathers .*3.* where another rank has .*2", failure(GathersAtTheEnd, enable="exact_evaluation"))


def test_the_remedy_works():
    class Remedied(GathersAtTheEnd):
        def on_validation_epoch_end(self):
            parts = [None, None]
            dist.all_gather_object(parts, torch.cat(self.kept).tolist())
            self.notes["all"] = sorted(parts[0] + parts[1])

    assert [each["all"] for each in run(Remedied, enable="exact_evaluation")] == [[0, 1, 2, 3, 4]] * 2


class Evaluated(Job):
    """With batch norm, whose buffers DDP broadcasts in a forward."""

    epochs, count = 2, 5

    def make_net(self):
        return torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 1))

    def val_dataloader(self):
        return DataLoader(SAMPLES[1 : 1 + self.count])

    def test_dataloader(self):
        return self.val_dataloader()

    predict_dataloader = test_dataloader

    def validation_step(self, ids, index):
        self.notes["means"].append(self.net[0].running_mean.tolist())
        self.net(features(ids))
        self.log("mean", ids.float().mean(), sync_dist=True)

    def test_step(self, ids, index):
        self.log("tested", ids.float().mean(), on_step=True, on_epoch=True, sync_dist=True)

    def forward(self, ids):
        self.notes["predicted"] += ids.tolist()

    def run(self):
        trainer = self.make_trainer()
        trainer.fit(self)
        self.notes["mean"] = float(trainer.callback_metrics["mean"])
        trainer = self.make_trainer()
        trainer.test(self, verbose=False)
        self.notes["tested"] = float(trainer.callback_metrics["tested_epoch"])
        if LIGHTNING >= (1, 3):
            self.make_trainer().predict(self)


class OwnSampler(Evaluated):
    def val_dataloader(self):
        return DataLoader(SAMPLES[1:6], sampler=DistributedSampler(SAMPLES[1:6], shuffle=False))


class OwnBatches(Evaluated):
    def val_dataloader(self):
        return DataLoader(SAMPLES, batch_sampler=BatchSampler(range(1, 6), 2, False))


class TwoSamples(Evaluated):
    count = 2


@pytest.mark.parametrize(
    ("job", "ranks"), [(Evaluated, 2), (Evaluated, 3), (OwnBatches, 2), (OwnSampler, 2), (TwoSamples, 3)]
)
def test_exact_evaluation(job, ranks):
    notes, samples = run(job, ranks, enable="exact_evaluation"), SAMPLES[1 : 1 + job.count]
    assert [(each["mean"], each["tested"]) for each in notes] == [(pytest.approx(numpy.mean(samples)),) * 2] * ranks
    assert notes[0]["means"][-1] == notes[1]["means"][-1] != [0, 0, 0]
    if LIGHTNING >= (1, 3) and job is not OwnSampler:
        assert sorted(sample for each in notes for sample in each.get("predicted", ())) == samples
    assert_as_replay(job, notes)


@pytest.mark.skipif(LIGHTNING < (1, 4), reason="its own metrics came before torchmetrics")
def test_exact_evaluation_with_torchmetrics_and_a_rank_that_has_nothing():
    class Measured(Job):
        epochs = 2

        def __init__(self):
            super().__init__()
            self.total = total_metric()

        def val_dataloader(self):
            return DataLoader([3, 4])

        def validation_step(self, ids, index):
            self.total(ids + self.current_epoch)
            self.log("total", self.total)

        def on_train_end(self):
            self.notes["total"] = (rank(), float(self.trainer.callback_metrics["total"]))

    assert [each["total"] for each in run(Measured, 3, enable="exact_evaluation")] == [(0, 9), (1, 9), (2, 9)]


def test_exact_evaluation_makes_no_list_of_batches_that_are_as_good_as_endless():
    class Endless(Evaluated):
        def options(self):
            return {"limit_val_batches": 2, "limit_test_batches": 2}

        def predict_dataloader(self):
            return DataLoader(SAMPLES)

        def val_dataloader(self):
            return DataLoader(SAMPLES, batch_sampler=BatchSampler(range(10**10), 2, False))

    assert [each["mean"] for each in run(Endless, enable="exact_evaluation", timeout=20)] == [3.5, 3.5]
