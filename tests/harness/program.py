"""A training program written without DDP, and three ways to run it: naively, by Lightning, and by patch_ddp."""

import contextlib
import inspect
import re
from types import SimpleNamespace

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint as torch_checkpoint

import lightning_ddp_patches

from .ranks import attempt, device, errors, launch
from .releases import LIGHTNING, make_manual, manual_backward, optimizers_of, rank_trainer

WIDTH = 16
SEVERAL_BUCKETS = {"bucket_cap_mb": 0.001}  # about one layer each


def block(outputs=WIDTH):
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, outputs))


def checkpoint(function, x):
    keywords = {"use_reentrant": True} if "use_reentrant" in inspect.signature(torch_checkpoint).parameters else {}
    return torch_checkpoint(function, x if x.requires_grad else x.clone().requires_grad_(), **keywords)


def no_loss():
    return torch.zeros((), device=device(), requires_grad=True)


class Program(nn.Module):
    """Has `loss(x, run)` for automatic optimization, or `step(x, optimizers, run)` for manual and plain."""

    ranks, steps, accumulate = 2, 5, 1
    plain = False
    clip = 0
    ddp = ()  # keyword arguments of the wrapper

    def __init__(self):
        super().__init__()
        self.stem, self.middle, self.head = block(), block(), block(1)

    def forward(self, x):
        return self.head(self.middle(self.stem(x)))

    def optimizers(self):
        return [sgd(self)]

    def prepare(self, wrapper):
        """Called with the DDP wrapper before the first step."""

    @property
    def is_manual(self):
        return hasattr(self, "step")


def sgd(*modules):
    # Momentum and weight decay tell a gradient that is None from one that is zero.
    parameters = [parameter for module in modules for parameter in module.parameters()]
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.01)


def build(program):
    torch.manual_seed(0)
    return program()


def batch(index):
    values = torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(100 * index + dist.get_rank()))
    return values.to(device(), non_blocking=True)


