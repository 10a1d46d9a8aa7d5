"""What users do around a fit still works."""

import contextlib
import copy
import gc
import os
import pickle
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
import wrapt
from harness import jobs, programs
from harness.program import WIDTH, assert_as_on_stock, batch, block, build, fit, mismatch, module_for, naive, weights
from harness.ranks import launch
from harness.releases import LIGHTNING, quiet, rank_trainer

from lightning_ddp_patches import ParameterReport
from lightning_ddp_patches.gradients.reducer import Reducer


class Model(pl.LightningModule):
    """At the top level, so that it pickles."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.lr = block(1), 0.01

    def forward(self, x):
        return self.layers(x)

    def training_step(self, _, index):
        return self(batch(index)).pow(2).mean()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(range(30))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def same_on_stock(function):
    return assert_as_on_stock(function)[0].value


def output(model):
    return model(torch.ones(WIDTH)).item()


def test_a_model_and_a_trainer_pickle_and_copy_before_a_fit():
    def copies():
        trainer = rank_trainer(callbacks=[ParameterReport()], max_steps=3)
        outputs = []
        for duplicate in (copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))):
            model = duplicate(Model())
            duplicate(trainer).fit(model)
            outputs.append(output(model))
        return outputs

    first, second = same_on_stock(copies)
    assert first == second != output(Model())


class CopiesItself(Model):
    def on_train_batch_start(self, _, index, *__):
        if index == 2:
            self.copies = [output(copy.deepcopy(self.layers)), output(pickle.loads(pickle.dumps(self.layers)))]
            with contextlib.suppress(TypeError, AttributeError, NotImplementedError):  # as on some stock releases
                self.copies.append(output(copy.deepcopy(self)))


def test_copying_during_and_after_a_fit():
    def copies():
        model = CopiesItself()
        rank_trainer(max_steps=4).fit(model)
        model.trainer = None
        return [*model.copies, output(pickle.loads(pickle.dumps(model)))]

    assert len(set(same_on_stock(copies))) == 2


def test_torchscript_export_after_a_fit():
    def exported():
        model, trainer = Model(), rank_trainer(max_steps=3)
        trainer.fit(model)
        assert output(model.to_torchscript()) == output(model)
        return output(model)

    same_on_stock(exported)


def test_lr_find_and_then_fit():
    def tuned():
        model, trainer = Model(), rank_trainer(max_steps=3)
        # Before 2.0 it is for one device.
        alone = {"default_root_dir": f"rank{dist.get_rank()}", **quiet()}
        if LIGHTNING < (2, 0):
            with mock.patch.dict(os.environ, clear=True):
                losses = pl.Trainer(**alone).tuner.lr_find(model, num_training=8).results["loss"]
        else:
            losses = pl.tuner.Tuner(trainer).lr_find(model, num_training=8, update_attr=False).results["loss"]
        trainer.fit(model)
        return losses, output(model)

    assert len(same_on_stock(tuned)[0]) >= 7


def test_a_second_fit_is_repaired_too_and_the_first_is_freed():
    class Twice(programs.Unfreezing):
        steps = 4

        def optimizers(self):
            return [torch.optim.SGD(self.parameters(), lr=0.05)]

    def both():
        reference, module = build(Twice), module_for(build(Twice))
        for _ in range(2):
            expected = naive(lambda: reference)
            fit(None, module)
            assert not [each for each in gc.get_objects() if type(each) is Reducer]
        return mismatch(expected, weights(module.program))

    assert [rank.value for rank in launch(both)] == [[], []]


def test_a_wrapper_that_outlives_its_fit_averages_as_stock():
    class Keeps(Model):
        def on_train_start(self):
            self.kept = [self.trainer.model]

    def later():
        model = Keeps()
        rank_trainer(max_steps=2).fit(model)
        model.kept[0].reducer.prepare_for_backward([model(batch(0))])
        return isinstance(model.kept[0].reducer, dist.Reducer)

    assert same_on_stock(later)


def test_one_rank_alone():
    (rank,) = launch(
        lambda: mismatch(naive(programs.CheckpointedGan), weights(fit(programs.CheckpointedGan).program)), 1
    )
    assert rank.value == []


@pytest.mark.skipif(LIGHTNING < (1, 3), reason="it steps a manual job's schedulers itself")
def test_no_class_of_the_users_is_changed_and_their_objects_are_saved_without_us():
    class Descent(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    class Plateau(torch.optim.lr_scheduler.ReduceLROnPlateau):
        def step(self, metrics):
            self.seen = float(metrics)

    class Stopping(pl.callbacks.EarlyStopping):
        def on_validation_end(self, *_):
            pass

    class Own(jobs.Job):
        is_manual = True

        def options(self):
            return {"callbacks": [Stopping("none", strict=False)]}

        def configure_optimizers(self):
            optimizer = Descent(self.parameters(), 0.1)
            self.plateau = Plateau(optimizer)
            return [optimizer], [{"scheduler": self.plateau, "monitor": "none"}]

        def training_step(self, ids, index):
            self.manual_backward(self.loss(ids))
            self.optimizers().step()
            self.plateau.step(0.5)
            methods = [each for kind in (Descent, Plateau, Stopping, Own) for each in vars(kind).values()]
            self.notes["wrapped"] += [each for each in methods if isinstance(each, wrapt.ObjectProxy)]
            self.notes["state"] = {key: each for key, each in self.plateau.state_dict().items() if callable(each)}
            self.notes["seen"] = self.plateau.seen

    assert [(each["wrapped"], each["state"], each["seen"]) for each in jobs.run(Own)] == [([], {}, 0.5)] * 2
