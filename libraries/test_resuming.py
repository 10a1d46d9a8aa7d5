"""torchdata's loader resumes in the middle of an epoch. The reference is the same job, never interrupted."""

import functools

import pytest
from cases import CASES
from harness.jobs import Job, checkpoints, run
from harness.releases import LIGHTNING
from measures import wrong_batches, wrong_samples
from runs import batches_of, has_raised, on_stock_and_with_package, seed

pytestmark = pytest.mark.skipif(LIGHTNING < (2, 2), reason="it saves no loader's state")
EPOCHS, BATCHES_OF_A_RANK = 3, 6


def job_of(name, lightning_shards, interrupted_at):
    class Resumes(Job):
        epochs, shards = EPOCHS, lightning_shards

        def run(self):
            if interrupted_at is None:
                return super().run()
            self.make_trainer(max_steps=interrupted_at, callbacks=[checkpoints(every_n_train_steps=1)]).fit(self)
            return self.resume()

        def train_dataloader(self):
            seed(0)
            return CASES[name].make_loader()

    return Resumes


@functools.lru_cache(maxsize=None)
def unbroken_run(name, lightning_shards):
    return batches_of(run(job_of(name, lightning_shards, None)))


@pytest.mark.parametrize("interrupted_at", [2, BATCHES_OF_A_RANK + 2])
@pytest.mark.parametrize("lightning_shards", [True, False])
@pytest.mark.parametrize("name", ["torchdata_distributed", "torchdata_shuffled"])
def test_a_resumed_job_sees_what_an_unbroken_one_does(name, lightning_shards, interrupted_at, record_property):
    def distances(notes):
        unbroken = unbroken_run(name, lightning_shards)
        return {each.__name__: each(batches_of(notes), unbroken) for each in (wrong_samples, wrong_batches)}

    job = job_of(name, lightning_shards, interrupted_at)
    stock, ours = on_stock_and_with_package(job, 2, distances, record_property)
    assert ours == stock
    if has_raised(ours):
        assert CASES[name].cannot_be_dealt and lightning_shards
    else:
        assert not any(distances(ours).values())