def weights(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def average(model):
    """The contract: the mean over ranks, and None where no rank has a gradient."""
    shared = [each for name, each in model.named_parameters() if name not in getattr(model, "kept_local", ())]
    pieces = []
    for parameter in shared:
        gradient = parameter.grad
        holds = [gradient is not None, gradient is not None and not gradient.is_sparse]
        values = torch.zeros_like(parameter) if gradient is None else gradient if holds[1] else gradient.to_dense()
        pieces.append(torch.cat([torch.tensor(holds).double(), values.detach().double().flatten()]))
    total = torch.cat(pieces)
    dist.all_reduce(total)
    for parameter, piece in zip(shared, total.split([len(piece) for piece in pieces])):
        if piece[0]:
            mean = torch.empty_like(parameter).copy_(piece[2:].view(parameter.shape) / dist.get_world_size())
            parameter.grad = mean if piece[1] else mean.to_sparse(1)


def take_mean_of_weights(model, optimizers):
    """The repair of bare gradients: if the weights have come apart, return True after averaging them and the states."""
    flat = torch.cat([parameter.detach().double().flatten() for parameter in model.parameters()])
    of_ranks = [torch.empty_like(flat) for _ in range(dist.get_world_size())]
    dist.all_gather(of_ranks, flat)
    if all(torch.equal(theirs, flat) for theirs in of_ranks):
        return False
    for optimizer in optimizers:
        for parameter in optimizer.param_groups[0]["params"]:
            momentum = optimizer.state[parameter].get("momentum_buffer")
            has_momentum = torch.tensor(float(momentum is not None))
            dist.all_reduce(has_momentum)
            if has_momentum and momentum is None:
                momentum = optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
            for tensor in [parameter.data, *([momentum] if has_momentum else [])]:
                dist.all_reduce(tensor)
                tensor.div_(dist.get_world_size())
    return True


def naive(program):
    """Return the weights that the contract asks for, from plain torch."""
    model = build(program)
    optimizers = model.optimizers()
    local, unaveraged, proofs = [], [], []

    @contextlib.contextmanager
    def no_sync():
        local.append(True)
        yield
        local.pop()

    def backward(loss, optimizer=None, **keywords):
        loss.backward(**keywords)
        if not local:
            average(model)

    def bare_backward(loss, optimizer=None):
        """Such gradients stay local until a batch has ended with different weights."""
        if proofs:
            backward(loss)
        else:
            loss.backward()
            unaveraged.append(not local)

    for index in range(model.steps):
        run = SimpleNamespace(rank=dist.get_rank(), index=index, model=model, no_sync=no_sync)
        run.backward, run.bare_backward = backward, bare_backward
        if model.is_manual:
            model.step(batch(index), optimizers, run)
            if any(unaveraged) and take_mean_of_weights(model, optimizers):
                proofs.append(index)
            unaveraged.clear()
            continue
        for run.optimizer, optimizer in enumerate(optimizers):
            with only_trainable(model, optimizer if optimizers[1:] else None):
                loss = model.loss(batch(index), run)
                if index % model.accumulate == 0:
                    optimizer.zero_grad()
                backward(no_loss() if loss is None else loss / model.accumulate)
                if (index + 1) % model.accumulate == 0 or index + 1 == model.steps:
                    if model.clip:
                        nn.utils.clip_grad_value_(model.parameters(), model.clip)
                    optimizer.step()
    return weights(model)


@contextlib.contextmanager
def only_trainable(model, optimizer):
    own = {id(each) for group in optimizer.param_groups for each in group["params"]} if optimizer else None
    frozen = [each for each in model.parameters() if own and each.requires_grad and id(each) not in own]
    for parameter in frozen:
        parameter.requires_grad_(False)
    yield
    for parameter in frozen:
        parameter.requires_grad_(True)


def module_for(model, package=pl):
    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.program = model
            if model.is_manual:
                make_manual(self)

        def configure_optimizers(self):
            return model.optimizers()

        def train_dataloader(self):
            return torch.utils.data.DataLoader(range(model.steps))

        def on_train_start(self):
            model.prepare(self.trainer.model)

        def configure_gradient_clipping(self, optimizer, *_, **__):
            if model.clip:
                nn.utils.clip_grad_value_(model.parameters(), model.clip)

        def training_step(self, _, index):
            return self.run_step(index, 0)

        def run_step(self, index, optimizer):
            run = SimpleNamespace(rank=dist.get_rank(), index=index, model=model, optimizer=optimizer, module=self)
            run.no_sync = self.trainer.model.no_sync
            run.backward = lambda loss, optimizer=None, **keywords: manual_backward(self, loss, optimizer, **keywords)
            run.bare_backward = lambda loss, optimizer=None: loss.backward()
            if not model.is_manual:
                return model.loss(batch(index), run)
            model.step(batch(index), optimizers_of(self), run)

    class ModuleWithOptimizerIndex(Module):
        def training_step(self, _, index, optimizer_idx):
            return self.run_step(index, optimizer_idx)

    if LIGHTNING < (1, 5) and model.clip:
        Module.on_after_backward = lambda self: self.configure_gradient_clipping(None)
    if model.is_manual:
        del Module.configure_gradient_clipping
    takes_index = len(model.optimizers()) > 1 and (LIGHTNING < (1, 3) or not model.is_manual)
    return ModuleWithOptimizerIndex() if takes_index else Module()


def wrapper_options(model):
    options = {**SEVERAL_BUCKETS, **dict(model.ddp)}
    # Older torch makes its first bucket this large whatever the cap is, which would be all of a test's model.
    dist._DEFAULT_FIRST_BUCKET_BYTES = min(1 << 20, int(options["bucket_cap_mb"] * (1 << 20)))
    return options


def fit(program, module=None, package=pl, **arguments):
    """Train by Lightning, and return the module."""
    module = module_for(build(program), package) if module is None else module
    model = module.program
    ddp = wrapper_options(model)
    trainer = rank_trainer(model.is_manual, ddp, package=package, accumulate_grad_batches=model.accumulate, **arguments)
    trainer.fit(module)
    return module


def by_patch_ddp(program):
    model = build(program)
    wrapper = lightning_ddp_patches.patch_ddp(DistributedDataParallel(model, **wrapper_options(model)))
    model.prepare(wrapper)
    optimizers = model.optimizers()
    for index in range(model.steps):
        run = SimpleNamespace(rank=dist.get_rank(), index=index, model=wrapper, no_sync=wrapper.no_sync)
        run.backward = lambda loss, optimizer=None, **keywords: loss.backward(**keywords)
        model.step(batch(index), optimizers, run)
    return model


def train(program):
    return by_patch_ddp(program) if build(program).plain else fit(program).program


def mismatch(expected, actual, exact=False):
    tolerance = {"rtol": 0, "atol": 0} if exact else {"rtol": 1e-4, "atol": 1e-5}
    return [name for name, value in expected.items() if not torch.allclose(actual[name], value, **tolerance)]


# How stock fails. The first that fits counts, since one rank's error makes the others lose it.
STOCK_ERRORS = {
    "marked twice": "Expected to mark a variable ready only once",
    "unfinished reduction": "Expected to have finished reduction|has parameters that were not used",
    "None refused": "returning None in distributed training is not supported",
    "undefined gradient": "Encountered gradient which is undefined|Expected sparse gradient to be defined",
    "sparse gradient": "Expected torch.FloatTensor, got torch.sparse|Expected CPUFloatType, got SparseCPUFloatType"
    "|Cannot access storage of SparseTensorImpl",
    "in-place on a leaf": "a leaf Variable that requires grad is being used in an in-place operation",
    "graph freed": "Trying to backward through the graph a second time",
    "mispaired collectives": r"op\.preamble\.length <= op\.nbytes|Received data size doesn't match",
    "waits in vain": r"gloo/transport/tcp/\S+\] (Timed out|Connection closed|Read error)|Application timeout caused",
}


def judge(ranks, kept_local=()):
    """Each rank's value is (reference weights, trained weights). Returns "right", or what went wrong."""
    text = errors(ranks).strip()
    if text:
        return next((name for name, pattern in STOCK_ERRORS.items() if re.search(pattern, text)), text)
    first = {name: value for name, value in ranks[0].value[1].items() if name not in kept_local}
    if any(mismatch(first, rank.value[1], exact=True) for rank in ranks):
        return "diverged"
    return "wrong" if any(mismatch(*rank.value) for rank in ranks) else "right"


def outcome(program, **settings):
    """A rank that waits in vain ends by its group's time-out, so that a hang is told from a slow test."""
    ranks = attempt(lambda: (naive(program), weights(train(program))), program.ranks, group_timeout=4, **settings)
    return judge(ranks, getattr(program, "kept_local", ()))


def assert_as_on_stock(function, count=2, may_warn=False, **options):
    """Each rank returns the same, to the bit, with the package off and on."""
    stock, patched = (launch(function, count, mode=mode, **options) for mode in ("off", "on"))
    assert [_comparable(rank.value) for rank in patched] == [_comparable(rank.value) for rank in stock]
    assert may_warn or not [message for rank in patched for message in rank.said("lightning_ddp_patches")]
    return patched


def _comparable(value):
    if isinstance(value, dict):
        return [(key, _comparable(each)) for key, each in value.items()]
    if isinstance(value, (list, tuple)):
        return [_comparable(each) for each in value]
    return (value.dtype, value.tolist()) if torch.is_tensor(value) else value


def assert_right(program, how=train, **settings):
    ranks = launch(lambda: (naive(program), weights(how(program))), program.ranks, **settings)
    assert judge(ranks, getattr(program, "kept_local", ())) == "right"
    assert not [message for rank in ranks for message in rank.said("diverged")]
    return ranks


def with_ddp(program, **ddp):
    """Return the program with these options for its wrapper."""
    return type(program.__name__, (program,), {"ddp": (*program.ddp, *ddp.items())})
