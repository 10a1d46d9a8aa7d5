"""Every sampler hears each epoch once, unless someone else tells it."""

import pytest
from harness.jobs import SAMPLES, Job, checkpoints, orders, rank, run
from harness.releases import LIGHTNING
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler


class Listening:
    def __init__(self, heard):
        self.heard = heard

    def set_epoch(self, epoch):
        self.heard.append(epoch)

    def __iter__(self):
        return iter(SAMPLES)

    def __len__(self):
        return len(SAMPLES)


class ListeningBatches(Listening):
    def __iter__(self):
        return ([each] for each in SAMPLES)


class Passing(BatchSampler):
    def set_epoch(self, epoch):
        self.sampler.set_epoch(epoch)


LOADERS = {
    "sampler": lambda heard: DataLoader(SAMPLES, 4, sampler=Listening(heard)),
    "batch sampler": lambda heard: DataLoader(SAMPLES, batch_sampler=ListeningBatches(heard)),
    "inside a batch sampler": lambda heard: DataLoader(SAMPLES, batch_sampler=BatchSampler(Listening(heard), 4, False)),
    "in a dict": lambda heard: {"only": DataLoader(SAMPLES, 4, sampler=Listening(heard))},
}


@pytest.mark.parametrize("shards", [True, False])
@pytest.mark.parametrize("name", LOADERS)
def test_a_sampler_hears_each_epoch_once(name, shards):
    if name == "in a dict" and LIGHTNING < (1, 2):
        pytest.skip("it takes one loader")

    class Listens(Job):
        epochs = 3

        def train_dataloader(self):
            return LOADERS[name](self.notes["heard"])

        def training_step(self, batch, index):
            return super().training_step(batch["only"] if name == "in a dict" else batch, index)

    Listens.shards = shards
    assert [each["heard"] for each in run(Listens)] == [[0, 1, 2]] * 2


class OwnShards(Job):
    epochs, shards = 3, False

    def train_dataloader(self):
        self.sampler = DistributedSampler(SAMPLES)
        return DataLoader(SAMPLES, batch_sampler=Passing(self.sampler, 2, False))


@pytest.mark.skipif(LIGHTNING >= (1, 6, 5), reason="Lightning tells this one itself")
def test_an_epoch_that_the_user_sets_is_left():
    class SetsItself(OwnShards):
        def on_train_epoch_end(self, outputs=None):
            self.sampler.set_epoch(100 + self.current_epoch)

    assert run(SetsItself) == run(SetsItself, mode="off")


def test_a_second_fit_starts_at_its_own_first_epoch():
    class Twice(OwnShards):
        def train_dataloader(self):
            return self.loader

        def run(self):
            self.loader = super().train_dataloader()
            super().run()
            self.notes["first"] = self.notes.pop("steps")
            super().run()

    notes = run(Twice)
    assert notes[0]["first"] == notes[0]["steps"]
    assert len(set(map(tuple, orders(notes)))) == 3


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("saves_in_last_step", [False, True])
def test_a_resumed_fit_goes_on_with_the_order_of_an_unbroken_one(workers, saves_in_last_step):
    if saves_in_last_step and LIGHTNING < (2, 5):
        pytest.skip("Lightning repeats or splits that epoch")

    class Unbroken(Job):
        epochs = 4

        def train_dataloader(self):
            return DataLoader(SAMPLES, sampler=DistributedSampler(SAMPLES, 2, rank()), num_workers=workers)

    class Resumed(Unbroken):
        def run(self):
            saving = checkpoints(every_n_train_steps=8) if saves_in_last_step else checkpoints()
            self.make_trainer(max_epochs=2, callbacks=[saving]).fit(self)
            self.resume()

    assert orders(run(Resumed)) == orders(run(Unbroken, mode="off"))


@pytest.mark.parametrize("takes_more", [False, True])
def test_a_sampler_that_the_users_hook_tells_hears_only_that(takes_more):
    class WithSeed(ListeningBatches):
        def set_epoch(self, epoch, seed):
            self.heard.append(epoch)

    class Tells(Job):
        epochs, shards = 2, False

        def train_dataloader(self):
            self.batches = (WithSeed if takes_more else ListeningBatches)(self.notes["heard"])
            return DataLoader(SAMPLES, batch_sampler=self.batches)

        def on_train_epoch_start(self):
            self.batches.set_epoch(10 + self.current_epoch, *[0] * takes_more)

    if (1, 6, 5) <= LIGHTNING < (2, 0):
        pytest.skip("Lightning tells this one itself")
    assert [each["heard"] for each in run(Tells)] == [[10, 11]] * 2
