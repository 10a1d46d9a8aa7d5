"""Seeded random training programs."""

import contextlib
import random

import torch
from torch import nn

from . import hooks
from .program import WIDTH, Program, checkpoint, no_loss, sgd
from .programs import Identity, OwnCheckpoint, SumOverRanks
from .releases import LIGHTNING

LAYERS = 6


def generate(seed, ranks, holds_all=False):
    """Return a program. Unless every backward is to be held, it has none of the faults that need that."""
    choose = random.Random(seed)
    style = choose.choice(["automatic", "manual", "manual", "plain"])
    optimizer_count = 1 if style == "automatic" and LIGHTNING >= (2, 0) else choose.choice([1, 1, 2, 3])
    by_rank, by_step = choose.random() < 0.6, choose.random() < 0.6
    collectives = choose.random() < 0.25
    hooked, freezes = (
        choose.random() < 0.2,
        choose.random() < 0.4 and not (style == "automatic" and optimizer_count > 1),
    )
    bare = style == "manual" and choose.random() < 0.15
    to_none = choose.random() < 0.5
    # A graph that stays for some steps is learned, and the next one is then a surprise.
    steps_alike = choose.choice([1, 1, 6])
    # A backward with a checkpoint is held, so many programs have none, or none at first.
    first_checkpoint = random.Random(f"checkpoints {seed}").choice([0, 3, 99, 99])

    if collectives and not holds_all:
        by_rank, first_checkpoint = False, 99

    def dice(run, *purpose, shared=False):
        return random.Random(
            repr((seed, run.index // steps_alike * by_step, not shared and run.rank * by_rank, purpose))
        )

    class Generated(Program):
        steps, plain = 6 if steps_alike == 1 else 14, style == "plain"
        accumulate = choose.choice([1, 2, 3]) if style == "automatic" else 1
        ddp = (
            ("find_unused_parameters", choose.random() < 0.5),
            ("gradient_as_bucket_view", choose.random() < 0.3),
            ("bucket_cap_mb", choose.choice([0.001, 0.004, 25])),
        )

        def __init__(self):
            nn.Module.__init__(self)
            self.layers = nn.ModuleList([nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)]).double()
            if seed % 3 == 0:
                self.layers[1].weight = self.layers[1 + optimizer_count].weight
            if freezes:
                self.layers[0].requires_grad_(False)

        def optimizers(self):
            return [sgd(self.layers[number::optimizer_count]) for number in range(optimizer_count)]

        def prepare(self, wrapper):
            if hooked:
                hooks.register(wrapper, [], hooks.logging_hook)

        def forward(self, x, run, turn):
            x = x.double().requires_grad_()
            for part in range(2):
                x = self.chain(dice(run, turn, part), 0 if run.index >= first_checkpoint else 2)(x)
                x = SumOverRanks.apply(x) if collectives and part == 0 else x
            if style != "automatic":  # there a backward synchronises only if it reaches a parameter
                x = x + self.layers[-1].bias
            return x.pow(2).mean()

        def chain(self, roll, depth):
            links = []
            for _ in range(roll.randint(1, 3)):
                kind = roll.choice(["layer"] * 5 + ["function", "nothing"] + ["checkpoint", "own"] * (depth < 2))
                if kind == "layer":
                    links += [roll.choice(list(self.layers)), torch.tanh]
                elif kind == "function":
                    links.append(Identity.apply)
                elif kind != "nothing":
                    wrap, inner = (
                        checkpoint if kind == "checkpoint" else OwnCheckpoint.apply,
                        self.chain(roll, depth + 1),
                    )
                    links.append(lambda x, wrap=wrap, inner=inner: wrap(inner, x))

            def apply(x):
                for link in links:
                    x = link(x)
                return x * 1

            return apply

        def thaw(self, run):
            if freezes:
                self.layers[0].requires_grad_(run.index >= 3)

        def objective(self, x, run, turn):
            self.thaw(run)
            if freezes:
                roll = dice(run, "freeze", turn, shared=True)
                for layer in self.layers[1:-1]:
                    layer.requires_grad_(roll.random() < 0.7)
            if not (collectives or self.plain) and dice(run, "bad batch", turn).random() < 0.1:
                return no_loss()
            return (run.model if self.plain else self)(x, run, turn)

    def loss(self, x, run):
        self.thaw(run)  # on every rank, also on one that is about to return None
        # With several optimizers, releases differ in what they leave toggled after a None.
        if optimizer_count == 1 and not collectives and dice(run, "none").random() < 0.15:
            return None
        return self.objective(x, run, run.optimizer)

    def step(self, x, optimizers, run):
        for number, optimizer in enumerate(optimizers):
            roll = dice(run, "turn", number, shared=True)
            if roll.random() < 0.2:
                continue
            for parameter in self.parameters() if to_none else ():
                parameter.grad = None
            optimizer.zero_grad()
            count = roll.randint(1, 3)
            for turn in range(count):
                local = turn + 1 < count and roll.random() < 0.5
                with run.no_sync() if local else contextlib.nullcontext():
                    (run.bare_backward if bare else run.backward)(self.objective(x, run, (number, turn)), optimizer)
            optimizer.step()

    setattr(Generated, *(("loss", loss) if style == "automatic" else ("step", step)))
    Generated.ranks = ranks
    return Generated
