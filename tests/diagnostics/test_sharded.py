"""Under FSDP2 no patch touches the gradients, but the checks that need no whole weights still run."""

import pytest
import pytorch_lightning as pl
import torch
from harness.jobs import Job, rank, size, variant
from harness.releases import LIGHTNING, TORCH, quiet, running_ranks
from harness.verdicts import observe

pytestmark = pytest.mark.skipif(LIGHTNING < (2, 4) or TORCH < (2, 6), reason="it has no FSDP2")


class Sharded(Job):
    rates = (0.1, 0.1)

    def make_trainer(self):
        environment = running_ranks()["strategy"].cluster_environment
        strategy = pl.strategies.ModelParallelStrategy(data_parallel_size=size(), tensor_parallel_size=1)
        strategy.cluster_environment = environment
        return pl.Trainer(max_epochs=2, accelerator="cpu", devices=size(), strategy=strategy, **quiet())

    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.net.parameters(), self.rates[rank()])

    def weights(self):
        return []


@pytest.mark.parametrize("mode", ["on", "audit"])
def test_rates_that_differ_are_found(mode):
    outcome = observe(variant(Sharded, rates=(0.1, 0.0001)), mode)
    assert "rates-differ" in outcome.codes
    assert "0.1 on rank 0 and 0.0001 on rank 1" in outcome.finding("rates-differ")


def test_the_audit_says_what_it_has_checked():
    outcome = observe(Sharded)
    assert outcome.codes == []
    assert {"rates-differ", "same-batches", "data-differs", "settings-differ"} <= set(outcome.run["checked"])
    assert "weights-differ" in outcome.run["not_checked"]
