"""Shards of different lengths, against a replay in which a rank without a batch counts as zero."""

from types import SimpleNamespace

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from harness import device_cases
from harness.jobs import (
    Job,
    Stream,
    apart,
    assert_as_replay,
    checkpoints,
    epochs_of,
    features,
    orders,
    rank,
    run,
    variant,
)
from harness.releases import LIGHTNING, TORCH, manual_backward, optimizers_of
from torch.utils.data import DataLoader


class Claiming(Stream):
    def __len__(self):
        return 40


KINDS = {"sized": list, "stream": Stream, "stream with a wrong length": Claiming}


class Uneven(device_cases.Uneven):
    kind = "stream"

    def make_shard(self, samples):
        return KINDS[self.kind](samples)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.net.parameters(), 0.05)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9), "interval": "step"}]

    def on_train_end(self):
        optimizer = self.trainer.optimizers[0]
        moments = [each["exp_avg"].tolist() for each in optimizer.state.values()]
        self.notes["state"] = (self.trainer.global_step, optimizer.param_groups[0]["lr"], moments)


def run_whole(job):
    """Every sample was trained on once an epoch, and the ranks end alike."""
    notes = run(job, len(job.lengths), warns=True)
    assert [sorted(each) for each in orders(notes)] == [list(range(2 * sum(job.lengths)))] * job.epochs
    assert all(each["state"] == notes[0]["state"] and each["weights"] == notes[0]["weights"] for each in notes)
    assert all("stood by for the rest" in message for each in notes for message in each["said"])
    return notes


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("lengths", "accumulate"), [((5, 3), 1), ((1, 6), 2), ((2, 6, 3), 3)])
def test_automatic_optimization(kind, lengths, accumulate):
    job = variant(Uneven, kind=kind, lengths=lengths, accumulate=accumulate)
    assert_as_replay(job, run_whole(job))


def test_a_rank_with_an_empty_stream():
    job = variant(Uneven, lengths=(0, 3))
    assert_as_replay(job, run_whole(job))


def test_one_warning_if_a_rank_idles_for_over_a_tenth():
    first, second = run_whole(Uneven)
    assert not second["said"]
    assert ["a rank had data for 3 of this epoch's 5 batches" in each for each in first["said"]] == [True]
    assert not run_whole(variant(Uneven, lengths=(11, 10)))[0]["said"]


class Manual(Uneven):
    is_manual, backwards_a_step = True, 1

    def configure_optimizers(self):
        made = super().configure_optimizers()
        return made if LIGHTNING >= (1, 3) else made[0][0]  # which would step it themselves

    def backward_of(self, loss, optimizer):
        manual_backward(self, loss, optimizer)

    def training_step(self, ids, index):
        (optimizer,), ids = optimizers_of(self), self.note(ids)
        optimizer.zero_grad()
        for _ in range(self.backwards_a_step):
            self.backward_of(self.loss(ids) / self.backwards_a_step, optimizer)
        optimizer.step()
        if LIGHTNING >= (1, 3):
            self.lr_schedulers().step()


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"lengths": (2, 5, 3), "kind": "sized"},
        {"kind": "stream with a wrong length"},
        {"backwards_a_step": 2},
    ],
)
def test_manual_optimization(changes):
    job = variant(Manual, **changes)
    assert_as_replay(job, run_whole(job))


def test_manual_optimization_with_a_bare_backward():
    class Bare(Manual):
        def configure_optimizers(self):
            return torch.optim.SGD(self.net.parameters(), 0.05)  # for which the mean after the first step is exact

        def backward_of(self, loss, optimizer):
            loss.backward()

        def lr_schedulers(self):
            return SimpleNamespace(step=int)

        def on_train_end(self):
            pass

    assert_as_replay(Bare, run(Bare, warns=True))


def test_a_step_is_skipped_where_it_can_be_and_else_repeats_the_last_batch():
    assert [each.get("repeats") for each in run_whole(Uneven)] == [None, None]
    assert [each.get("repeats") for each in run_whole(Manual)] == [None, [(0, [14, 15])] * 2 + [(1, [14, 15])] * 2]


