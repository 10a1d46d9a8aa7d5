"""A signal that arrives during backward is handled after the reduction, as on stock."""

import contextlib
import faulthandler
import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from harness import programs
from harness.program import build, module_for, train, weights
from harness.ranks import launch
from harness.releases import LIGHTNING, rank_trainer

SIGNALLED_STEP = 3


def signalled(number):
    """Rank 1's backward takes long, in C++ alone. Both ranks get the signal while rank 0 waits for it."""

    class Signalled(programs.Healthy):
        ddp, steps = programs.STRICT, 6

        def loss(self, x, run):
            loss = super().loss(x, run)
            if (run.index, run.rank) == (SIGNALLED_STEP, 1):
                wide, zeros = loss * torch.zeros(1200, 1200), torch.zeros(1200, 1200)
                for _ in range(4):
                    wide = wide @ zeros
                loss = loss + wide.sum()
            self.index = run.index
            return loss

    def on_before_backward(self, _):
        if self.program.index == SIGNALLED_STEP:
            dist.barrier()
            threading.Timer(0.05, os.kill, (os.getpid(), number)).start()

    module = module_for(build(Signalled))
    type(module).on_before_backward = on_before_backward
    return module


def gradients(module):
    return torch.cat([each.grad.flatten() for each in module.parameters()]).tolist()


def interrupted():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    module, trainer = signalled(signal.SIGINT), rank_trainer()
    with contextlib.suppress(SystemExit):
        trainer.fit(module)
    assert trainer.interrupted
    trainer.save_checkpoint("last.ckpt")  # its barrier meets no collective of the cut step
    return gradients(module), module.program.index


def terminated():
    module, seen = signalled(signal.SIGTERM), []

    def leave(*_):
        seen.append(gradients(module))
        raise SystemExit

    signal.signal(signal.SIGTERM, leave)
    with contextlib.suppress(SystemExit):
        rank_trainer().fit(module)
    dist.barrier()
    return seen[0], module.program.index


def checkpointed():
    module, trainer, seen = signalled(signal.SIGUSR1), rank_trainer(), []

    def save(*_):
        seen.append((gradients(module), module.program.index))
        trainer.save_checkpoint("requeue.ckpt")

    signal.signal(signal.SIGUSR1, save)
    trainer.fit(module)
    assert os.path.exists("requeue.ckpt")
    assert signal.getsignal(signal.SIGUSR1) is save
    return (*seen[0], {name: each.tolist() for name, each in weights(module).items()})


@pytest.mark.skipif(LIGHTNING < (1, 4), reason="it has no on_before_backward")
@pytest.mark.parametrize("job", [interrupted, terminated, checkpointed])
@pytest.mark.slow
def test_the_handler_finds_averaged_gradients_on_both_engines(job):
    def run():
        result = job()
        time.sleep(0.1)  # so that no rank leaves while its peer still reads
        return result

    stock = [rank.value for rank in launch(run, mode="off", timeout=40)]
    assert stock[0] == stock[1]
    assert stock[0][1] == SIGNALLED_STEP
    for engine in ("", "full_engine"):
        assert [rank.value for rank in launch(run, enable=engine, timeout=40)] == stock


def test_a_handler_that_c_code_has_put_in_front_of_pythons_stays():
    def run():
        heard = []
        signal.signal(signal.SIGUSR1, lambda *_: heard.append(True))
        with open(f"dump{dist.get_rank()}", "w+") as dump:
            faulthandler.register(signal.SIGUSR1, dump, chain=True)
            train(programs.Ppo)  # not by Lightning, whose teardown sets every handler again
            os.kill(os.getpid(), signal.SIGUSR1)
            time.sleep(0.1)
            dump.seek(0)
            return heard, "most recent call first" in dump.read()

    assert launch(run)[0].value == ([True], True)
