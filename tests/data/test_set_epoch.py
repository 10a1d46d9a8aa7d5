"""A sampler whose order would repeat hears the epoch, unless someone else tells it."""

import pytest
from harness.jobs import SAMPLES, Job, checkpoints, orders, rank, run
from harness.releases import LIGHTNING
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler


def turned(epoch):
    return SAMPLES[epoch:] + SAMPLES[:epoch]


class Listening:
    def __init__(self, heard):
        self.heard, self.epoch = heard, 0

    def set_epoch(self, epoch):
        self.heard.append(epoch)
        self.epoch = epoch

    def __iter__(self):
        return iter(turned(self.epoch))

    def __len__(self):
        return len(SAMPLES)


class ListeningBatches(Listening):
    def __iter__(self):
        return ([each] for each in turned(self.epoch))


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
    notes = run(Listens)
    assert [each["heard"] for each in notes] in ([[1, 2]] * 2, [[0, 1, 2]] * 2)  # the first is Lightning's to tell
    assert orders(notes if shards else notes[:1]) == [turned(epoch) for epoch in range(3)]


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
@pytest.mark.slow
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


class Slotted:
    __slots__ = ("epoch",)
    __len__, __iter__ = Listening.__len__, ListeningBatches.__iter__

    def __init__(self, _):
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch


class ItsOwnSampler(ListeningBatches):
    def __init__(self, heard):
        super().__init__(heard)
        self.sampler = self


class Resuming(ListeningBatches):
    """Its state was loaded in the middle of epoch 0, and `set_epoch` would start that anew."""

    start = 10

    def set_epoch(self, epoch):
        self.epoch, self.start = epoch, 0

    def __iter__(self):
        start, self.start = self.start, 0
        return ([each] for each in turned(self.epoch)[start:])


class Advancing(ListeningBatches):
    def __iter__(self):
        self.epoch += 3
        return super().__iter__()


def orders_with(make_sampler, hooks=(), **options):
    class Own(Job):
        epochs, shards = 3, False

        def options(self):
            return options

        def train_dataloader(self):
            self.batches = make_sampler(self)
            return DataLoader(SAMPLES, batch_sampler=self.batches)

    return orders(run(type("Own", (Own,), dict(hooks)))[:1])


@pytest.mark.parametrize("kind", [Slotted, ItsOwnSampler])
def test_a_sampler_with_slots_or_that_refers_to_itself(kind):
    assert orders_with(lambda job: kind([])) == [turned(epoch) for epoch in range(3)]


@pytest.mark.skipif(not (LIGHTNING >= (2, 0) or (1, 4) <= LIGHTNING < (1, 6, 5)), reason="Lightning tells this one")
class TestWhatLightningDoesNotTell:
    def test_an_epoch_that_is_set_where_the_loader_is_made(self):
        def make(job):
            sampler = ListeningBatches([])
            sampler.set_epoch(5 + job.current_epoch)
            return sampler

        assert orders_with(make, reload_dataloaders_every_n_epochs=1) == [turned(5), turned(6), turned(7)]

    def test_an_epoch_that_a_hook_keeps_at_zero(self):
        hooks = {"on_train_epoch_start": lambda job: job.batches.set_epoch(0)}
        assert orders_with(lambda job: ListeningBatches([]), hooks) == [SAMPLES] * 3

    def test_a_sampler_that_is_resuming(self):
        assert orders_with(lambda job: Resuming([])) == [SAMPLES[10:], turned(1), turned(2)]

    def test_a_sampler_that_moves_on_by_itself(self):
        seen = orders_with(lambda job: Advancing([]))
        assert seen == [turned(seen[0][0] + 3 * epoch) for epoch in range(3)]
