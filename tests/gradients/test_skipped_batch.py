"""A batch that every rank skips. test_contract.py and compat/ check those that only some do."""

from types import SimpleNamespace

import pytest
import pytorch_lightning as pl
import torch
from harness import jobs, programs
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


@pytest.mark.skipif(not (1, 4) <= LIGHTNING < (2, 0), reason="it takes one optimizer, or sums a step's losses")
@pytest.mark.parametrize("skippers", [(0,), (0, 1)])
def test_the_second_optimizer_keeps_what_it_has_accumulated(skippers):
    class Two(jobs.Job):
        accumulate = 2

        def make_net(self):
            return torch.nn.ModuleList([jobs.Job.make_net(self), jobs.Job.make_net(self)])

        def configure_optimizers(self):
            return [torch.optim.SGD(net.parameters(), 0.05) for net in self.net]

        def options(self):
            return {"ddp": {"find_unused_parameters": True}}

        def training_step(self, ids, index, optimizer_idx):
            loss = (self.net[optimizer_idx](jobs.features(ids)) - 1).pow(2).mean()
            is_skipped = optimizer_idx == 1 and index % 2 and jobs.rank() in skippers
            return self.skip(loss) if is_skipped else loss

        def skip(self, loss):
            return None

    times_zero = jobs.run(jobs.variant(Two, skip=lambda self, loss: 0 * loss), mode="off")
    assert [each["weights"] for each in jobs.run(Two)] == [pytest.approx(times_zero[0]["weights"], abs=1e-6)] * 2
