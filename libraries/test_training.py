"""Each library's loader is as on stock, or nearer to one device. One device is a plain loop, without Lightning."""

import functools
from typing import NamedTuple

import pytest
from cases import CASES
from harness.jobs import Job, apart, rank
from runs import batches_of, has_raised, on_stock_and_with_package, seed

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


def job_of(case, setting):
    class Loads(Job):
        epochs, shards = EPOCHS, setting.lightning_shards

        def train_dataloader(self):
            seed(rank() if setting.seeds_differ else 0)
            return case.make_loader()

    return Loads


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", CASES)
def test_as_on_stock_or_nearer_to_one_device(name, setting, record_property):
    case, setting = CASES[name], SETTINGS[setting]

    def distances(notes):
        return {measure.__name__: measure(batches_of(notes), on_one_device(name)) for measure in case.measures}

    stock, ours = on_stock_and_with_package(job_of(case, setting), setting.ranks, distances, record_property)
    if has_raised(ours):
        assert case.cannot_be_dealt and setting.lightning_shards and ours == stock
        return
    if setting.lightning_shards or case.shards_itself:
        assert not any(distances(ours).values())
    if not has_raised(stock) and ours != stock:
        assert distances(ours) != distances(stock)
        assert all(distances(ours)[each] <= far for each, far in distances(stock).items())
