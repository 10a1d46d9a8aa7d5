"""Faults that are only reported: each with its sound twin, which must get no finding."""

import pytest
import pytorch_lightning as pl
import torch
from harness.jobs import SAMPLES, Job, failure, features, rank, variant
from harness.releases import LIGHTNING, quiet, running_ranks
from harness.verdicts import line_of, observe
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, random_split


class Splits(Job):
    seed = staticmethod(rank)

    def train_dataloader(self):
        return DataLoader(random_split(SAMPLES, [12, 4], torch.Generator().manual_seed(self.seed()))[0], 2)


@pytest.mark.parametrize("mode", ["on", "watch", "audit"])
def test_a_split_that_each_rank_draws(mode):
    said = observe(Splits, mode).finding("data-differs")
    assert "rank 0 differs from rank 1 in its data set's indices" in said


@pytest.mark.parametrize("changes", [{"seed": staticmethod(int)}, {"shards": False}])
def test_one_split_or_data_of_each_ranks_own_is_no_finding(changes):
    assert observe(variant(Splits, **changes)).codes == []


class Augmented(list):
    def __getitem__(self, index):
        return super().__getitem__(index) + torch.rand(()) / 100


class Lists(Job):
    def train_dataloader(self):
        torch.manual_seed(rank())
        return DataLoader(SAMPLES[:: -1 if rank() else 1], 2)

    def on_train_end(self):
        self.notes["random"] = torch.rand(()).item()


def test_the_audit_compares_samples_and_leaves_the_random_state():
    assert "in its data set's samples" in observe(Lists).finding("data-differs")
    sound = variant(
        Lists, train_dataloader=lambda self: torch.manual_seed(rank()) and DataLoader(Augmented(SAMPLES), 2)
    )
    audited = observe(sound)
    assert (audited.codes, audited.notes) == ([], observe(sound, "watch").notes)


@pytest.mark.skipif(LIGHTNING < (1, 2), reason="its hyperparameters and folders are kept otherwise")
def test_settings_that_differ():
    class Differs(Job):
        def run(self):
            self.hparams.update(rate=0.1 + rank(), seed=77 * rank(), port=8000 + rank(), name=f"run3-r{rank()}", same=1)
            self.make_trainer(default_root_dir=f"logs/{120000 + 7 * rank()}").fit(self)

        def prepare_data(self):
            self.vocabulary = ["a", "b"]

    said = observe(Differs).finding("settings-differ")
    assert "the hyperparameter rate is 0.1 on rank 0 and 1.1 on rank 1" in said
    assert "the attribute vocabulary is" in said and "'not set' on rank 1" in said
    assert "the folder of the trainer is" in said
    assert not [name for name in ("seed", "port", "name", "same") if f"hyperparameter {name}" in said]


@pytest.mark.skipif(LIGHTNING < (1, 6), reason="its step count is kept otherwise")
def test_ranks_that_start_at_different_steps():
    class Resumes(Job):
        def on_fit_start(self):
            self.trainer.fit_loop.epoch_progress.current.processed = 0
            loop = self.trainer.fit_loop.epoch_loop
            optimization = loop.automatic_optimization if LIGHTNING >= (2, 0) else loop.batch_loop.optimizer_loop
            optimization.optim_progress.optimizer.step.total.completed = rank()

    assert "the first step is 0 on rank 0 and 1 on rank 1" in observe(Resumes).finding("settings-differ")


class Evaluates(Job):
    def test_step(self, ids, index):
        self.log("mean", ids.float().mean(), sync_dist=self.sync_dist)

    def forward(self, ids):
        return ids

    def run(self):
        self.make_trainer().test(self, DataLoader(SAMPLES, 2), verbose=False)


def test_a_test_that_returns_one_ranks_value():
    assert observe(variant(Evaluates, sync_dist=True)).codes == []
    outcome = observe(variant(Evaluates, sync_dist=False))
    if (1, 4) <= LIGHTNING < (1, 7):  # which reduce it anyway
        assert outcome.codes == []
    else:
        assert "mean ranges from 7 to 8" in outcome.finding("partial-result")


@pytest.mark.skipif(LIGHTNING < (1, 3), reason="it has no predict")
def test_a_prediction_that_returns_one_ranks_share():
    def predicting(**options):
        return variant(Evaluates, run=lambda self: self.make_trainer().predict(self, DataLoader(SAMPLES), **options))

    assert "BasePredictionWriter" in observe(predicting()).finding("partial-result")
    assert observe(predicting(return_predictions=False)).codes == []


