"""Each finding of the audit and the guard, and their silence on sound jobs."""

import contextlib
import io
import os
import random
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from harness.jobs import SAMPLES, Job, Stream, features, rank
from harness.ranks import launch, switch
from harness.releases import LIGHTNING, TORCH, quiet
from harness.verdicts import Sound, observe
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from lightning_ddp_patches.patching.settings import read_settings


def test_a_clean_audit_says_what_it_checked():
    outcome = observe(Sound)
    assert "audit found nothing in 8 optimizer steps, on 2 ranks." in outcome.printed
    assert (list(outcome.run["not_checked"]), outcome.run["would_change"]) == (["would-change"], [])
    assert len(outcome.run["checked"]) == 10
    assert not outcome.codes and not outcome.warnings and not outcome.raised


def test_and_what_it_could_not():
    checked, unchecked = observe(Job).printed.split("Could not check: ")
    assert "the weights" in checked
    assert "the order of the epochs" in unchecked


def test_an_audit_on_one_device_or_of_a_crash_does_not_pass_for_clean():
    class Alone(Job):
        def make_trainer(self):
            return pl.Trainer(
                max_epochs=1, **quiet(), **({"accelerator": "cpu", "devices": 1} if LIGHTNING >= (1, 6) else {})
            )

    class Crashes(Job):
        def training_step(self, ids, index):
            return super().training_step(ids, index) * (1 / (index - 2))

    assert "Could not check: anything, because it runs on one device" in observe(Alone, count=1).printed
    printed = observe(Crashes).printed
    assert "audit is not complete, and has no finding in 2 optimizer steps" in printed
    assert "It is not known whether LIGHTNING_DDP_PATCHES=on would change or repair this job" in printed
    assert "cut short: it raised ZeroDivisionError" in printed


class Codebook(Job):
    def __init__(self):
        super().__init__()
        self.codebook = torch.nn.Parameter(torch.zeros(3), requires_grad=False)

    def loss(self, ids):
        self.codebook.data.lerp_(features(ids).mean(0), 0.1)
        return super().loss(ids)


class ActNorm(Job):
    def training_step(self, ids, index):
        if index == 0:
            self.net[0].bias.data.fill_(-ids.float().mean())
        return super().training_step(ids, index)


@pytest.mark.parametrize("mode", ["audit", "strict", "on"])
@pytest.mark.parametrize(
    ("job", "words"),
    [(Codebook, "No optimizer trains codebook"), (ActNorm, "differed before the first optimizer step in net.0.bias.")],
)
def test_weights_differ(job, words, mode):
    outcome = observe(job, mode)
    assert outcome.codes == ["weights-differ"]
    assert words in (outcome.warnings[0] if mode == "on" else outcome.raised)
    assert ("audit found 1 problem in" in outcome.printed) == (mode == "audit")


@pytest.mark.skipif(TORCH >= (1, 11), reason="its DDP looks for the buffers anew in each forward")
@pytest.mark.parametrize("mode", ["audit", "on"])
def test_a_buffer_that_rank_zero_registers_again(mode):
    class Rescales(Job):
        def __init__(self):
            super().__init__()
            self.register_buffer("scale", torch.ones(()))

        def on_train_batch_start(self, *_):
            if rank() == 0 and not self.notes["steps"]:
                del self.scale
                self.register_buffer("scale", torch.tensor(5.0))

    outcome = observe(Rescales, mode)
    assert (outcome.codes, outcome.raised) == (["buffers-differ"], "")
    assert "rank 0 differs from rank 1 in scale." in outcome.finding("buffers-differ")


class Plateau(Job):
    epochs = 4

    def val_dataloader(self):
        return DataLoader(SAMPLES[:2])

    def validation_step(self, ids, index):
        self.log("loss", torch.tensor(5.0 - self.current_epoch * rank()))

    def on_train_start(self):
        self.plateau = ReduceLROnPlateau(self.trainer.optimizers[0], factor=0.5, patience=0)

    def on_train_batch_end(self, outputs, batch, index, *_):
        if index == 3:
            self.plateau.step(5.0 - self.current_epoch * rank())


def test_the_audit_goes_from_the_monitor_through_the_rates_to_the_weights():
    outcome = observe(Plateau)
    assert outcome.codes == ["monitor-differs", "rates-differ", "weights-differ"]
    assert "ranges from 4 to 5" in outcome.finding("monitor-differs")
    assert "lr of group 0 of optimizer 0 is 0.025 on rank 0 and 0.05 on rank 1" in outcome.finding("rates-differ")
    assert "monitored_values" in outcome.finding("rates-differ")
    assert f"Wrong: {', '.join(outcome.codes)}." in outcome.printed


def test_the_guard_names_the_rates_at_the_end_of_the_epoch_and_before_the_weights():
    rates, weights = observe(Plateau, "on", skip="monitored_values").warnings
    assert "[rates-differ]" in rates and "at the end of epoch 1, after step 8 " in rates
    assert "[weights-differ]" in weights and "see rates-differ" in weights