@pytest.mark.skipif(LIGHTNING < (1, 2), reason="it has no no_sync")
def test_manual_accumulation():
    class Accumulating(Manual):
        lengths = (6, 3)

        def training_step(self, ids, index):
            (optimizer,), loss = optimizers_of(self), self.loss(self.note(ids)) / 2
            if index % 2 == 0:
                with self.trainer.model.no_sync():
                    return manual_backward(self, loss, optimizer)
            manual_backward(self, loss, optimizer)
            optimizer.step()
            optimizer.zero_grad()
            return self.lr_schedulers().step() if LIGHTNING >= (1, 3) else None

    assert_as_replay(variant(Accumulating, accumulate=2), run_whole(Accumulating))


@pytest.mark.skipif(LIGHTNING < (1, 3), reason="it runs the step once for each optimizer")
def test_a_gan_whose_first_backward_leaves_gradients_on_the_critic():
    def step(job, batches, optimizers, backward):
        for optimizer, sign in zip(optimizers, (1, -1)):
            optimizer.zero_grad()
            backward(sum(sign * job.loss(ids) for ids in batches), optimizer)
            optimizer.step()
        with torch.no_grad():
            job.net[2].weight.clamp_(-0.3, 0.3)

    class Gan(Manual):
        def configure_optimizers(self):
            return [torch.optim.Adam(self.net[n].parameters(), 0.05) for n in (0, 2)]

        def training_step(self, ids, index):
            step(self, [self.note(ids)], optimizers_of(self), self.backward_of)

    def replay():
        alone = Gan()
        optimizers = alone.configure_optimizers()
        for batches in (each for epoch in epochs_of(notes) for each in epoch):
            step(
                alone, [torch.tensor(ids) for ids in batches if ids], optimizers, lambda loss, _: (loss / 2).backward()
            )
        return alone.weights()

    notes = run_whole(Gan)
    assert notes[1]["weights"] == pytest.approx(apart(replay), abs=1e-5)


@pytest.mark.parametrize("base", [Uneven, Manual])
def test_batch_norm_and_a_moving_average_with_a_short_rank_zero(base):
    class Normalised(base):
        lengths = (2, 5)

        def make_net(self):
            self.average = torch.nn.Parameter(torch.zeros(1), requires_grad=False)
            return torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 1))

        def training_step(self, ids, index):
            self.average.data += 1
            return super().training_step(ids, index)

        def on_train_end(self):
            super().on_train_end()
            self.notes["counts"] = (int(self.net[0].num_batches_tracked), self.average.item())

    notes = run_whole(Normalised)
    assert [each["counts"] for each in notes] == [(10, 10)] * 2
    assert_as_replay(Normalised, notes)


@pytest.mark.parametrize(("kind", "interval", "validations"), [("sized", 0.5, 4), ("stream", 1.0, 2), ("stream", 2, 6)])
def test_validation_checkpoints_logging_and_hooks(kind, interval, validations):
    class Reads(pl.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, *_):
            module.notes["outputs"].append(bool(outputs))

    class Busy(Uneven):
        lengths = (3, 6)

        def options(self):
            logs = {"logger": pl.loggers.CSVLogger("logs")} if LIGHTNING >= (1, 1) else {}
            return {"val_check_interval": interval, "callbacks": [checkpoints(monitor="loss"), Reads()], **logs}

        def training_step(self, ids, index):
            self.log("index", float(index), on_step=True, on_epoch=True, sync_dist=True)
            return super().training_step(ids, index)

        def training_step_end(self, loss):
            return loss.mean()

        def val_dataloader(self):
            return DataLoader([rank()])

        def validation_step(self, ids, index):
            self.notes["validated"].append(self.trainer.global_step)
            self.log("loss", self.loss(ids), sync_dist=True)

        def run(self):
            super().run()
            self.notes["index"] = float(self.trainer.callback_metrics["index_epoch"])

    Busy.kind = kind
    first, second = notes = run_whole(Busy)
    assert first["validated"] == second["validated"]
    assert len(first["validated"]) == validations
    assert first["outputs"] == second["outputs"]
    assert [each["index"] for each in notes] == [pytest.approx((3 + 15) / 9)] * 2
    assert_as_replay(Busy, notes)


