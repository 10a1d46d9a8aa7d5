"""Seeded jobs of the kind that people run every day, for Lightning 1.6 and later. Not all of them work on stock."""

import copy
import io
import os
import random
import time
from unittest import mock

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset

from .releases import LIGHTNING, quiet, running_ranks

WIDTH = 8
callbacks = pl.callbacks


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x[None])[0][0]


class Lookup(nn.Embedding):
    def forward(self, x):
        return x + super().forward(x.argmax(1))


class Recomputed(nn.Linear):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class Twice(nn.Linear):
    def forward(self, x):
        return super().forward(super().forward(x))


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples[dist.get_rank() :: dist.get_world_size()]

    def __iter__(self):
        return iter(self.samples)


class Alone(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 1)

    def training_step(self, x, index):
        return self.layer(x).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


LAYERS = [
    lambda: nn.Linear(WIDTH, WIDTH),
    lambda: nn.Linear(WIDTH, WIDTH).requires_grad_(False),
    lambda: nn.utils.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    lambda: nn.BatchNorm1d(WIDTH),
    lambda: nn.LayerNorm(WIDTH),
    lambda: nn.Dropout(0.2),
    lambda: Recurrent(WIDTH, WIDTH),
    lambda: Lookup(WIDTH, WIDTH),
    lambda: Recomputed(WIDTH, WIDTH),
    lambda: Twice(WIDTH, WIDTH),
]
OPTIMIZERS = [
    lambda parameters: torch.optim.SGD(parameters, 0.05, momentum=0.9, weight_decay=0.01),
    lambda parameters: torch.optim.Adam(parameters, 0.01),
    lambda parameters: torch.optim.AdamW([{"params": parameters[:1], "lr": 0.02}, {"params": parameters[1:]}]),
    lambda parameters: torch.optim.RMSprop(parameters, 0.001),
    lambda parameters: torch.optim.LBFGS(parameters, 0.1, max_iter=2, tolerance_change=0),
    lambda parameters: ZeroRedundancyOptimizer(parameters, torch.optim.Adam, lr=0.01),
]
SCHEDULERS = [
    lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5),
    lambda optimizer: {"scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9), "interval": "step"},
    lambda optimizer: {
        "scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0),
        "monitor": "loss",
    },
]
CALLBACKS = [
    lambda: callbacks.ModelCheckpoint(monitor="loss", save_last=True),
    lambda: callbacks.ModelCheckpoint(every_n_train_steps=3, save_top_k=-1),
    lambda: callbacks.EarlyStopping("loss", min_delta=9, patience=1, strict=False),
    lambda: callbacks.LearningRateMonitor(),
    lambda: callbacks.StochasticWeightAveraging(swa_lrs=0.01, swa_epoch_start=1),
    lambda: callbacks.GradientAccumulationScheduler({1: 2}),
    lambda: callbacks.ModelPruning(
        "l1_unstructured", amount=0.1, parameter_names=["bias"], use_lottery_ticket_hypothesis=False
    ),
    lambda: callbacks.Timer("00:01:00:00"),
    lambda: callbacks.ModelSummary(max_depth=-1),
]
TRAINER_OPTIONS = [
    {"accumulate_grad_batches": 2},
    {"accumulate_grad_batches": 3},
    {"gradient_clip_val": 0.1},
    {"limit_train_batches": 5},
    {"max_steps": 7},
    {"val_check_interval": 3},
    {"check_val_every_n_epoch": 2},
    {"precision": "bf16-mixed" if LIGHTNING >= (2, 0) else "bf16"},
    {"precision": 64},
    {"reload_dataloaders_every_n_epochs": 1},
    {"detect_anomaly": True},
    {"profiler": "simple"},
    {"overfit_batches": 2},
    {"fast_dev_run": 3},
    {"log_every_n_steps": 1},
    {"deterministic": True},
]
DDP_OPTIONS = [
    {"find_unused_parameters": True},
    {"find_unused_parameters": False},
    {"gradient_as_bucket_view": True},
    {"bucket_cap_mb": 0.0005},
    {"broadcast_buffers": False},
    {"static_graph": True, "find_unused_parameters": False},
]
LOADER_OPTIONS = [
    {"shuffle": True},
    {"drop_last": True},
    {"num_workers": 1},
    {"num_workers": 1, "persistent_workers": True},
]


def own_fit(_):
    with mock.patch.dict(os.environ, clear=True):
        trainer = pl.Trainer(max_steps=2, accelerator="cpu", devices=1, **quiet())
        trainer.fit(Alone(), DataLoader(torch.ones(2, 1)))


def saliency(module):
    x = torch.ones(4, WIDTH, dtype=module.head.weight.dtype, requires_grad=True)
    torch.autograd.grad(module.head(x).sum(), x)


def load_scorer(module):
    module.scorers["quality"] = nn.Linear(WIDTH, WIDTH).requires_grad_(False)


RANK_ZERO_DOES = [
    lambda module: time.sleep(0.6),
    load_scorer,
    saliency,
    own_fit,
    lambda module: nn.Linear(1, 1)(torch.ones(1)).sum().backward(),
    lambda module: copy.deepcopy(module.head),
    lambda module: torch.save(module.state_dict(), io.BytesIO()),
    lambda module: module.trainer.model.reducer.get_backward_stats(),
    lambda module: module.trainer.model._get_ddp_logging_data(),
]
HOOKS = [
    "on_train_start",
    "on_train_epoch_start",
    "on_train_batch_start",
    "on_after_backward",
    "on_train_batch_end",
    "on_train_end",
]


