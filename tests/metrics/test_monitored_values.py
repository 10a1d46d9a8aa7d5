"""Schedulers, early stopping and checkpoints act on the value that one device would have."""

import enum
import math
from pathlib import Path

import numpy
import pytest
import pytorch_lightning as pl
import torch
from harness.jobs import Job, Stream, checkpoints, rank, run, variant
from harness.monitored import Monitored, Noting
from harness.releases import LIGHTNING
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader


@pytest.mark.parametrize(
    ("changes", "right"),
    [
        ({}, [4, 2.75, 4, 5]),
        ({"reduce_fx": staticmethod(torch.max)}, [4, 5, 5, 5]),
        ({"values": ([4, 2, 5, 5], [None, 6, None, 1])}, [4, 3, 5, 4]),
        ({"values": ([4, 2, 5, 5], [4, math.nan, 1, 5])}, [4, math.nan, 4, 5]),
        (
            {"values": ([0.1, 0.3, 0.7, 0.9],) * 2, "reduce_fx": staticmethod(torch.max)},
            torch.tensor([0.1, 0.3, 0.7, 0.9]).tolist(),
        ),
    ],
)
def test_a_plateau_scheduler(changes, right):
    first, second = run(type("Job", (Monitored,), changes))
    assert repr(first["seen"]) == repr(second["seen"]) == repr(list(map(float, right)))
    assert (first["rate"], first["weights"]) == (second["rate"], second["weights"])
    if not (1, 4) <= LIGHTNING < (1, 7):
        assert (first["other"], second["other"]) == (0, 1)


def test_a_plateau_scheduler_that_follows_each_step():
    class EachStep(Job):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            self.plateau = Noting(optimizer)
            return [optimizer], [{"scheduler": self.plateau, "monitor": "value", "interval": "step", "frequency": 2}]

        def training_step(self, ids, index):
            self.log("value", torch.tensor(10.0 * index + rank()))
            return super().training_step(ids, index)

        def on_train_end(self):
            self.notes["seen"] = self.plateau.seen

    assert [each["seen"] for each in run(EachStep)] == [[10.5, 30.5]] * 2


class ByHand(Monitored):
    def configure_optimizers(self):
        optimizer = Job.configure_optimizers(self)
        self.plateau = Noting(optimizer, factor=0.5, patience=0)
        return optimizer


@pytest.mark.skipif(LIGHTNING < (1, 4), reason="its epoch ends before the validation")
def test_a_scheduler_that_is_stepped_by_hand_gets_the_agreed_value():
    class WithLogged(ByHand):
        def on_train_epoch_end(self):
            self.plateau.step(self.trainer.callback_metrics["value"])

    assert [(each["seen"], each["rate"]) for each in run(WithLogged)] == [([4, 2.75, 4, 5], 0.05 / 4)] * 2


def test_with_any_other_value_all_ranks_take_rank_zeros_rate_but_an_inner_loop_keeps_its_own():
    class WithOwn(ByHand):
        def on_train_start(self):
            self.inner = ReduceLROnPlateau(torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1), patience=0)

        def on_train_epoch_end(self, outputs=None):
            value = [[9.0, 10.0, 8.0, 7.0], [9.0, 8.0, 7.0, 6.0]][rank()][self.current_epoch]
            self.plateau.step(value)
            self.inner.step(metrics=value)
            self.notes["inner"] = self.inner.optimizer.param_groups[0]["lr"]

    first, second = run(WithOwn)
    assert (first["rate"], first["weights"]) == (second["rate"], second["weights"])
    assert (first["rate"], first["inner"], second["inner"]) == (0.025, 0.1, 1)


class OwnRule(pl.callbacks.EarlyStopping):
    def on_validation_end(self, trainer, module):
        module.notes["own rule"].append(float(trainer.callback_metrics[self.monitor]))

    def on_train_epoch_end(self, *_):
        pass

    on_validation_epoch_end = on_train_epoch_end