@pytest.mark.skipif((1, 3) <= LIGHTNING < (1, 7), reason="these releases reduce every epoch value")
def test_a_callback_that_follows_its_ranks_own_value():
    class Stops(Plateau):
        on_train_batch_end = Job.on_train_batch_end

        def options(self):
            return {"callbacks": [pl.callbacks.EarlyStopping("loss", mode="min", patience=9)]}

    assert "EarlyStopping follows 'loss', which ranges from 4 to 5" in observe(Stops).finding("monitor-differs")


def streaming(samples, own_data=False):
    class Streams(Job):
        def train_dataloader(self):
            return DataLoader(Stream(samples()), batch_size=2)

        def training_step(self, ids, index):
            return super().training_step(ids + rank() * own_data, index)

    return Streams


@pytest.mark.parametrize("mode", ["audit", "on"])
@pytest.mark.parametrize("samples", [SAMPLES, SAMPLES[::-1]])
def test_a_stream_that_is_not_sharded(samples, mode):
    outcome = observe(streaming(lambda: samples), mode)
    assert (outcome.codes, outcome.raised) == (["same-batches"], "")
    assert "rank 0, rank 1 had the same first" in outcome.warnings[0]


@pytest.mark.parametrize(
    "job",
    [streaming(lambda: [0] * 8), streaming(lambda: SAMPLES, own_data=True), streaming(lambda: SAMPLES[rank() :: 2])],
)
def test_dummy_batches_and_shards_are_no_finding(job):
    assert not observe(job, "on").warnings


def test_a_loader_that_is_not_sharded_is_for_the_audit_alone():
    class Whole(Job):
        shards = False

        def train_dataloader(self):
            return DataLoader(SAMPLES[::-1], batch_size=2)

    assert (observe(Whole).codes, observe(Whole, "on").codes) == (["same-batches"], [])


@pytest.mark.skipif(LIGHTNING >= (2, 0), reason="it tells a sampler inside a batch sampler")
def test_same_order():
    class Repeats(Job):
        epochs, shards = 2, False

        def train_dataloader(self):
            return DataLoader(SAMPLES, batch_sampler=BatchSampler(DistributedSampler(SAMPLES), 2, False))

    assert "epoch 1 had the order of the epoch before it" in observe(Repeats).finding("same-order")


class Augmented(list):
    def __getitem__(self, index):
        return index + 0 * random.random()


@pytest.mark.parametrize(
    ("workers", "place"), [(0, "from random in loading a batch"), (1, "from random in loader workers")]
)
def test_same_random_numbers(workers, place):
    class Seeded(Sound):
        def on_train_start(self):
            pass

        def run(self):
            torch.manual_seed(1)
            random.seed(1)
            super().run()

        def train_dataloader(self):
            return DataLoader(Augmented(SAMPLES), 2, sampler=DistributedSampler(SAMPLES), num_workers=workers)

        def loss(self, ids):
            return super().loss(ids.float())

    outcome = observe(Seeded)
    assert outcome.codes == ["same-random-numbers"]
    for words in (place, "from torch in training steps", "LIGHTNING_DDP_PATCHES_ENABLE=rank_seeds"):
        assert words in outcome.finding("same-random-numbers")


def test_ranks_whose_streams_part_in_the_first_step_are_no_finding():
    class Parts(Sound):
        def on_train_start(self):
            torch.manual_seed(0)

        def on_train_batch_start(self, *_):
            torch.rand(rank())

    assert not observe(Parts).codes


def test_padding_in_validation_and_in_a_later_test():
    class Padded(Job):
        def val_dataloader(self):
            return DataLoader(SAMPLES[:7])

        def test_dataloader(self):
            return DataLoader(SAMPLES[:5])

        def validation_step(self, ids, index):
            pass

        test_step = validation_step

        def run(self):
            super().run()
            self.make_trainer().test(self, verbose=False)

    assert [each["evidence"] for each in observe(Padded, count=3).report["findings"]] == [
        "validation loader 0 counts 2 of its 7 samples twice.",
        "test loader 0 counts 1 of its 5 samples twice.",
    ]


def test_a_report_that_cannot_be_written(monkeypatch, tmp_path):
    monkeypatch.setenv("LIGHTNING_DDP_PATCHES_REPORT", str(tmp_path))
    with pytest.warns(UserWarning, match="is a folder"):
        assert read_settings([]).report is None

    def blocked():
        Path("file").touch()
        os.environ["LIGHTNING_DDP_PATCHES_REPORT"] = "file/report.json"
        switch("audit")
        with contextlib.redirect_stderr(io.StringIO()) as printed:
            Job().run()
        return printed.getvalue()

    monkeypatch.delenv("LIGHTNING_DDP_PATCHES_REPORT")
    first, _ = launch(blocked)
    assert "audit found nothing" in first.value
    assert first.said("cannot write LIGHTNING_DDP_PATCHES_REPORT")
