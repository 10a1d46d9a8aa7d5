"""Each library's loader is as on stock, or nearer to one device. One device is a plain loop, without Lightning."""

import functools
from typing import NamedTuple

import pytest
from cases import CASES
from harness.jobs import Job, apart, rank
from harness.releases import LIGHTNING
from runs import batches_of, has_raised, on_stock_and_with_package, seed
from torch.utils.data import BatchSampler

EPOCHS = 3


class Setting(NamedTuple):
    ranks: int
    lightning_shards: bool
    seeds_differ: bool


SETTINGS = {
    "one seed": Setting(2, lightning_shards=True, seeds_differ=False),
    "own seeds": Setting(3, lightning_shards=True, seeds_differ=True),
    "sharding off": Setting(2, lightning_shards=False, seeds_differ=False),
}


@functools.lru_cache(maxsize=None)
def on_one_device(name):
    def loop():
        seed(0)
        loader, epochs = CASES[name].make_loader(), []
        for epoch in range(EPOCHS):
            if hasattr(getattr(loader, "sampler", None), "set_epoch"):
                loader.sampler.set_epoch(epoch)
            epochs.append([batch.tolist() for batch in loader])
        return epochs

    return apart(loop)


# Where the ranks share a random state of the package's, one device is what rank 0's sampler has really yielded.
DRAWS_FROM_GLOBAL_STATE = (
    *("metric_learning_m_per_class", "metric_learning_hierarchical", "transformers_length_grouped"),
    *("torchvision_random_clips", "catalyst_balance_class", "catalyst_dynamic_balance_class", "catalyst_mini_epoch"),
)
# With a seed for each rank, on three ranks. These cannot be put right, so they are named.
WARNINGS = {
    "metric_learning_fixed_triplets": "[data-differs]",  # its constructor draws
    "catalyst_batch_balance_class": "[data-differs]",
    **dict.fromkeys(
        ["timm_repeat_aug", "timm_create_loader"], "looks as if it shards"
    ),  # three repeats, so equal shards
}
if LIGHTNING < (2, 0):  # later it is refused, as on stock
    WARNINGS["torchdata_m_per_class"] = "[data-differs]"  # the loader's constructor draws, which shuffles in place


def record_draws(loader, draws):
    has_own_batches = loader.batch_size is None
    kind = type(loader.batch_sampler if has_own_batches else loader.sampler)
    iterate = kind.__iter__

    def recording(sampler):
        items = list(iterate(sampler))
        batches = items if has_own_batches else BatchSampler(items, loader.batch_size, loader.drop_last)
        draws.append([list(map(int, batch)) for batch in batches])
        yield from items

    kind.__iter__ = recording


def job_of(name, setting):
    class Loads(Job):
        epochs, shards = EPOCHS, setting.lightning_shards

        def train_dataloader(self):
            seed(rank() if setting.seeds_differ else 0)
            loader = CASES[name].make_loader()
            if name in DRAWS_FROM_GLOBAL_STATE:
                record_draws(loader, self.notes["draws"])
            return loader

    return Loads


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", CASES)
def test_as_on_stock_or_nearer_to_one_device(name, setting, record_property):
    case, setting = CASES[name], SETTINGS[setting]

    def distances(notes):
        one_device = notes[0].get("draws") or on_one_device(name)
        return {measure.__name__: measure(batches_of(notes), one_device) for measure in case.measures}

    job, warning = job_of(name, setting), WARNINGS.get(name) if setting.seeds_differ else None
    stock, ours = on_stock_and_with_package(job, setting.ranks, distances, record_property, warning=warning)
    if warning:
        return
    if has_raised(ours):
        assert case.cannot_be_dealt and setting.lightning_shards and ours == stock
        return
    if setting.lightning_shards or case.shards_itself:
        assert not any(distances(ours).values())
    if not has_raised(stock) and ours != stock:
        assert distances(ours) != distances(stock)
        assert all(distances(ours)[each] <= far for each, far in distances(stock).items())