class Job(pl.LightningModule):
    def __init__(self, dice):
        super().__init__()
        self.scorers = nn.ModuleDict()
        self.body = nn.Sequential(nn.Linear(WIDTH, WIDTH), *(dice.choice(LAYERS)() for _ in range(dice.randint(1, 4))))
        self.head = nn.Linear(WIDTH, 1)
        self.style = dice.choice(["automatic"] * 3 + ["manual", "closure", "toggled"])
        self.automatic_optimization = self.style == "automatic"
        self.optimizer_kind = dice.randrange(len(OPTIMIZERS))
        self.scheduler_kinds = some(dice, range(len(SCHEDULERS)), 1) if self.automatic_optimization else []
        self.compresses, self.syncs_logs = dice.random() < 0.15, dice.random() < 0.5

    def configure_optimizers(self):
        parts = [[self.body], [self.head]] if self.style == "toggled" else [[self.body, self.head]]
        optimizers = [
            OPTIMIZERS[self.optimizer_kind]([p for each in part for p in each.parameters()]) for part in parts
        ]
        return optimizers, [SCHEDULERS[kind](optimizers[0]) for kind in self.scheduler_kinds]

    def on_train_start(self):
        if self.compresses:
            self.trainer.model.register_comm_hook(None, default_hooks.fp16_compress_hook)

    def loss(self, x):
        return (self.head(self.body(x["samples"] if isinstance(x, dict) else x)) - 1).pow(2).mean()

    def training_step(self, x, index):
        if self.automatic_optimization:
            loss = self.loss(x)
            self.log("training", loss, on_epoch=True, sync_dist=self.syncs_logs)
            return loss
        for optimizer in self.optimizers() if self.style == "toggled" else [self.optimizers()]:

            def closure(optimizer=optimizer):
                optimizer.zero_grad()
                loss = self.loss(x)
                self.manual_backward(loss)
                return loss

            if self.style == "manual":
                closure()
                optimizer.step()
            else:
                with optimizer.toggle_model():
                    optimizer.step(closure=closure)
        return None

    def validation_step(self, x, index):
        self.log("loss", self.loss(x), sync_dist=True)

    test_step = validation_step


def some(dice, choices, most):
    return dice.sample(list(choices), dice.randint(0, most))


def merged(options):
    return {key: value for each in options for key, value in each.items()}


def on_rank_zero(hook, action):
    def once(self, trainer, module, *_, **__):
        if (
            trainer.is_global_zero
            and not hasattr(self, "is_done")
            and (trainer.global_step >= 4 or "batch" not in hook)
        ):
            self.is_done = True
            with torch.random.fork_rng(devices=[]), torch.enable_grad():
                action(module)

    return type("RankZero", (pl.Callback,), {hook: once})()


def run(seed):
    """The weights, the last metrics, and whether stock repeats an epoch's order."""
    dice = random.Random(seed)
    torch.manual_seed(seed)
    module, samples = Job(dice), torch.randn(dice.choice([48, 70]), WIDTH)
    loader = DataLoader(samples, batch_size=4, **merged(some(dice, LOADER_OPTIONS, 2)))
    training = dice.choice([loader, loader, {"samples": loader}, DataLoader(Stream(samples), batch_size=4)])
    options = {"max_epochs": dice.randint(1, 3), **merged(some(dice, TRAINER_OPTIONS, 3))}
    if not module.automatic_optimization:
        options = {key: value for key, value in options.items() if not key.startswith(("accumulate", "gradient"))}
    options["logger"] = dice.choice([True, True, False, pl.loggers.CSVLogger("csv")])
    chosen = [make() for make in some(dice, CALLBACKS, 2)]
    chosen += [on_rank_zero(dice.choice(HOOKS), action) for action in some(dice, RANK_ZERO_DOES, 3)]
    ddp = merged(some(dice, DDP_OPTIONS, 2) + DDP_OPTIONS[:1] * (module.style == "toggled"))
    trainer = pl.Trainer(callbacks=chosen, **options, **running_ranks(ddp))
    validation = DataLoader(samples[:16], batch_size=4)
    trainer.fit(module, training, validation)
    module.scorers.clear()

    afterwards = dice.choice(["nothing", "nothing", "test", "fit", "resume"])
    if afterwards == "test":
        trainer.test(module, loader, verbose=False)
    elif afterwards != "nothing":
        trainer.save_checkpoint("saved.ckpt")
        dist.barrier()
        trainer = pl.Trainer(max_epochs=trainer.current_epoch + 1, **running_ranks(ddp))
        trainer.fit(module.float(), training, validation, ckpt_path="saved.ckpt" if afterwards == "resume" else None)
    weights = {name: each.detach().float().numpy().tobytes() for name, each in module.named_parameters()}
    repeats = (isinstance(training, dict) and LIGHTNING < (2, 0)) or (afterwards == "resume" and loader.num_workers > 0)
    return weights, {name: repr(float(value)) for name, value in trainer.callback_metrics.items()}, repeats
