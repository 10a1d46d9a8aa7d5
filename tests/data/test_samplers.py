"""Together the ranks see what the user's sampler gives one device."""

import itertools
import os
import random

import numpy
import pytest
import pytorch_lightning as pl
import torch
from harness.jobs import SAMPLES, Custom, Job, assert_as_replay, combined, epochs_of, orders, rank, run, size
from harness.ranks import attempt, launch
from harness.releases import LIGHTNING
from torch.utils import data
from torch.utils.data import DataLoader


class InPlace(data.Sampler):
    def __init__(self):
        self.order = list(SAMPLES)

    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)

    def __len__(self):
        return len(self.order)


class Buckets(data.BatchSampler):
    """Of the kind that Lightning can build again around a sampler of its own."""

    def __iter__(self):
        return (sorted(batch) for batch in super().__iter__())


class OwnShare(data.BatchSampler):
    """It shards by itself, and ignores the sampler and the batch size that it is given."""

    def __iter__(self):
        return ([n, n + 2] for n in range(rank(), 16, 4))

    def __len__(self):
        return 4


def seed(number):
    torch.manual_seed(number)
    random.seed(number)
    numpy.random.seed(number)


def job_of(make_loader, epochs=1, seeds_differ=True, **trainer):
    class Loads(Job):
        def run(self):
            seed(rank() if seeds_differ else 0)
            self.make_trainer(max_epochs=epochs, **trainer).fit(self)

        def train_dataloader(self):
            return make_loader()

        def on_train_end(self):
            self.notes["random"] = [torch.rand(1).item(), random.random(), numpy.random.rand()]

    return Loads


def loader_of(sampler):
    return lambda: DataLoader(SAMPLES, batch_size=2, sampler=sampler())


PERMUTATIONS = {
    "weighted": lambda: data.WeightedRandomSampler([1.0] * 16, 16, replacement=False),
    "subset": lambda: data.SubsetRandomSampler(SAMPLES),
    "own generator": lambda: data.SubsetRandomSampler(SAMPLES, torch.Generator().manual_seed(7)),
    "numpy": lambda: Custom(lambda: numpy.random.permutation(16)),
    "in place": InPlace,
}


@pytest.mark.parametrize("name", PERMUTATIONS)
def test_ranks_with_different_seeds_share_a_new_draw_each_epoch(name):
    seen = orders(run(job_of(loader_of(PERMUTATIONS[name]), epochs=3)))
    assert [sorted(each) for each in seen] == [SAMPLES] * 3
    assert len(set(map(tuple, seen))) == 3


@pytest.mark.parametrize(
    "sampler",
    [
        lambda: data.SubsetRandomSampler(SAMPLES, torch.Generator().manual_seed(rank())),
        lambda: Custom(lambda: random.Random(os.urandom(8)).sample(SAMPLES, 16)),
    ],
)
def test_draws_that_still_differ_are_reported_with_the_remedy(sampler):
    (said,) = run(job_of(loader_of(sampler)), warns=True)[0]["said"]
    assert "[data-differs]" in said
    assert "give that generator one seed on every rank" in said


@pytest.mark.skipif(LIGHTNING < (1, 7), reason="stock refuses these samplers")
@pytest.mark.parametrize("name", ["weighted", "with replacement", "subset", "own generator", "numpy", "in place"])
def test_random_states_that_are_alike_end_as_on_stock(name):
    samplers = {**PERMUTATIONS, "with replacement": lambda: data.WeightedRandomSampler(range(1, 17), 12)}
    job = job_of(loader_of(samplers[name]), epochs=2, seeds_differ=False)
    assert [each["random"] for each in run(job)] == [each["random"] for each in run(job, mode="off")]


RIGHT_ON_STOCK = {
    "shuffled": ((1, 0), lambda: DataLoader(SAMPLES[:15], batch_size=2, shuffle=True)),
    "unshuffled": ((1, 0), lambda: DataLoader(SAMPLES, batch_size=2)),
    "weighted": ((1, 7), loader_of(lambda: data.WeightedRandomSampler(range(1, 17), 11))),
    "own batches": ((2, 0), lambda: DataLoader(SAMPLES, batch_sampler=Buckets(data.RandomSampler(SAMPLES), 2, False))),
    "distributed": ((1, 0, 4), loader_of(lambda: data.DistributedSampler(SAMPLES, seed=5))),
}


