"""What Lightning's loop sees of a batch that some ranks skip. test_contract.py checks the weights."""

from types import SimpleNamespace

import pytorch_lightning as pl
import torch
from harness import programs
from harness.program import build, fit, mismatch, module_for, weights
from harness.ranks import launch
from harness.releases import LIGHTNING, quiet


class Skips(programs.Healthy):
    def loss(self, x, run):
        skips = run.index == 3 or (run.index, run.rank) == (1, 1)
        return None if skips else {"loss": super().loss(x, run), "index": torch.tensor(run.index)}


def test_the_stand_in_loss_is_in_no_output():
    def outputs():
        module, seen = module_for(build(Skips)), []
        if LIGHTNING < (2, 0):
            type(module).training_epoch_end = lambda self, outputs: seen.extend(outputs)
        else:
            type(module).on_train_batch_end = lambda self, output, *_: seen.extend([output] if output else [])
        fit(None, module)
        return [int(output["index"]) for output in seen]

    assert [rank.value for rank in launch(outputs)] == [[0, 1, 2, 4], [0, 2, 4]]


def test_a_batch_that_every_rank_skips_is_as_on_one_device():
    class SameData(programs.Healthy):
        def loss(self, x, run):
            return None if run.index == 2 else super().loss(torch.ones_like(x), run)

    def both():
        alone = module_for(build(SameData))
        type(alone).training_step = lambda self, _, i: self.program.loss(torch.ones(4, 16), SimpleNamespace(index=i))
        pl.Trainer(max_epochs=1, **({"devices": 1} if LIGHTNING >= (2, 0) else {}), **quiet()).fit(alone)
        return mismatch(weights(alone), weights(fit(SameData)), exact=True)

    assert [rank.value for rank in launch(both)] == [[], []]
