"""A batch that every rank skips. test_contract.py and compat/ check those that only some do."""

from types import SimpleNamespace

import pytorch_lightning as pl
import torch
from harness import programs
from harness.program import build, fit, mismatch, module_for, weights
from harness.ranks import launch
from harness.releases import LIGHTNING, quiet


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
