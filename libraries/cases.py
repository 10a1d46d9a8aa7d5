"""The libraries' own samplers and loaders. Each batch is a tensor of sample numbers."""

from typing import Callable, NamedTuple

import catalyst.data as catalyst
import lhotse.dataset
import numpy
import timm.data
import torch
import webdataset
from harness.jobs import Stream, rank, size
from harness.releases import LIGHTNING
from lhotse.testing.dummies import dummy_cut
from measures import (
    COUNT,
    LABELS,
    LENGTHS,
    UNEVEN_LABELS,
    broken_triplets,
    lone_anchors,
    lost_samples,
    repeated_epochs,
    wasteful_batches,
    wrong_batches,
    wrong_classes,
    wrong_length,
    wrong_samples,
)
from pytorch_metric_learning import samplers as metric_learning
from timm.data.distributed_sampler import OrderedDistributedSampler, RepeatAugSampler
from timm.data.loader import MultiEpochsDataLoader
from torch.utils.data import DataLoader, Dataset
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler
from torchvision.datasets import samplers as torchvision
from torchvision.datasets.video_utils import VideoClips
from transformers import trainer_pt_utils as transformers

SAMPLES = list(range(COUNT))


class Case(NamedTuple):
    make_loader: Callable
    measures: tuple
    shards_itself: bool
    cannot_be_dealt: bool  # so that where Lightning refuses it, its error stays


CASES = {}


def case(*measures, shards_itself=False, cannot_be_dealt=False):
    """The measures by which the ranks together must equal one device."""

    def register(make_loader):
        CASES[make_loader.__name__] = Case(make_loader, (*measures, repeated_epochs), shards_itself, cannot_be_dealt)
        return make_loader

    return register


@case(lone_anchors, wrong_length, wrong_batches)
def metric_learning_m_per_class():
    sampler = metric_learning.MPerClassSampler(LABELS, m=2, batch_size=8, length_before_new_iter=COUNT)
    return DataLoader(SAMPLES, 8, sampler=sampler)


@case(lone_anchors, wrong_length)
def metric_learning_m_per_class_with_workers():
    sampler = metric_learning.MPerClassSampler(LABELS, m=2, length_before_new_iter=COUNT)
    return DataLoader(SAMPLES, 4, sampler=sampler, num_workers=1, persistent_workers=True)


@case(lone_anchors, wrong_length, wrong_batches)
def metric_learning_hierarchical():
    labels = torch.tensor([[label, label % 3] for label in LABELS])
    return DataLoader(SAMPLES, batch_sampler=metric_learning.HierarchicalSampler(labels, 8, 2, 2))


@case(broken_triplets, wrong_samples)
def metric_learning_fixed_triplets():
    return DataLoader(SAMPLES, 6, sampler=metric_learning.FixedSetOfTriplets(LABELS, 12))


@case(wrong_samples, shards_itself=True)
def timm_repeat_aug():
    return DataLoader(SAMPLES, 4, sampler=RepeatAugSampler(SAMPLES))


@case(lost_samples, shards_itself=True)
def timm_ordered_distributed():
    return DataLoader(SAMPLES, 4, sampler=OrderedDistributedSampler(SAMPLES[:47]))


@case(wrong_samples)
def timm_multi_epochs_loader():
    return MultiEpochsDataLoader(SAMPLES, batch_size=4, shuffle=True)


@case(wrong_samples, wasteful_batches)
def timm_multi_epochs_loader_of_grouped_lengths():
    return MultiEpochsDataLoader(SAMPLES, batch_size=4, sampler=transformers.LengthGroupedSampler(1, lengths=LENGTHS))


class Images(Dataset):
    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return index


@case(wrong_samples, shards_itself=True)
def timm_create_loader():
    options = dict(is_training=True, distributed=True, num_aug_repeats=3, use_prefetcher=False, num_workers=1)
    return timm.data.create_loader(Images(), (3, 8, 8), 4, **options)