def test_a_fit_that_is_resumed():
    class Resumed(Uneven):
        kind, lengths = "sized", (3, 5)

        def run(self):
            self.make_trainer(max_epochs=1, callbacks=[checkpoints()]).fit(self)
            self.resume()

    assert_as_replay(Resumed, run_whole(Resumed))


@pytest.mark.skipif(LIGHTNING < (1, 6), reason="it resumes at the next epoch")
def test_a_fit_that_is_resumed_after_a_rank_has_run_out():
    class Resumed(device_cases.Uneven):
        epochs, lengths, make_shard = 1, (3, 8), list

        def run(self):
            self.make_trainer(callbacks=[checkpoints(every_n_train_steps=5)]).fit(self)
            saved, self.notes["steps"] = self.notes["steps"][:5], []
            self.resume()
            self.notes["resumed"] = len(self.notes["steps"])
            self.notes["steps"] = saved + self.notes["steps"]

    short, long = notes = run(Resumed, warns=True, group_timeout=10)
    assert short["resumed"] == 0 and long["resumed"] in (3, 4)  # some releases run the saved batch's number again
    assert_as_replay(Resumed, notes)


@pytest.mark.skipif(TORCH < (2, 3), reason="its GradScaler needs a GPU")
def test_a_gradient_scaler():
    class Scaled(Uneven):
        def options(self):
            scaler = torch.amp.GradScaler("cpu", growth_interval=2)
            return {"plugins": [pl.plugins.precision.MixedPrecision("16-mixed", "cpu", scaler)]}

        def loss(self, ids):
            with torch.autocast("cpu", enabled=False):
                return super().loss(ids)

        def on_train_end(self):
            super().on_train_end()
            self.notes["scale"] = self.trainer.precision_plugin.scaler.get_scale()

    notes = run_whole(Scaled)
    assert [each["scale"] for each in notes] == [2.0 ** (16 + 5)] * 2
    assert_as_replay(Scaled, notes)


@pytest.mark.parametrize("kind", ["sized", "stream"])
def test_a_job_that_stock_finishes_keeps_its_result(kind):
    if kind == "stream" and LIGHTNING < (1, 2):
        pytest.skip("stock counts the end of a stream as a step, so it does not finish")
    job = variant(Uneven, kind=kind, epochs=50, options=lambda self: {"max_steps": 12})
    on, off = run(job, warns=True), run(job, mode="off")
    assert [(each["steps"], each["weights"]) for each in on] == [(each["steps"], each["weights"]) for each in off]


def test_max_steps_with_checkpoints_is_evened_out():
    job = variant(Uneven, kind="sized", epochs=50, options=lambda self: {"max_steps": 10, "callbacks": [checkpoints()]})
    notes = run(job, warns=True)
    assert [len(each["steps"]) for each in notes] == [10, 6]
    assert_as_replay(job, notes)


class EndsByItself(Uneven):
    kind = "sized"

    def on_train_batch_start(self, batch, index, *_):
        return -1 if index == min(self.lengths) else None


class TellsTheOthers(Uneven):
    kind, was_told = "sized", False

    def on_train_batch_start(self, *_):
        flag = torch.zeros(1)
        dist.all_reduce(flag)
        self.was_told = bool(flag)
        return -1 if self.was_told else None

    def on_train_epoch_end(self, outputs=None):
        if not self.was_told:
            dist.all_reduce(torch.ones(1))


class AveragesByItself(Manual):
    def backward_of(self, loss, optimizer):
        with self.trainer.model.no_sync():
            manual_backward(self, loss, optimizer)

    def on_train_epoch_end(self, outputs=None):
        for parameter in self.parameters():
            dist.all_reduce(parameter.data.div_(2))


