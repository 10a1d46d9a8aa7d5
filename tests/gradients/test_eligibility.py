"""What depends on torch's own reducer keeps it, and the log says why."""

import os

import pytest
import pytorch_lightning as pl
import torch.distributed as dist
from harness import programs
from harness.program import build, fit, mismatch, module_for, weights
from harness.ranks import launch
from harness.releases import LIGHTNING, TORCH, strategy_class
from harness.verdicts import logged
from torch.nn.parallel import DistributedDataParallel

from lightning_ddp_patches.patching.versions import release_of
from lightning_ddp_patches.releases.lightning import internals_of


def assert_left_stock(function, reason):
    stock, patched = (launch(lambda: logged(function), mode=mode) for mode in ("off", "on"))
    assert not mismatch(stock[0].value[0], patched[0].value[0], exact=True)
    assert reason in " ".join([*patched[0].value[1], *patched[0].warnings])
    assert not patched[0].said("diverged")


@pytest.mark.skipif(TORCH < (1, 10), reason="the hook needs NCCL")
@pytest.mark.parametrize("step", [None, 2])
def test_post_local_sgd_registered_before_or_during_training(step):
    from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local_sgd

    def register(wrapper):
        alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
        wrapper.register_comm_hook(local_sgd.PostLocalSGDState(None, alone, 1), local_sgd.post_localSGD_hook)

    class Local(programs.Healthy):
        ddp = programs.FIND_UNUSED

        def prepare(self, wrapper):
            if step is None:
                register(wrapper)

        def loss(self, x, run):
            if (run.index, run.module.current_epoch) == (step, 0):
                register(run.module.trainer.model)
            return super().loss(x, run)

    assert_left_stock(lambda: weights(fit(Local, max_epochs=2)), "post_localSGD_hook")


@pytest.mark.skipif(LIGHTNING < (1, 6), reason="no _setup_model to override")
def test_an_unknown_forward():
    class Custom(DistributedDataParallel):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    class Strategy(strategy_class()):
        def _setup_model(self, model):
            return Custom(model)

    assert_left_stock(lambda: weights(fit(programs.Healthy, strategy=Strategy)), "Custom overrides forward")


@pytest.mark.skipif(not (1, 6) <= LIGHTNING < (2, 5), reason="Join does not work on this stock release")
def test_join_with_uneven_batches():
    def uneven():
        module = module_for(build(programs.Healthy))
        module.program.steps = 3 + 2 * dist.get_rank()
        contexts = []

        def start(self):
            contexts.append(self.trainer.model.join())
            contexts[0].__enter__()

        type(module).on_train_epoch_start = start
        type(module).on_train_epoch_end = lambda self: contexts[0].__exit__(None, None, None)
        return weights(fit(None, module))

    assert_left_stock(uneven, "Join")


def test_a_loop_that_we_do_not_hear_is_reported():
    def unheard():
        hooks = internals_of(release_of(pl.__version__)).hooks
        owner = hooks.owner("pytorch_lightning")
        setattr(owner, hooks.name, vars(owner)[hooks.name].__wrapped__)
        return weights(fit(programs.Healthy))

    assert_left_stock(
        lambda: unheard() if os.environ["LIGHTNING_DDP_PATCHES"] == "on" else weights(fit(programs.Healthy)),
        "does not call on_train_batch_start",
    )


def test_a_strategy_that_is_known_to_treat_gradients_itself():
    strategy = type("ShardedAtHome", (strategy_class(),), {"__module__": "pytorch_lightning.fork"})
    assert_left_stock(lambda: weights(fit(programs.Healthy, strategy=strategy)), "ShardedAtHome")
