"""torchmetrics' list states, on sample counts that do not divide. The reference is scikit-learn, SciPy or a formula."""

import functools

import numpy
import pytest
import torch
import torchmetrics
from cases import LENGTHS
from harness.jobs import Job, rank
from runs import has_raised, on_stock_and_with_package, seed
from scipy.stats import spearmanr
from sklearn.metrics import average_precision_score, roc_auc_score
from timm.data.distributed_sampler import OrderedDistributedSampler
from timm.data.loader import MultiEpochsDataLoader
from torch.utils.data import DataLoader
from transformers.trainer_pt_utils import LengthGroupedSampler

COUNT, BATCH_SIZE = 25, 4  # rank 0 has a batch more than the others, of two ranks and of three
SAMPLES = list(range(COUNT))
# The samples that stock repeats, 0 and 1, are a miss above a hit. So the repeats move every metric.
SCORES = torch.tensor([(sample * 7 + 20) % COUNT / COUNT for sample in SAMPLES])
TARGETS = torch.tensor([int(sample % 4 == 1) for sample in SAMPLES])
QUERIES = torch.tensor([sample // 5 for sample in SAMPLES])
VALUES = torch.arange(COUNT).float()
BINARY = {} if torchmetrics.__version__.startswith("0.") else {"task": "binary"}


def mean_reciprocal_rank():
    hits = [TARGETS[query == QUERIES][SCORES[query == QUERIES].argsort(descending=True)] for query in QUERIES.unique()]
    return numpy.mean([1 / (1 + each.tolist().index(1)) for each in hits])


# How to make it, the columns that it takes, and its value on one device
METRICS = {
    "RetrievalMRR": (torchmetrics.retrieval.RetrievalMRR, (SCORES, TARGETS, QUERIES), mean_reciprocal_rank),
    "AUROC": (lambda: torchmetrics.AUROC(**BINARY), (SCORES, TARGETS), lambda: roc_auc_score(TARGETS, SCORES)),
    "AveragePrecision": (
        lambda: torchmetrics.AveragePrecision(**BINARY),
        (SCORES, TARGETS),
        lambda: average_precision_score(TARGETS, SCORES),
    ),
    "SpearmanCorrCoef": (torchmetrics.SpearmanCorrCoef, (SCORES, VALUES), lambda: spearmanr(SCORES, VALUES)[0]),
}

LOADERS = {
    "plain": lambda: DataLoader(SAMPLES, BATCH_SIZE),
    "transformers": lambda: DataLoader(
        SAMPLES, BATCH_SIZE, sampler=LengthGroupedSampler(BATCH_SIZE, lengths=LENGTHS[:COUNT])
    ),
    "timm multi epochs": lambda: MultiEpochsDataLoader(SAMPLES, batch_size=BATCH_SIZE),
    "timm ordered": lambda: DataLoader(SAMPLES, BATCH_SIZE, sampler=OrderedDistributedSampler(SAMPLES)),
}


def job_of(metric, loader):
    make_metric, columns, _ = METRICS[metric]

    class Scores(Job):
        epochs = 2

        def __init__(self):
            super().__init__()
            self.score = make_metric()

        def val_dataloader(self):
            seed(rank())
            return LOADERS[loader]()

        def validation_step(self, ids, index):
            self.score.update(*(column[ids] for column in columns))
            self.notes["evaluated", self.current_epoch] += ids.tolist()
            self.log("score", self.score)

        def on_validation_end(self):
            self.notes["scores"].append(float(self.trainer.callback_metrics["score"]))

    return Scores


def worst_error(notes, metric):
    scores = [score for each in notes for score in each["scores"]]
    assert len(scores) == 2 * len(notes)
    return round(float(max(abs(score - METRICS[metric][2]()) for score in scores)), 5)


def outcomes(metric, loader, ranks, record_property):
    distance = functools.partial(worst_error, metric=metric)
    job = job_of(metric, loader)
    return on_stock_and_with_package(job, ranks, distance, record_property, enable="exact_evaluation")


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("metric", METRICS)
def test_a_list_state_gives_the_score_of_one_device(metric, ranks, record_property):
    stock, ours = outcomes(metric, "plain", ranks, record_property)
    assert worst_error(ours, metric) == 0
    assert worst_error(stock, metric) > 0


def test_a_sampler_of_a_library_gives_it_too(record_property):
    stock, ours = outcomes("AUROC", "transformers", 3, record_property)
    assert worst_error(ours, "AUROC") == 0
    assert has_raised(stock) or worst_error(stock, "AUROC") > 0


@pytest.mark.parametrize("loader", ["timm multi epochs", "timm ordered"])
def test_a_loader_that_pads_by_itself_keeps_its_repeats_but_loses_no_sample(loader, record_property):
    stock, ours = outcomes("AUROC", loader, 3, record_property)
    assert has_raised(stock) or worst_error(ours, "AUROC") < worst_error(stock, "AUROC")
    for epoch in range(2):
        seen = [sample for each in ours for sample in each["evaluated", epoch]]
        of_seen = roc_auc_score(TARGETS[seen], SCORES[seen])
        assert [each["scores"][epoch] for each in ours] == [pytest.approx(of_seen)] * 3
        assert sorted(set(seen)) == SAMPLES
        assert len(seen) <= COUNT + 2 * BATCH_SIZE