@pytest.mark.skipif(not (1, 6) <= LIGHTNING < (2, 5, 2), reason="stock does not finish these")
@pytest.mark.parametrize("job", [EndsByItself, TellsTheOthers, AveragesByItself])
def test_a_job_that_copes_by_itself_stays_stock(job):
    assert run(job) == run(job, mode="off")


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_step_with_a_collective_is_repeated_and_counts_as_zero(in_backward):
    class Gathers(Uneven):
        def training_step(self, ids, index):
            dist.all_reduce(features(ids))
            loss = super().training_step(ids, index)
            if in_backward:  # as SyncBatchNorm has, which runs only on a GPU
                loss.register_hook(lambda gradient: dist.all_reduce(torch.ones(5)))
            return loss

    notes = run_whole(Gathers)
    assert len(notes[1]["repeats"]) == 4
    assert_as_replay(Gathers, notes)


@pytest.mark.skipif(not (1, 2) <= LIGHTNING < (2, 5, 2), reason="it has a collective in every batch")
def test_unequal_loaders_with_equal_optimizer_steps_stay_as_on_stock():
    class Budget(Uneven):
        kind, lengths = "sized", (4, 8)

        def options(self):
            return {"accumulate_grad_batches": 1 + rank()}

        def val_dataloader(self):
            return DataLoader([0])

        def validation_step(self, ids, index):
            self.notes["validated"].append(self.trainer.global_step)

    assert run(Budget) == run(Budget, mode="off")


@pytest.mark.parametrize("base", [Uneven, Manual])
def test_lbfgs(base):
    """Without a line search, and with no tolerance to end on, its steps follow from the gradients alone."""

    class Searching(base):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.net.parameters(), 0.05, max_iter=2, max_eval=9, tolerance_change=0)

        def on_train_end(self):
            self.notes["state"] = self.trainer.global_step

    def step(optimizer, loss_of, backward):
        def closure():
            optimizer.zero_grad()
            loss = loss_of()
            backward(loss)
            return loss

        optimizer.step(closure)

    def training_step(self, ids, index):
        (optimizer,), ids = optimizers_of(self), self.note(ids)
        step(self.trainer.optimizers[0], lambda: self.loss(ids), lambda loss: manual_backward(self, loss, optimizer))

    def replay():
        alone = Searching()
        optimizer = alone.configure_optimizers()
        for batches in (each for epoch in epochs_of(notes) for each in epoch):
            ids = [torch.tensor(each) for each in batches if each]
            step(optimizer, lambda ids=ids: sum(map(alone.loss, ids)) / 2, torch.Tensor.backward)
        return alone.weights()

    notes = run_whole(variant(Searching, training_step=training_step) if base is Manual else Searching)
    assert notes[0]["weights"] == pytest.approx(apart(replay), abs=1e-3)


def sharded_sgd(job):
    return torch.distributed.optim.ZeroRedundancyOptimizer(job.net.parameters(), torch.optim.SGD, lr=0.05)


@pytest.mark.skipif(TORCH < (1, 10), reason="its sharded optimizer is a prototype")
def test_a_sharded_optimizer():
    import torch.distributed.optim

    plain = variant(Uneven, configure_optimizers=lambda self: torch.optim.SGD(self.net.parameters(), 0.05))
    sharded = {"configure_optimizers": sharded_sgd, "on_train_end": lambda self: None}
    assert_as_replay(plain, run(variant(Uneven, **sharded), warns=True))
    manual = variant(Manual, **sharded, lr_schedulers=lambda self: SimpleNamespace(step=int))
    assert_as_replay(plain, run(manual, warns=True))