@pytest.mark.skipif(LIGHTNING < (1, 4), reason="it has no such callback")
def test_predictions_that_a_writer_takes_are_not_checked():
    class Writer(pl.callbacks.BasePredictionWriter):
        def write_on_batch_end(self, *_):
            pass

    class Writes(Evaluates):
        def run(self):
            self.make_trainer(callbacks=[Writer()]).predict(self, DataLoader(SAMPLES))

    outcome = observe(Writes)
    assert outcome.codes == []
    assert "BasePredictionWriter" in outcome.run["not_checked"]["partial-result"]


@pytest.mark.skipif(LIGHTNING < (1, 2), reason="it has no all_gather")
class TestGathers:
    def test_shapes_are_named_before_the_abort(self, tmp_path, monkeypatch):
        class Gathers(Job):
            def on_train_batch_end(self, *_):
                self.all_gather(torch.ones(3 - rank()))

        monkeypatch.setenv("LIGHTNING_DDP_PATCHES_REPORT", str(tmp_path / "report.json"))
        assert failure(Gathers, mode="audit", group_timeout=3).strip()
        said = (tmp_path / "report.json").read_text()
        assert f"test_named_causes.py:{line_of(Gathers, 'all_gather').split(':')[1]}, in on_train_batch_end" in said
        assert "gets [3] of float32 on rank 0, but [2] of float32 on rank 1" in said

    def test_each_line_that_drops_a_gradient(self):
        class Contrasts(Job):
            def training_step(self, ids, index):
                outputs = self.net(features(ids))
                loss = self.loss(ids) + self.all_gather(outputs).mean()
                loss = loss + self.all_gather({"again": outputs})["again"].mean()
                self.notes["sound"] = [self.all_gather(loss).shape, self.all_gather(outputs.detach()).shape]
                self.log("mean", self.all_gather(outputs).mean())
                return loss + self.all_gather(outputs, sync_grads=LIGHTNING >= (1, 6) or None).detach().mean()

        first, second = observe(Contrasts).report["findings"]
        assert (first["code"], second["code"]) == ("gather-drops-gradient",) * 2
        assert f":{line_of(Contrasts, 'self.loss(ids) +').split(':')[1]} gets" in first["evidence"]


def test_an_average_that_only_rank_zero_swaps_in():
    class Swaps(pl.Callback):
        def on_validation_start(self, trainer, module):
            self.kept = module.net[0].bias.data
            module.net[0].bias.data = self.kept * (0.5 if rank() in module.swapping_ranks else 1)

        def on_validation_end(self, trainer, module):
            module.net[0].bias.data = self.kept

    class Validates(Job):
        epochs, swapping_ranks = 2, (0,)

        def options(self):
            return {"callbacks": [Swaps()]}

        def val_dataloader(self):
            return DataLoader(SAMPLES[:4])

        def validation_step(self, ids, index):
            pass

    outcome = observe(Validates)
    assert "the ranks evaluate different weights: rank 0 differs from rank 1 in" in outcome.finding("weights-differ")
    assert not outcome.raised
    assert observe(variant(Validates, swapping_ranks=(0, 1))).codes == []


class Sharded(Job):
    epochs, sync_dist = 3, False

    def make_trainer(self):
        pytest.importorskip("fairscale")
        strategy = running_ranks(strategy=pl.strategies.DDPShardedStrategy)
        return pl.Trainer(max_epochs=self.epochs, **quiet(), **strategy)

    def configure_optimizers(self):
        from fairscale.optim import OSS

        optimizer = OSS(self.parameters(), torch.optim.SGD, lr=0.05)
        return [optimizer], [{"scheduler": ReduceLROnPlateau(optimizer, patience=0), "monitor": "value"}]

    def training_step(self, ids, index):
        self.log("value", float(self.current_epoch * (rank() - 0.75)), sync_dist=self.sync_dist)
        return super().training_step(ids, index)


@pytest.mark.skipif(LIGHTNING[:2] != (1, 6), reason="only this stack has fairscale")
class TestFairscale:
    @pytest.mark.parametrize("mode", ["on", "watch", "strict", "audit"])
    def test_rates_that_a_plateau_splits(self, mode):
        outcome = observe(Sharded, mode)
        assert "lr of group 0 of optimizer 0 is 0.05 on rank 0 and 0.005" in outcome.finding("rates-differ")
        assert "Log the value with sync_dist=True" in outcome.finding("rates-differ")
        assert ("rates-differ" in outcome.raised) == (mode == "strict")
        assert ("monitor-differs" in outcome.codes) == (mode == "audit")
        assert "weights-differ" in outcome.run["not_checked"]

    def test_a_sound_job_is_left_stock_and_says_so(self):
        job = variant(Sharded, sync_dist=True)
        outcome, audited = observe(job, "on"), observe(job)
        assert (outcome.codes, audited.codes, outcome.run["patches"]) == ([], [], [])
        assert "all patches are off" in outcome.logged and "all patches are off" in outcome.run["left_stock"]
        assert outcome.notes == audited.notes
