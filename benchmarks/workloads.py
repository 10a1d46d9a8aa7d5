"""The models, and the variants of each that are compared."""

import io
import sys
from functools import partial
from typing import Callable, NamedTuple

import pytorch_lightning as pl
import torch
from harness.program import checkpoint
from harness.programs import Identity
from harness.releases import rank_trainer, running_ranks
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Timed(pl.LightningModule):
    def __init__(self, clock):
        super().__init__()
        self.clock = clock

    def on_train_batch_start(self, *_):
        self.clock.tick(self)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(range(self.clock.steps + 1))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


class Transformer(Timed):
    """12 layers, 38 MB."""

    def __init__(self, clock, around_layer=None, batch=16):
        super().__init__(clock)
        self.batch = batch  # sequences of 32 tokens
        self.embedding = nn.Linear(256, 256)
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0) for _ in range(12))
        self.around_layer = around_layer or (lambda layer, x: layer(x))

    def training_step(self, *_):
        x = self.embedding(torch.randn(32, self.batch, 256))
        for layer in self.layers:
            x = self.around_layer(layer, x)
        return x[..., 0].pow(2).mean()


class Tiny(Timed):
    def __init__(self, clock, parameters):
        super().__init__(clock)
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(parameters // 2))

    def training_step(self, *_):
        x = torch.randn(2, 4)
        for layer in self.layers:
            x = layer(x)
        return x.pow(2).mean()


class Narrow(Timed):
    """A real model's graph with next to no width. Its step is all Python and dispatch, as beside a fast GPU."""

    def __init__(self, clock, make_layer, depth, shape):
        super().__init__(clock)
        self.layers, self.x = nn.Sequential(*(make_layer() for _ in range(depth))), torch.randn(shape)

    def training_step(self, *_):
        return self.layers(self.x).pow(2).mean()


class MostlyFrozen(Narrow):
    """The narrow BERT beside 3,000 frozen tensors, which its optimizer holds too, as after `self.parameters()`."""

    def __init__(self, clock, **narrow):
        super().__init__(clock, **narrow)
        self.frozen = nn.ModuleList(nn.Linear(4, 4) for _ in range(1500)).requires_grad_(False)


class WithUnused(Narrow):
    """With a layer that the loss never reaches, as BERT's pooler often is."""

    def __init__(self, clock, **narrow):
        super().__init__(clock, **narrow)
        self.pooler = nn.Linear(8, 8)


class TenValues(Narrow):
    def training_step(self, *_):
        loss = super().training_step()
        for number in range(10):
            self.log(f"value{number}", loss.detach() + number, sync_dist=True)
        return loss


class ShortEpochs(Narrow):
    """Two batches an epoch, and a validation whose value an early stopping follows."""

    def train_dataloader(self):
        return torch.utils.data.DataLoader(range(2 * torch.distributed.get_world_size()))

    val_dataloader = train_dataloader

    def validation_step(self, *_):
        self.log("loss", self.training_step(), sync_dist=True)


def short_epochs(clock, with_defaults=False):
    """`with_defaults` keeps the Trainer's logger, checkpoints and progress bar."""
    stopping = pl.callbacks.EarlyStopping("loss", patience=clock.steps, mode="min")
    arguments = {"max_epochs": clock.steps // 2 + 1, "callbacks": [stopping]}
    ddp = {"find_unused_parameters": False}
    if with_defaults:
        sys.stdout = io.StringIO()  # for the bar
        trainer = pl.Trainer(**arguments, **running_ranks(ddp))
    else:
        trainer = rank_trainer(ddp=ddp, shards=True, **arguments)
    trainer.fit(ShortEpochs(clock, **_small))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        stages = [nn.Sequential(nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4), nn.ReLU()) for _ in range(3)]
        self.stages = nn.Sequential(*stages)

    def forward(self, x):
        return x + self.stages(x)


def network():
    """60 MB."""
    return nn.Sequential(*(part for _ in range(15) for part in (nn.Linear(1000, 1000), nn.Tanh())))


def gan_step(generator, critic, frozen_critic, optimizers, backward):
    fake = generator(torch.randn(8, 1000))
    optimizers[1].zero_grad()
    backward(critic(torch.cat([torch.randn(8, 1000), fake.detach()])).pow(2).mean())
    optimizers[1].step()
    frozen_critic.requires_grad_(False)
    optimizers[0].zero_grad()
    backward((frozen_critic(fake) - 1).pow(2).mean())
    optimizers[0].step()
    frozen_critic.requires_grad_(True)


class Gan(Timed):
    def __init__(self, clock):
        super().__init__(clock)
        self.generator, self.critic = network(), network()
        self.automatic_optimization = False

    def configure_optimizers(self):
        return [torch.optim.SGD(net.parameters(), lr=1e-3) for net in (self.generator, self.critic)]

    def training_step(self, *_):
        gan_step(self.generator, self.critic, self.critic, self.optimizers(), self.manual_backward)


def gan_by_hand(clock, **ddp):
    gan = Gan(clock)
    generator, critic = (DistributedDataParallel(net, **ddp) for net in (gan.generator, gan.critic))
    optimizers = gan.configure_optimizers()
    for _ in range(clock.steps + 1):
        clock.tick(gan)
        gan_step(generator, critic, gan.critic, optimizers, torch.Tensor.backward)


def lightning(model, accumulate=1, **ddp):
    ddp = {"find_unused_parameters": False, **ddp}
    return lambda clock: rank_trainer(ddp=ddp, accumulate_grad_batches=accumulate).fit(model(clock))


class Work(NamedTuple):
    steps_per_block: int
    ours: Callable
    baselines: dict  # all run with the package off
    mode: str = "on"


def against_strict_stock(model, accumulate=1, steps_per_block=None):
    train = lightning(model, accumulate)
    return Work(steps_per_block or accumulate, train, {"stock, find_unused_parameters=False": train})


def against_searching_stock(model, steps_per_block):
    """That is the default of Lightning 1.x."""
    train = lightning(model, find_unused_parameters=True)
    return Work(steps_per_block, train, {"stock, find_unused_parameters=True": train})


_small = {"make_layer": lambda: nn.Linear(8, 8), "depth": 4, "shape": (2, 8)}
_checkpointed = partial(Transformer, around_layer=checkpoint)
_narrow_resnet = partial(Narrow, make_layer=Residual, depth=18, shape=(2, 4, 2, 2))
_narrow_bert = partial(Narrow, make_layer=lambda: nn.TransformerEncoderLayer(8, 2, 8), depth=12, shape=(4, 2, 8))
_mostly_frozen = partial(MostlyFrozen, **_narrow_bert.keywords)
_static = lightning(partial(Transformer, batch=4), static_graph=True)
_short_epochs_with_defaults = partial(short_epochs, with_defaults=True)
_tolerant_gan = lightning(Gan, find_unused_parameters=True)

WORKS = {
    "transformer": against_strict_stock(Transformer),
    "small-batch": against_strict_stock(partial(Transformer, batch=4)),
    "accumulation": against_strict_stock(Transformer, accumulate=2),
    "function": against_strict_stock(partial(Transformer, around_layer=lambda layer, x: layer(Identity.apply(x)))),
    "static-graph": Work(1, _static, {"stock, static_graph=True": _static}),
    "host-resnet": against_strict_stock(_narrow_resnet, steps_per_block=8),
    "host-bert": against_strict_stock(_narrow_bert, steps_per_block=8),
    "host-bert-watched": against_strict_stock(_narrow_bert, steps_per_block=8)._replace(mode="watch"),
    "host-bert-off": against_strict_stock(_narrow_bert, steps_per_block=8)._replace(mode="off"),  # shows the noise
    "host-resnet-searching": against_searching_stock(_narrow_resnet, 8),
    "host-bert-searching": against_searching_stock(_narrow_bert, 8),
    "host-bert-unused": against_searching_stock(partial(WithUnused, **_narrow_bert.keywords), 8),
    "tiny-step": against_strict_stock(partial(Narrow, **_small), steps_per_block=20),  # the step of the next three
    "ten-values": against_strict_stock(partial(TenValues, **_small), steps_per_block=8),
    "short-epochs": Work(20, short_epochs, {"stock": short_epochs}),  # 15 blocks are 150 epochs
    "short-epochs-defaults": Work(20, _short_epochs_with_defaults, {"stock": _short_epochs_with_defaults}),
    "frozen-3000": against_strict_stock(_mostly_frozen, steps_per_block=8),
    "tiny-1000": against_searching_stock(partial(Tiny, parameters=1000), 6),
    "tiny-10000": against_searching_stock(partial(Tiny, parameters=10000), 1),
    "gan": Work(
        1,
        _tolerant_gan,
        {
            "torch by hand": gan_by_hand,
            "torch by hand, find_unused_parameters=True": partial(gan_by_hand, find_unused_parameters=True),
            "stock, find_unused_parameters=True": _tolerant_gan,
        },
    ),
    "checkpointing": Work(
        1, lightning(_checkpointed), {"stock, static_graph=True": lightning(_checkpointed, static_graph=True)}
    ),
}
