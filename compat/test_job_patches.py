"""Each patch for data, metrics and decisions on this stack: its fault when it is off, the right values when on."""

import time
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from harness import programs
from harness.jobs import SAMPLES, Job, Stream, assert_as_replay, failure, orders, rank, run
from harness.program import assert_right, outcome
from harness.releases import LIGHTNING, TORCH
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, WeightedRandomSampler

pytestmark = pytest.mark.edge


def test_samplers(results):
    class Weighted(Job):
        def train_dataloader(self):
            torch.manual_seed(rank())
            return DataLoader(SAMPLES, batch_size=2, sampler=WeightedRandomSampler([1.0] * 16, 16, replacement=False))

    if LIGHTNING < (1, 7):
        assert "You seem to have configured a sampler" in failure(Weighted, skip="samplers")
    else:
        assert len(set(orders(run(Weighted, skip="samplers"))[0])) < 16
    notes = run(Weighted)
    assert sorted(orders(notes)[0]) == SAMPLES
    assert_as_replay(Weighted, notes)
    results["samplers"] = "repairs"


def test_set_epoch(results):
    class Batches:
        def __init__(self):
            self._shard = DistributedSampler(SAMPLES)
            self.set_epoch = self._shard.set_epoch

        def __iter__(self):
            return iter(BatchSampler(self._shard, 2, False))

        def __len__(self):
            return 4

    class Shuffled(Job):
        epochs, shards = 2, False

        def train_dataloader(self):
            # Each release passes over one of these.
            inside = BatchSampler(DistributedSampler(SAMPLES), 2, False)
            return DataLoader(SAMPLES, batch_sampler=Batches() if LIGHTNING >= (2, 0) else inside)

    first, second = orders(run(Shuffled, skip="set_epoch"))
    assert first == second
    shard = DistributedSampler(SAMPLES, 2, 0)
    assert orders(run(Shuffled)[:1]) == [list(shard.set_epoch(epoch) or shard) for epoch in range(2)]
    results["set_epoch"] = "repairs"


def waits_in_vain(job, **settings):
    said = failure(job, group_timeout=3, **settings)
    return any(words in said for words in ("the ranks are out of step", "lost the other ranks", "gloo/transport"))


def test_uneven_inputs(results):
    class Uneven(Job):
        def train_dataloader(self):
            return DataLoader(Stream(SAMPLES[:7][rank() :: 2]))

    assert waits_in_vain(Uneven, skip="uneven_inputs")
    notes = run(Uneven, warns=True)
    assert orders(notes) == [SAMPLES[:7]]
    assert_as_replay(Uneven, notes)
    results["uneven_inputs"] = "repairs"


def test_rank_seeds(results):
    class Noisy(Job):
        def run(self):
            pl.seed_everything(1)
            super().run()

        def training_step(self, ids, index):
            self.notes["noise"].append(torch.rand(1).item())
            return super().training_step(ids, index)

    for enable, distinct in (("", 4), ("rank_seeds", 8)):
        assert len({draw for each in run(Noisy, enable=enable) for draw in each["noise"]}) == distinct
    results["rank_seeds"] = "repairs"


def test_keep_order(results):
    class Ordered(Job):
        def train_dataloader(self):
            return DataLoader(SAMPLES)

    assert orders(run(Ordered)) != [SAMPLES]
    assert orders(run(Ordered, enable="keep_order")) == [SAMPLES]
    results["keep_order"] = "repairs"


class Validated(Job):
    def on_train_end(self):
        self.notes["metrics"] = {key: round(float(value), 2) for key, value in self.trainer.callback_metrics.items()}


def test_exact_evaluation(results):
    class Five(Validated):
        def val_dataloader(self):
            return DataLoader(SAMPLES[:5])

        def validation_step(self, ids, index):
            self.log("mean", ids.float().mean(), sync_dist=True)

    for enable, mean in (("", 1.67), ("exact_evaluation", 2)):
        assert [each["metrics"]["mean"] for each in run(Five, enable=enable)] == [mean] * 2
    results["exact_evaluation"] = "repairs"


def test_logged_values(results):
    class ByClass(Validated):
        def val_dataloader(self):
            return DataLoader([0, 1, 1, 0])

        def validation_step(self, label, index):
            self.log(f"class{int(label)}", 10.0 + 10.0 * label[0], sync_dist=True)

    for skip, means in (("logged_values", (15, 15)), ("", (10, 20))):
        assert [(each["metrics"]["class0"], each["metrics"]["class1"]) for each in run(ByClass, skip=skip)] == [
            means
        ] * 2
    results["logged_values"] = "repairs"


def test_monitored_values(results):
    class Plateau(Job):
        """It follows a step's value, because 1.4 to 1.6 reduce every epoch's."""

        epochs = 2

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            self.plateau = ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            return [optimizer], [{"scheduler": self.plateau, "monitor": "value"}]

        def training_step(self, ids, index):
            self.log("value", torch.tensor([[4.0, 4.0], [1.0, 5.0]][self.current_epoch][rank()]), prog_bar=True)
            return super().training_step(ids, index)

        def run(self):
            super().run()
            self.notes["ends at"] = (self.plateau.best, self.plateau.optimizer.param_groups[0]["lr"])

    assert [each["ends at"] for each in run(Plateau, warns=True, skip="monitored_values")] == [(1, 0.05), (4, 0.025)]
    assert [each["ends at"] for each in run(Plateau)] == [(3, 0.05)] * 2
    results["monitored_values"] = "repairs"


class Slow(pl.callbacks.ModelCheckpoint):
    def format_checkpoint_name(self, *args, **kwargs):
        time.sleep(0.5 * rank())
        return super().format_checkpoint_name(*args, **kwargs)


@pytest.mark.skipif(LIGHTNING >= (1, 2), reason="only rank 0 looks whether a name is taken")
def test_a_slow_rank_names_the_checkpoint_that_rank_zero_wrote():
    class Saves(Job):
        def run(self):
            best = Slow(filepath="saved/best")
            self.make_trainer(checkpoint_callback=best).fit(self)
            self.notes["best"] = Path(best.best_model_path).name

    stock = "best.ckpt" if hasattr(Slow, "file_exists") else "best-v0.ckpt"
    assert [each["best"] for each in run(Saves, mode="off")] == ["best.ckpt", stock]
    assert [each["best"] for each in run(Saves)] == ["best.ckpt"] * 2


def test_stop_together(results):
    class Stops(Job):
        def training_step(self, ids, index):
            self.trainer.should_stop |= (rank(), index) == (0, 1)
            return super().training_step(ids, index)

    assert waits_in_vain(Stops, skip="stop_together")
    notes = run(Stops)
    assert [len(each["steps"]) for each in notes] == [3, 3]  # the others read the request a step later
    assert_as_replay(Stops, notes)
    results["stop_together"] = "repairs"


def test_static_graph(results):
    if TORCH < (1, 9):
        results["static_graph"] = "not in torch"
        return

    class Manual(programs.Program):
        def step(self, x, optimizers, run):
            programs.descend(run, self(x).pow(2).mean(), optimizers[0])

    class Static(Manual if LIGHTNING < (2, 6) else programs.Accumulating):
        ddp = (("find_unused_parameters", False),)

        def prepare(self, wrapper):
            wrapper._set_static_graph()

    assert ("diverged" if LIGHTNING < (2, 6) else "expect_autograd_hooks_") in outcome(Static, skip="static_graph")
    assert_right(Static)
    results["static_graph"] = "repairs"