def test_early_stopping_a_checkpoint_and_a_subclass():
    class Decides(Monitored):
        def options(self):
            self.best = checkpoints(
                monitor="value", mode="min", save_top_k=1, filename="{epoch}-{value:.2f}-{other:.2f}"
            )
            self.stopping = pl.callbacks.EarlyStopping("value", patience=1, mode="min")
            return {"callbacks": [self.best, self.stopping, OwnRule("value", mode="min")]}

        def run(self):
            super().run()
            self.notes["best"] = (float(self.best.best_model_score), float(self.stopping.best_score))
            self.notes["name"] = Path(self.best.best_model_path).name
            torch.distributed.barrier()
            self.notes["files"] = [each.name for each in Path("saved").iterdir()]

    for each in run(Decides):
        assert each["own rule"] == [4, 2.75, 4]
        assert each["best"] == (2.75, 2.75)
        assert each["files"] == [each["name"]] == ["epoch=1-value=2.75-other=0.25.ckpt"]


def test_what_a_subclass_writes_into_the_metrics_stays():
    class Smoothed(pl.callbacks.EarlyStopping):
        def on_validation_end(self, trainer, module):
            module.notes["epochs"].append(trainer.current_epoch)
            trainer.callback_metrics["smoothed"] = torch.tensor(-float(trainer.current_epoch))
            self._run_early_stopping_check(trainer, *[module] * (LIGHTNING < (1, 3)))

        on_validation_epoch_end = on_train_epoch_end = OwnRule.on_train_epoch_end

    job = variant(Monitored, options=lambda self: {"callbacks": [Smoothed("smoothed", patience=1, mode="min")]})
    assert [each["epochs"] for each in run(job)] == [[0, 1, 2, 3]] * 2


@pytest.mark.parametrize("placeholder", [0.0, math.nan, math.inf])
def test_a_score_that_only_rank_zero_computes_is_left_to_it(placeholder):
    class Scores(Monitored):
        def validation_step(self, batch, index):
            pass

        def validation_epoch_end(self, outputs):
            self.log("value", torch.tensor(placeholder if rank() else float(self.values[0][self.current_epoch])))

    if LIGHTNING >= (1, 4):
        Scores.on_validation_epoch_end = lambda self, hook=Scores.validation_epoch_end: hook(self, None)
        del Scores.validation_epoch_end
    if (1, 4) <= LIGHTNING < (1, 7):
        pytest.skip("stock reduces every epoch value")
    assert [each["seen"] for each in run(Scores)] == [[4, 2, 5, 5]] * 2


@pytest.mark.parametrize("key", [enum.Enum("Key", {"VALUE": "value"}, type=str).VALUE, numpy.str_("value")], ids=repr)
def test_a_key_of_the_users_own_class(key):
    class Keyed(Monitored):
        epochs = 2

        def log(self, name, value, **options):
            super().log(key if name == "value" else name, value, **options)

        def training_step(self, ids, index):
            pl.LightningModule.log(self, key, torch.tensor(float(rank())), on_step=True, on_epoch=False, sync_dist=True)
            return super().training_step(ids, index)

        def on_train_batch_end(self, *_):
            self.notes["synced"].append(float(self.trainer.callback_metrics[key]))

        def configure_optimizers(self):
            optimizers, (scheduler,) = super().configure_optimizers()
            return optimizers, [{**scheduler, "monitor": key}]

    assert [(each["seen"], each["synced"][0]) for each in run(Keyed)] == [([4, 2.75], 0.5)] * 2


@pytest.mark.skipif(LIGHTNING[:2] == (1, 4), reason="it multiplies a sum by the batch size")
def test_sums_that_are_equal_by_chance():
    class Counts(Monitored):
        values, reduce_fx, epochs, shards = ([2, 3], [3, 3]), staticmethod(torch.sum), 2, True

        def val_dataloader(self):
            return DataLoader([0, 1])

    assert [each["seen"] for each in run(Counts)] == [[5, 6]] * 2