@pytest.mark.parametrize("name", RIGHT_ON_STOCK)
def test_a_loader_that_is_right_on_stock_keeps_its_order(name):
    first_release, make_loader = RIGHT_ON_STOCK[name]
    if first_release > LIGHTNING:
        pytest.skip("it is not right on stock")
    job = job_of(make_loader, epochs=2, seeds_differ=False)
    assert run(job) == run(job, mode="off")


def shuffled_by_a_seeded_generator():
    return DataLoader(SAMPLES, 2, shuffle=True, generator=torch.Generator().manual_seed(0))


def test_a_seeded_generator_keeps_stocks_order_on_ranks_whose_global_states_differ():
    job = job_of(shuffled_by_a_seeded_generator, epochs=2)
    assert run(job) == run(job, mode="off")


@pytest.mark.skipif(LIGHTNING < (1, 7), reason="stock refuses this sampler")
def test_no_sample_is_lost_if_seed_everything_differs_by_rank():
    def make_loader():
        pl.seed_everything(rank())
        return DataLoader(SAMPLES, 2, sampler=PERMUTATIONS["own generator"]())

    job = job_of(make_loader)
    assert sorted(orders(run(job, mode="off"))[0]) != SAMPLES
    assert sorted(orders(run(job))[0]) == SAMPLES


BATCHES = [[0, 1, 2], [3], [4, 5], [6, 7, 8, 9], [10], [11, 12]]


@pytest.mark.parametrize(
    ("batch_sampler", "right"),
    [
        (lambda: BATCHES, BATCHES),
        (lambda: BATCHES[:5], [*BATCHES[:5], BATCHES[0]]),
        (lambda: data.BatchSampler(range(13, 1, -1), 3, False), [[13, 12, 11], [10, 9, 8], [7, 6, 5], [4, 3, 2]]),
        (lambda: Buckets(range(7, -1, -1), 2, False), [[6, 7], [4, 5], [2, 3], [0, 1]]),
    ],
)
def test_whole_batches_are_dealt_in_their_order(batch_sampler, right):
    notes = run(job_of(lambda: DataLoader(SAMPLES, batch_sampler=batch_sampler())))
    assert [ids for step in epochs_of(notes)[0] for ids in step] == right
    assert_as_replay(Job, notes)


def batches_of(notes):
    return [ids for step in epochs_of(notes)[0] for ids in step]


@pytest.mark.parametrize(
    ("count", "drop_last", "right"),
    [
        (12, False, [[11, 10, 9], [8, 7, 6], [5, 4, 3], [2, 1, 0]]),
        (7, False, [[6, 5, 4], [3, 2, 1], [0], [6]]),
        (10, False, [[9, 8, 7], [6, 5, 4], [3, 2], [1, 0]]),
        (10, True, [[9, 8, 7], [6, 5, 4]]),
        (2, False, [[1], [0]]),
    ],
)
def test_each_step_covers_the_next_samples_and_the_last_round_is_split_evenly(count, drop_last, right):
    sampler = Custom(lambda: range(count - 1, -1, -1), count)
    assert batches_of(run(job_of(lambda: DataLoader(SAMPLES, 3, sampler=sampler, drop_last=drop_last)))) == right


@pytest.mark.parametrize(("enable", "last"), [("", [3, 1, 12]), ("exact_evaluation", [3, 1])])
def test_an_evaluation_goes_to_the_ranks_in_turn_as_on_stock(enable, last):
    class Validates(Job):
        def val_dataloader(self):
            return DataLoader(SAMPLES, 4, sampler=Custom(lambda: range(12, -1, -1), 13))

        def validation_step(self, ids, index):
            self.notes["validation"].append(ids.tolist())

    first, second = (each["validation"] for each in run(Validates, enable=enable))
    assert (first, second) == ([[12, 10, 8, 6], [4, 2, 0]], [[11, 9, 7, 5], last])


class Iterations(data.BatchSampler):
    def __len__(self):
        return 6

    def __iter__(self):
        samples = itertools.chain.from_iterable(itertools.repeat(self.sampler))
        return (list(itertools.islice(samples, self.batch_size)) for _ in range(len(self)))