@case(wrong_samples, wasteful_batches)
def transformers_length_grouped():
    return DataLoader(SAMPLES, 4, sampler=transformers.LengthGroupedSampler(4, lengths=LENGTHS))


@case(wrong_samples, shards_itself=True)
def transformers_distributed_length_grouped():
    return DataLoader(SAMPLES, 4, sampler=transformers.DistributedLengthGroupedSampler(4, lengths=LENGTHS))


@case(wrong_batches, shards_itself=True)
def transformers_shard_sampler():
    sampler = transformers.ShardSampler(SAMPLES, 4, num_processes=size(), process_index=rank())
    return DataLoader(SAMPLES, 4, sampler=sampler)


@case(wrong_batches, shards_itself=True)
def transformers_iterable_shard():
    return DataLoader(transformers.IterableDatasetShard(Stream(SAMPLES), 4, False, size(), rank()), 4)


def video_clips():
    """Six videos of eight clips. With their metadata given, no file is read."""
    paths = [f"{number}.mp4" for number in range(6)]
    metadata = {"video_paths": paths, "video_pts": [torch.arange(16)] * 6, "video_fps": [8] * 6}
    return VideoClips(paths, 2, 2, _precomputed_metadata=metadata)


@case(wrong_samples, wrong_batches)
def torchvision_random_clips():
    return DataLoader(SAMPLES, 4, sampler=torchvision.RandomClipSampler(video_clips(), 8))


@case(wrong_batches)
def torchvision_uniform_clips():
    return DataLoader(SAMPLES, 4, sampler=torchvision.UniformClipSampler(video_clips(), 4))


@case(wrong_samples, shards_itself=True)
def torchvision_distributed_clips():
    clips = torchvision.UniformClipSampler(video_clips(), 4)
    return DataLoader(SAMPLES, 4, sampler=torchvision.DistributedSampler(clips, shuffle=True))


@case(wrong_samples, cannot_be_dealt=True)
def torchdata_shuffled():
    return StatefulDataLoader(SAMPLES, 4, shuffle=True)


@case(lone_anchors, wrong_length, cannot_be_dealt=True)
def torchdata_m_per_class():
    sampler = metric_learning.MPerClassSampler(LABELS, m=2, batch_size=4, length_before_new_iter=COUNT)
    return StatefulDataLoader(SAMPLES, 4, sampler=sampler)


@case(lone_anchors, wrong_length, cannot_be_dealt=True)
def torchdata_hierarchical():
    labels = torch.tensor([[label, label % 3] for label in LABELS])
    return StatefulDataLoader(SAMPLES, batch_sampler=metric_learning.HierarchicalSampler(labels, 8, 2, 4))


@case(wrong_samples, shards_itself=True)
def torchdata_distributed():
    return StatefulDataLoader(SAMPLES, 4, sampler=StatefulDistributedSampler(SAMPLES))


def web_samples():
    """Each rank writes the same six archives for itself."""
    paths = [f"rank{rank()}-{number}.tar" for number in range(6)]
    for number, path in enumerate(paths):
        with webdataset.TarWriter(path) as archive:
            for sample in SAMPLES[number::6]:
                archive.write({"__key__": str(sample), "cls": sample})
    samples = webdataset.WebDataset(paths, shardshuffle=False, nodesplitter=webdataset.split_by_node)
    return samples.decode().map(lambda sample: sample["cls"])


@case(wrong_batches, shards_itself=True)
def webdataset_in_a_data_loader():
    return DataLoader(web_samples(), 4)


@case(wrong_batches, shards_itself=True)
def webdataset_web_loader():
    return webdataset.WebLoader(web_samples(), batch_size=4, num_workers=1)


class CutNumbers(Dataset):
    """As lhotse's data sets, it has no length and its index is a whole batch of cuts."""

    def __getitem__(self, cuts):
        return torch.tensor([int(cut.id.rpartition("-")[2]) for cut in cuts])