@pytest.mark.skipif(LIGHTNING < (1, 6), reason="it has no estimated_stepping_batches")
def test_a_schedule_is_built_for_the_longest_shard():
    class Cosine(Uneven):
        kind = "sized"

        def count_steps(self):
            return self.trainer.estimated_stepping_batches

        def configure_optimizers(self):
            self.notes["estimate"] = self.count_steps()
            optimizer = torch.optim.Adam(self.net.parameters(), 0.05)
            scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.notes["estimate"])
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    notes = run_whole(Cosine)
    assert [each["estimate"] for each in notes] == [10, 10]
    assert_as_replay(variant(Cosine, count_steps=lambda self: 10), notes)


@pytest.mark.skipif(LIGHTNING < (1, 3), reason="it has no max_time")
@pytest.mark.parametrize("saves", [False, True])
def test_a_job_that_ends_by_the_clock(saves):
    """Without checkpoints stock finishes it, with epochs that drift apart."""

    class Timed(Uneven):
        kind, epochs = "sized", -1 if LIGHTNING >= (1, 5) else None

        def options(self):
            return {"max_time": {"hours": 1}, "callbacks": [checkpoints()] if saves else []}

        def on_train_batch_start(self, *_):
            self.notes["batches"].append(None)
            if len(self.notes["batches"]) == 9:
                timer = next(each for each in self.trainer.callbacks if isinstance(each, pl.callbacks.Timer))
                timer._duration = 0

    notes = run(Timed, warns=True)
    if saves:
        assert [len(each["steps"]) for each in notes] == [9, 6]
        assert_as_replay(Timed, notes)
    else:
        assert [{**each, "said": []} for each in notes] == run(Timed, mode="off")


@pytest.mark.skipif(LIGHTNING < (1, 5), reason="it has no dataloader_iter")
def test_a_step_that_fetches_for_itself_is_left_stock():
    class Fetching(Uneven):
        kind, lengths = "sized", (4, 4)

        def training_step(self, dataloader_iter):
            fetched = next(dataloader_iter)
            return self.loss(self.note(fetched[0] if isinstance(fetched, tuple) else fetched))

    assert run(Fetching) == run(Fetching, mode="off")


@pytest.mark.skipif(LIGHTNING < (1, 6), reason="it has no estimated_stepping_batches")
def test_the_estimate_follows_a_loader_that_is_reloaded_shorter():
    class Shrinks(Job):
        epochs = 2

        def options(self):
            return {"reload_dataloaders_every_n_epochs": 1}

        def train_dataloader(self):
            return DataLoader(range(16 - 8 * self.current_epoch), 2)

        def on_train_epoch_start(self):
            self.notes["estimates"].append(self.trainer.estimated_stepping_batches)

    assert [each["estimates"] for each in run(Shrinks)] == [[8, 4]] * 2


@pytest.mark.skipif(not (1, 5) <= LIGHTNING < (2, 5, 2), reason="stock does not finish it")
@pytest.mark.parametrize("saves", [False, True])
@pytest.mark.parametrize("lost", [0, 8])
def test_a_stream_that_yields_none_on_one_rank(saves, lost):
    class Corrupt(Job):
        shards = False

        def options(self):
            return {"max_steps": 6, "callbacks": [checkpoints()] if saves else []}

        def train_dataloader(self):
            def collate(ids):
                return None if lost in ids else torch.tensor(ids)

            return DataLoader(Stream(range(rank(), 60, 2)), 2, collate_fn=collate)

        def loss(self, ids):
            return super().loss(ids % 16)

    assert run(Corrupt, group_timeout=10) == run(Corrupt, mode="off")


@pytest.mark.skipif(LIGHTNING < (1, 5), reason="stock runs hooks for such a batch")
@pytest.mark.parametrize("kind", [list, Stream])
def test_a_none_on_one_rank_among_batches_that_accumulate(kind):
    class Corrupt(Job):
        accumulate, shards, epochs = 3, False, 2

        def train_dataloader(self):
            def collate(ids):
                return None if 4 in ids else torch.tensor(ids)

            return DataLoader(kind(range(rank(), 24, 2)), 2, collate_fn=collate)

    assert run(Corrupt, group_timeout=10) == run(Corrupt, mode="off")