@pytest.mark.skipif(LIGHTNING < (1, 3), reason="stock does not build a batch sampler again")
def test_a_batch_sampler_with_a_fixed_number_of_iterations_keeps_it():
    job = job_of(lambda: DataLoader(SAMPLES, batch_sampler=Iterations(data.SequentialSampler(SAMPLES), 2, False)))
    notes = run(job)
    assert (notes, len(notes[0]["steps"])) == (run(job, mode="off"), 6)


def test_one_that_ignores_its_sampler_is_dealt():
    class Ignoring(data.BatchSampler):
        def __len__(self):
            return 8

        def __iter__(self):
            return ([n, n + 8] for n in range(8))

    job = job_of(lambda: DataLoader(SAMPLES, batch_sampler=Ignoring(data.SequentialSampler(SAMPLES), 2, False)))
    assert batches_of(run(job)) == [[n, n + 8] for n in range(8)]


def with_attributes(holder, **attributes):
    vars(holder).update(attributes)
    return holder


@pytest.mark.parametrize(
    "attributes", [lambda: {"rank": rank(), "world_size": 2}, lambda: {"sampler": data.DistributedSampler(SAMPLES)}]
)
def test_a_sampler_that_only_looks_as_if_it_shards_is_dealt(attributes):
    job = job_of(loader_of(lambda: with_attributes(InPlace(), **attributes())))
    assert sorted(orders(run(job))[0]) == SAMPLES