@pytest.mark.skipif(LIGHTNING < (1, 5), reason="it has no rank_zero_only")
def test_a_value_that_is_rank_zeros_alone():
    class Scores(Monitored):
        def validation_step(self, batch, index):
            pass

        def on_validation_epoch_end(self):
            self.log("value", float(self.values[0][self.current_epoch]) if rank() == 0 else 0.0, rank_zero_only=True)

    assert [each["seen"] for each in run(Scores)] == [[4, 2, 5, 5]] * 2


@pytest.mark.skipif(LIGHTNING[:2] == (1, 4), reason="it multiplies a sum by the batch size")
def test_a_sum_on_which_the_ranks_have_always_agreed_is_left():
    class Counts(Monitored):
        values, reduce_fx, epochs, shards = ([3, 2], [3, 2]), staticmethod(torch.sum), 2, True

        def val_dataloader(self):
            return DataLoader([0, 1])

    assert run(Counts) == run(Counts, mode="off")


def test_a_numpy_value():
    class Scores(Monitored):
        epochs = 2

        def log(self, name, value, **_):
            super().log(name, numpy.float64(value), prog_bar=True)

    if (1, 0, 4) <= LIGHTNING < (1, 4):
        pytest.skip("stock cannot take the mean of those")
    assert [each["seen"] for each in run(Scores)] == [[4, 2.75]] * 2


class NotingStop(pl.callbacks.EarlyStopping):
    def _evaluate_stopping_criteria(self, current):
        self.seen = [*getattr(self, "seen", []), float(current)]
        return super()._evaluate_stopping_criteria(current)


@pytest.mark.skipif(LIGHTNING < (1, 7), reason="it validates by epochs")
@pytest.mark.parametrize("ends", [(40, 40), (12, 40)])
def test_a_stream_that_is_validated_every_so_many_steps(ends):
    class Streams(Job):
        epochs, shards = -1, False

        def options(self):
            self.stopping = NotingStop("value", patience=9, check_on_train_epoch_end=False)
            by_steps = {"max_steps": 6, "val_check_interval": 2, "check_val_every_n_epoch": None}
            return {"callbacks": [self.stopping], **by_steps}

        def train_dataloader(self):
            return DataLoader(Stream(range(rank(), ends[rank()], 2)), 2)

        def val_dataloader(self):
            return DataLoader([0])

        def validation_step(self, batch, index):
            self.log("value", 10.0 * self.global_step + rank())

        def on_train_end(self):
            self.notes["seen"] = self.stopping.seen

    assert [each["seen"] for each in run(Streams)] == [[20.5, 40.5, 60.5]] * 2


@pytest.mark.skipif(LIGHTNING < (1, 5), reason="its early stopping has other methods")
def test_a_second_loaders_key_without_its_number():
    class Named(Job):
        shards = False

        def options(self):
            self.stopping = NotingStop("worst1")
            return {"callbacks": [self.stopping]}

        def val_dataloader(self):
            return [DataLoader([0]), DataLoader([0])]

        def validation_step(self, batch, index, dataloader_idx):
            self.log(f"worst{dataloader_idx}", 1.0 + rank(), reduce_fx="max", add_dataloader_idx=False)

        def on_train_end(self):
            self.notes["seen"] = self.stopping.seen

    assert [each["seen"] for each in run(Named)] == [[2]] * 2


@pytest.mark.skipif(LIGHTNING < (1, 6), reason="that method is no decision there")
def test_a_checkpoint_that_reads_its_candidates_on_rank_zero_after_a_batch():
    class Exports(pl.callbacks.ModelCheckpoint):
        def on_train_batch_end(self, trainer, module, *_):
            if rank() == 0:
                module.notes["read"].append(float(self._monitor_candidates(trainer)["value"]))

    class Exported(Job):
        def options(self):
            return {"callbacks": [Exports("saved", monitor="value")]}

        def training_step(self, ids, index):
            self.log("value", float(index))
            return super().training_step(ids, index)

    assert run(Exported, group_timeout=10)[0]["read"] == [0, 1, 2, 3]