def cuts():
    return lhotse.CutSet.from_cuts(dummy_cut(sample, duration=1 + sample % 2) for sample in SAMPLES)


@case(wrong_batches, shards_itself=True)
def lhotse_simple():
    return DataLoader(CutNumbers(), None, sampler=lhotse.dataset.SimpleCutSampler(cuts(), max_cuts=4, shuffle=True))


@case(wrong_samples, shards_itself=True)
def lhotse_dynamic_bucketing():
    sampler = lhotse.dataset.DynamicBucketingSampler(cuts(), max_duration=8, num_buckets=2, shuffle=True)
    return DataLoader(CutNumbers(), None, sampler=sampler)


@case(wrong_samples, shards_itself=True, cannot_be_dealt=True)
def lhotse_dynamic_bucketing_after_a_look():
    loader = lhotse_dynamic_bucketing()
    next(iter(loader))  # now it holds a generator
    return loader


@case(wrong_batches, shards_itself=True)
def lhotse_in_a_worker():
    sampler = lhotse.dataset.SimpleCutSampler(cuts(), max_cuts=4)
    return DataLoader(lhotse.dataset.IterableDatasetWrapper(CutNumbers(), sampler), None, num_workers=1)


@case(wrong_batches, cannot_be_dealt=True)
def lhotse_told_of_one_rank():
    sampler = lhotse.dataset.SimpleCutSampler(cuts(), max_cuts=4, shuffle=True, world_size=1, rank=0)
    return DataLoader(CutNumbers(), None, sampler=sampler)


@case(wrong_classes, wrong_batches)
def catalyst_balance_class():
    return DataLoader(SAMPLES, 4, sampler=catalyst.BalanceClassSampler(UNEVEN_LABELS))


@case(lone_anchors, wrong_batches)
def catalyst_batch_balance_class():
    return DataLoader(SAMPLES, batch_sampler=catalyst.BatchBalanceClassSampler(LABELS, 2, 2))


def catalyst_dynamic_balance_class():
    """Each draw is shorter than the last."""
    sampler = catalyst.DynamicBalanceClassSampler(UNEVEN_LABELS, exp_lambda=0.5, ignore_warning=True)
    return DataLoader(SAMPLES, 4, sampler=sampler)


if LIGHTNING >= (2, 0):  # 1.6 cuts its epochs short on one device too
    case(lost_samples)(catalyst_dynamic_balance_class)


@case(wrong_batches)
def catalyst_mini_epoch():
    return DataLoader(SAMPLES, 2, sampler=catalyst.MiniEpochSampler(COUNT, 12, shuffle="per_epoch"))


@case(wrong_length, shards_itself=True)
def catalyst_distributed_wrapper():
    sampler = catalyst.DistributedSamplerWrapper(catalyst.BalanceClassSampler(UNEVEN_LABELS))
    return DataLoader(SAMPLES, 4, sampler=sampler)


def molecules(labels=None, **options):
    """Chains of carbon atoms, each of which has its number as its weight."""
    from chemprop import data  # which needs Lightning 2

    targets = numpy.array(labels or SAMPLES, dtype=float).reshape(-1, 1)
    points = [data.MoleculeDatapoint.from_smi("C" * (1 + n % 5), y=targets[n], weight=n) for n in SAMPLES]
    loader = data.build_dataloader(data.MoleculeDataset(points), 4, **options)
    loader.collate_fn = lambda batch: torch.tensor([int(datum.weight) for datum in batch])
    return loader


def chemprop_seeded():
    return molecules(seed=0)


def chemprop_class_balance():
    return molecules([int(sample % 4 == 0) for sample in SAMPLES], class_balance=True, seed=0)


if LIGHTNING >= (2, 0):
    case(wrong_samples, wrong_batches)(chemprop_seeded)
    case(wrong_samples, wrong_batches)(chemprop_class_balance)