def test_shards_that_overlap():
    def repeated_augmentation():
        return with_attributes(Custom(lambda: [n // 3 for n in SAMPLES][rank() :: 2], 8), rank=rank())

    assert sorted(orders(run(job_of(loader_of(repeated_augmentation))))[0]) == [n // 3 for n in SAMPLES]


class ByKey(data.Dataset):
    def __init__(self, keys):
        self.numbers = {key: number for number, key in enumerate(keys)}

    def __getitem__(self, key):
        return self.numbers[key]

    def __len__(self):
        return len(self.numbers)


@pytest.mark.parametrize("shards_itself", [False, True])
@pytest.mark.parametrize("make_key", [lambda n: 2**62 + n, "image-{}".format, lambda n: (n, 224)])
def test_an_index_is_any_key(make_key, shards_itself):
    keys = [make_key(n) for n in SAMPLES]

    def make_loader():
        shuffled = Custom(lambda: random.sample(keys, 16))
        return DataLoader(ByKey(keys), 2, sampler=Custom(lambda: keys[rank() :: 2], 8) if shards_itself else shuffled)

    assert sorted(orders(run(job_of(make_loader)))[0]) == SAMPLES


class OwnShard(Custom):
    def __init__(self):
        super().__init__(lambda: SAMPLES[self.rank :: self.num_replicas], 8)
        self.rank, self.num_replicas = rank(), size()


@pytest.mark.parametrize(
    "make_loader",
    [
        loader_of(OwnShard),
        loader_of(lambda: Custom(lambda: SAMPLES[rank() :: 2], 8)),
        loader_of(lambda: data.SubsetRandomSampler(SAMPLES[rank() :: 2])),
        lambda: DataLoader(SAMPLES, batch_sampler=[[n, n + 2] for n in range(rank(), 16, 4)]),
        lambda: DataLoader(
            SAMPLES, batch_sampler=data.BatchSampler(data.DistributedSampler(SAMPLES, shuffle=False), 2, False)
        ),
    ],
)
def test_a_sampler_that_shards_is_left_alone(make_loader):
    assert [sorted(orders([each])[0]) for each in run(job_of(make_loader))] == [SAMPLES[::2], SAMPLES[1::2]]


def test_nothing_is_dealt_if_lightning_may_not_shard():
    job = job_of(loader_of(lambda: Custom(lambda: SAMPLES[::-1])))
    job.shards = False
    assert [orders([each]) for each in run(job)] == [[SAMPLES[::-1]]] * 2


class Endless(data.Sampler):
    def __init__(self):
        pass

    def __iter__(self):
        while True:
            yield from torch.randperm(16).tolist()


def test_a_sampler_without_a_length():
    first, second = orders(run(job_of(loader_of(Endless), epochs=2, limit_train_batches=4)))
    assert sorted(first) == sorted(second) == SAMPLES
    assert first != second


def test_an_endless_sampler_that_is_its_own_iterator_is_started_once():
    class Counting:
        def __iter__(self):
            self.count = 0
            return self

        def __next__(self):
            self.count += 1
            return self.count - 1

    class Notes(job_of(lambda: DataLoader(range(2000), 100, sampler=Counting()), limit_train_batches=3)):
        def loss(self, ids):
            return super().loss(ids % 16)

    assert orders(run(Notes)) == [list(range(600))]


class Doubling(DataLoader):
    """Lightning cannot build it again, because it does not keep its argument."""

    def __init__(self, count):
        super().__init__(SAMPLES[:count], batch_size=2, sampler=range(count - 1, -1, -1))

    def __iter__(self):
        return (2 * batch for batch in super().__iter__())


class Repeating:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


class NeverStopping(DataLoader):
    """It keeps its workers by making one endless iterator in its constructor."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        object.__setattr__(self, "batch_sampler", Repeating(self.batch_sampler))
        self._endless = super().__iter__()

    def __len__(self):
        return len(self.batch_sampler.sampler)

    def __iter__(self):
        return itertools.islice(self._endless, len(self))


def test_a_subclass_that_cannot_be_built_again():
    assert orders(run(job_of(lambda: Doubling(8)))) == [[14, 12, 10, 8, 6, 4, 2, 0]]


@pytest.mark.skipif(LIGHTNING >= (1, 2), reason="Lightning mistakes its batch sampler for one that it can build")
def test_a_subclass_that_iterates_in_its_constructor():
    assert sorted(orders(run(job_of(lambda: NeverStopping(SAMPLES, 2, sampler=InPlace()))))[0]) == SAMPLES


def test_persistent_workers_and_reloading():
    reload = (
        {"reload_dataloaders_every_n_epochs": 1} if LIGHTNING >= (1, 4) else {"reload_dataloaders_every_epoch": True}
    )
    for options in ({}, reload):
        job = job_of(
            lambda: DataLoader(SAMPLES, 2, sampler=InPlace(), num_workers=1, persistent_workers=True), 2, **options
        )
        first, second = orders(run(job))
        assert sorted(first) == sorted(second) == SAMPLES
        assert first != second


def test_rank_zero_has_a_look_at_its_loader():
    class Looks(job_of(loader_of(PERMUTATIONS["weighted"]), epochs=3)):
        def on_train_epoch_start(self):
            loader = self.trainer.train_dataloader
            if rank() == 0 and self.current_epoch == 1:
                next(iter(getattr(loader, "loaders", loader)))

    assert [sorted(each) for each in orders(run(Looks))] == [SAMPLES] * 3


@pytest.mark.skipif(LIGHTNING < (1, 2), reason="it has no CombinedLoader")
@pytest.mark.parametrize(("mode", "steps"), [("min_size", 2), ("max_size_cycle", 4)])
def test_a_combined_loader(mode, steps):
    def make_loader():
        return combined({"long": DataLoader(SAMPLES, 2, sampler=InPlace()), "short": DataLoader(SAMPLES[:8], 2)}, mode)

    class Both(job_of(make_loader)):
        def training_step(self, batch, index):
            self.notes["short"] += batch["short"].tolist()
            return super().training_step(batch["long"], index)

    notes = run(Both)
    assert len(set(orders(notes)[0])) == len(orders(notes)[0]) == 4 * steps
    assert sorted(notes[0]["short"] + notes[1]["short"]) == sorted(SAMPLES[:8] * (steps // 2))


def test_validation_test_and_prediction():
    class Evaluates(Job):
        def val_dataloader(self):
            seed(rank())
            return DataLoader(SAMPLES, 2, sampler=data.SubsetRandomSampler(SAMPLES[4:]))

        test_dataloader = predict_dataloader = val_dataloader

        def validation_step(self, ids, index):
            self.notes["validation"] += ids.tolist()

        def test_step(self, ids, index):
            self.notes["test"] += ids.tolist()

        def forward(self, ids):
            self.notes["prediction"] += ids.tolist()

        def run(self):
            super().run()
            self.make_trainer().test(self, verbose=False)
            if LIGHTNING >= (1, 3):
                self.make_trainer().predict(self)

    first, second = run(Evaluates)
    for stage in ["validation", "test", "prediction"][: 3 if LIGHTNING >= (1, 3) else 2]:
        assert sorted(first[stage] + second[stage]) == SAMPLES[4:], stage


@pytest.mark.skipif(LIGHTNING < (1, 6), reason="it has no estimated_stepping_batches")
def test_a_loader_that_is_made_before_the_fit_begins():
    class Counts(job_of(loader_of(lambda: data.WeightedRandomSampler([1.0] * 16, 12, replacement=False)))):
        def configure_optimizers(self):
            self.notes["estimate"] = self.trainer.estimated_stepping_batches
            return super().configure_optimizers()

    notes = run(Counts)
    assert [each["estimate"] for each in notes] == [3, 3]
    assert len(set(orders(notes)[0])) == 12


def test_ranks_with_data_of_their_own_size_keep_their_own_draws():
    def make_loader():
        samples = SAMPLES[: 16 - 8 * rank()]
        return DataLoader(samples, sampler=data.WeightedRandomSampler([1.0] * len(samples), 8, replacement=False))

    notes = run(job_of(make_loader), warns=True)
    assert "[data-differs]" in notes[0]["said"][0]
    first, second = (orders([each])[0] for each in notes)
    assert len(first) == len(second) == 4
    assert max(second) < 8


def _generated(number):
    dice = random.Random(number)
    samples, batch_size, drop_last = list(range(dice.randint(16, 60))), dice.randint(1, 4), dice.random() < 0.4
    subset, count = dice.sample(samples, dice.randint(16, len(samples))), dice.randint(16, 70)
    makers = [
        lambda generator: data.WeightedRandomSampler([n % 3 for n in samples], count, generator=generator),
        lambda generator: data.SubsetRandomSampler(subset, generator),
        lambda generator: data.RandomSampler(samples, True, count, generator),
        lambda generator: Custom(lambda: subset, len(subset)),
    ]
    make, has_own_batches, workers = dice.choice(makers), dice.random() < 0.4, dice.choice([0, 0, 1, 2])

    def make_loader(seed, batch_size=batch_size):
        sampler = make(torch.Generator().manual_seed(seed))
        if has_own_batches:
            return DataLoader(
                samples, batch_sampler=data.BatchSampler(sampler, batch_size, drop_last), num_workers=workers
            )
        return DataLoader(samples, batch_size, sampler=sampler, drop_last=drop_last, num_workers=workers)

    return make_loader, dice.randint(2, 4), batch_size, drop_last


@pytest.mark.parametrize("number", range(*map(int, os.environ.get("GENERATED_LOADERS", "0:8").split(":"))))
@pytest.mark.slow
def test_a_generated_loader_against_one_device(number):
    make_loader, count, batch_size, drop_last = _generated(number)
    seen = sorted(orders(run(job_of(lambda: make_loader(0)), count))[0])
    one_device = job_of(lambda: make_loader(0, batch_size=1))
    one_device.shards = False
    (drawn,), is_by_batch = orders(run(one_device, 1, mode="off")), make_loader(0).batch_size is None
    if is_by_batch:
        batches = list(data.BatchSampler(drawn, batch_size, drop_last))
        assert seen == sorted(itertools.chain(*batches, *batches[: -len(batches) % count]))
        return
    share = -(-len(drawn) // count)
    assert len(seen) == count * (share - share % batch_size * drop_last)
    extra, missing = (sum(max(a.count(n) - b.count(n), 0) for n in set(a)) for a, b in ((seen, drawn), (drawn, seen)))
    assert set(seen) <= set(drawn)
    assert extra <= -len(drawn) % count
    assert missing <= count * (share % batch_size) * drop_last


@pytest.mark.skipif((1, 7) <= LIGHTNING < (2, 0, 3), reason="stock makes a list of all of it")
def test_a_sampler_that_is_as_good_as_endless():
    job = job_of(loader_of(lambda: data.RandomSampler(SAMPLES, True, int(1e10))), max_steps=10)
    assert len(orders(run(job, timeout=20))[0]) == 40


@pytest.mark.skipif(LIGHTNING < (1, 2), reason="it has no CombinedLoader")
def test_classes_of_the_users_that_are_named_like_lightnings():
    class CombinedLoaders:
        def __init__(self):
            self.loaders = [DataLoader(SAMPLES[rank() :: 2], 2)]

        def __iter__(self):
            return iter(self.loaders[0])

        def __len__(self):
            return 4

    callbacks = [type(name, (pl.Callback,), {})() for name in ("EpochTimer", "PeriodicModelCheckpoint")]
    job = job_of(CombinedLoaders, max_steps=4, callbacks=callbacks)
    assert run(job) == run(job, mode="off")


@pytest.mark.skipif(LIGHTNING < (1, 6), reason="it has no estimated_stepping_batches")
def test_a_batch_sampler_that_shards_by_itself_and_is_made_before_the_fit_begins():
    class Counts(
        job_of(lambda: DataLoader(SAMPLES, batch_sampler=OwnShare(data.SequentialSampler(SAMPLES), 2, False)))
    ):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == 4
            return super().configure_optimizers()

    assert sorted(orders(run(Counts))[0]) == SAMPLES


def test_a_subset_that_holds_the_rank_and_does_not_use_it_is_dealt():
    job = job_of(loader_of(lambda: with_attributes(Custom(lambda: SAMPLES[:8], 8), rank=rank())))
    assert sorted(orders(run(job))[0]) == SAMPLES[:8]


def test_a_subclass_that_repeats_its_batch_sampler_and_takes_its_length():
    class StartsLate(NeverStopping):
        def __init__(self):
            DataLoader.__init__(self, SAMPLES, 2, sampler=InPlace())
            object.__setattr__(self, "batch_sampler", Repeating(self.batch_sampler))
            self._endless = None

        def __iter__(self):
            if self._endless is None:
                self._endless = DataLoader.__iter__(self)
            return (next(self._endless) for _ in range(len(self)))

    assert [sorted(each) for each in orders(run(job_of(StartsLate, epochs=2)))] == [SAMPLES] * 2


def test_a_sampler_that_moves_on_with_each_pass_skips_none():
    class MovesOn(data.Sampler):
        def __init__(self):
            self.passes = 0

        def __iter__(self):
            self.passes += 1
            start = 4 * (self.passes - 1)
            return iter(SAMPLES[start : start + 4])

        def __len__(self):
            return 4

    assert orders(run(job_of(loader_of(MovesOn), epochs=2))) == [SAMPLES[:4], SAMPLES[4:8]]


@pytest.mark.skipif(LIGHTNING < (1, 3), reason="stock does not build a batch sampler again")
def test_a_loader_that_saves_its_position_is_not_drawn_ahead():
    class Resumable(DataLoader):
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            pass

    def last_error(**settings):
        job = job_of(lambda: Resumable(SAMPLES, batch_sampler=[[n, n + 1] for n in SAMPLES[::2]]))
        return attempt(lambda: job().run(), **settings)[0].error.splitlines()[-1:]

    assert last_error() == last_error(mode="off") != []


class Counted(data.Sampler):
    def __init__(self, count):
        self.count, self.passes = count, 0

    def __iter__(self):
        self.passes += 1
        return iter(random.sample(range(self.count), self.count))

    def __len__(self):
        return self.count


def shapes_and_repeats(batches_of_ranks):
    samples = [sample for batches in batches_of_ranks for batch in batches for sample in batch]
    return [list(map(len, batches)) for batches in batches_of_ranks], len(samples) - len(set(samples))


@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.slow
def test_any_sampler_has_the_shapes_and_repeats_of_a_distributed_sampler_and_one_pass_an_epoch(ranks):
    dice = random.Random(ranks)
    # With `drop_last`, each rank has at least one batch, since Lightning refuses an empty loader.
    cases = [(dice.randint(ranks * size, 60), size, dice.random() < 0.5) for size in dice.choices(range(1, 7), k=12)]

    def fit(count, batch_size, drop_last):
        sampler = Counted(count)
        job = job_of(lambda: DataLoader(range(count), batch_size, sampler=sampler, drop_last=drop_last), epochs=2)()
        job.run()
        return [[ids for when, ids in job.notes["steps"] if when == epoch] for epoch in (0, 1)], sampler.passes

    of_ranks = [each.value for each in launch(lambda: [fit(*case) for case in cases], ranks)]
    for (count, batch_size, drop_last), *results in zip(cases, *of_ranks):
        shards = [data.DistributedSampler(range(count), ranks, number, shuffle=False) for number in range(ranks)]
        shapes, repeats = shapes_and_repeats([list(data.BatchSampler(each, batch_size, drop_last)) for each in shards])
        for epoch in (0, 1):
            assert shapes_and_repeats([epochs[epoch] for epochs, _ in results]) == (shapes, repeats)
        assert [passes for _, passes in results] == [2] * ranks


def test_shards_that_are_equal_cannot_be_told_from_one_order_and_get_a_warning():
    def same_on_both():
        return with_attributes(Custom(lambda: SAMPLES[:8], 8), rank=rank(), num_replicas=2)

    (said,) = run(job_of(loader_of(same_on_both)), warns=True)[0]["said"]
    assert "Custom looks as if it shards by itself" in said


def test_a_sampler_without_a_length_that_is_its_own_iterator_and_shards_by_itself():
    class Cuts:
        def __iter__(self):
            self.rest = SAMPLES[rank() :: 2]
            return self

        def __next__(self):
            if not self.rest:
                raise StopIteration
            return self.rest.pop()

    class NoLength(data.Dataset):
        def __getitem__(self, index):
            return index

    notes = run(job_of(lambda: DataLoader(NoLength(), 2, sampler=Cuts()), epochs=2))
    assert [sorted(each) for each in orders(notes)] == [SAMPLES] * 2


def test_a_batch_sampler_that_draws_as_it_yields_while_workers_read_ahead():
    class Episodes(data.Sampler):
        def __init__(self):
            pass

        def __iter__(self):
            return (numpy.random.choice(1000, 2).tolist() for _ in range(len(self)))

        def __len__(self):
            return 16

    first, second = run(job_of(lambda: DataLoader(range(1000), batch_sampler=Episodes(), num_workers=1)))
    batches = [tuple(ids) for each in (first, second) for _, ids in each["steps"]]
    assert len(set(batches)) == len(batches) == 16


@pytest.mark.skipif(LIGHTNING < (1, 7), reason="it builds no batch sampler again")
def test_a_batch_sampler_that_shards_by_itself_and_has_short_batches():
    job = job_of(lambda: DataLoader(SAMPLES, batch_sampler=OwnShare(data.SequentialSampler(SAMPLES), 3, False)))
    notes = run(job)
    assert sorted(orders(notes)[0]) == SAMPLES
    assert notes == run(job, mode="off")


@pytest.mark.parametrize(
    ("kind", "is_in_place"), [(list, False), (list, True), (numpy.array, True), (torch.tensor, True)]
)
def test_indices_that_a_hook_puts_in_before_the_first_epoch(kind, is_in_place):
    class Mined(InPlace):
        def __iter__(self):
            return map(int, self.order)

    class Mines(Job):
        def train_dataloader(self):
            self.sampler = Mined()
            self.sampler.order = kind([0, 1, 2, 3])
            return DataLoader(SAMPLES, 2, sampler=self.sampler)

        def on_train_epoch_start(self):
            if is_in_place:
                self.sampler.order[:] = kind([12, 13, 14, 15])
            else:
                self.sampler.order = kind([12, 13, 14, 15])

    assert sorted(orders(run(Mines))[0]) == [12, 13, 14, 15]


def test_a_batch_sampler_with_an_unseeded_generator_and_no_batch_size_is_named():
    class ByTokens(data.Sampler):
        def __init__(self):
            self.generator = numpy.random.default_rng(rank())  # as different as unseeded ones

        def __iter__(self):
            return iter(self.generator.permutation(16).reshape(4, 4).tolist())

        def __len__(self):
            return 4

    (said,) = run(job_of(lambda: DataLoader(SAMPLES, batch_sampler=ByTokens())), warns=True)[0]["said"]
    assert "ByTokens gives the ranks different batches" in said and "give its generator one seed" in said
