"""One rank asks to stop, and all have made the same steps."""

import pytest
import pytorch_lightning as pl
import torch
from harness.jobs import SAMPLES, Job, assert_as_replay, checkpoints, rank, run
from harness.ranks import attempt
from torch.utils.data import DataLoader


class AfterValidation(pl.Callback):
    def on_validation_end(self, trainer, module):
        module.at("validation")


def stopping(hook, after_steps, ranks=(1,), **changes):
    """Four steps an epoch, with a validation after each second."""

    class Stops(Job):
        epochs = 3

        def make_net(self):
            return torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 1))

        def options(self):
            return {"val_check_interval": 2, "callbacks": [checkpoints(), AfterValidation()]}

        def val_dataloader(self):
            return DataLoader(SAMPLES[:2])

        def validation_step(self, ids, index):
            self.notes["validated"].append(len(self.notes["steps"]))

        def at(self, name):
            if name == hook and rank() in ranks and len(self.notes["steps"]) == after_steps:
                self.trainer.should_stop = hook != "batch start"
                return True
            return False

        def training_step(self, ids, index):
            loss = super().training_step(ids, index)
            self.at("step")
            return loss

        def on_train_batch_start(self, *_):
            return -1 if self.current_epoch == 0 and self.at("batch start") else None

        def on_train_batch_end(self, *_):
            self.at("batch end")

        def on_train_epoch_end(self, outputs=None):
            self.at("epoch end")

    return type("Stops", (Stops,), changes)


@pytest.mark.parametrize(
    ("hook", "after_steps", "changes", "steps"),
    [
        ("step", 1, {}, 1),  # all ranks wait for the first notice
        ("step", 5, {}, 6),
        ("step", 4, {}, 4),
        ("batch end", 5, {}, 6),
        ("batch end", 4, {}, 4),
        ("validation", 2, {}, 2),
        ("epoch end", 4, {}, 4),
        ("step", 5, {"accumulate": 2}, 6),
        ("batch start", 1, {}, 2 + 8),
        ("batch start", 2, {}, 3 + 8),
        ("batch start", 3, {}, 12),
    ],
)
def test_one_rank_asks(hook, after_steps, changes, steps):
    job = stopping(hook, after_steps, **changes)
    first, second = notes = run(job)
    assert [len(each["steps"]) for each in notes] == [steps] * 2
    assert first.get("validated") == second.get("validated")
    if steps % job.accumulate == 0:
        assert_as_replay(job, notes)


@pytest.mark.parametrize("hook", ["step", "batch end", "validation", "batch start"])
def test_all_ranks_ask_as_on_stock(hook):
    job = stopping(hook, 2, ranks=(0, 1))
    assert run(job) == run(job, mode="off")


def test_the_other_ranks_end_after_an_exception_on_one():
    class Raises(stopping("never", 0)):
        def training_step(self, ids, index):
            if (rank(), self.current_epoch, index) == (1, 1, 1):
                raise ValueError("a bad sample")
            return super().training_step(ids, index)

    first, second = attempt(lambda: Raises().run())
    assert "ValueError: a bad sample" in second.error
    assert "Error" in first.error


def test_it_does_not_need_the_gradient_patches():
    job = stopping("batch end", 5, make_net=Job.make_net)
    notes = run(job, skip="manual_backward,automatic_backward")
    assert [len(each["steps"]) for each in notes] == [6, 6]
    assert_as_replay(job, notes)


def test_the_users_code_sees_the_flag_that_it_has_set():
    class Looks(stopping("step", 5)):
        def on_train_batch_end(self, *_):
            self.notes["flags"].append(self.trainer.should_stop)

    assert run(Looks)[1]["flags"] == [False] * 4 + [True] * 2
