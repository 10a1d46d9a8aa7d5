"""Training steps that are correct on one device."""

import torch
import torch.distributed as dist
from torch import nn

from .program import WIDTH, Program, block, checkpoint, no_loss, sgd

FIND_UNUSED = (("find_unused_parameters", True),)
STRICT = (("find_unused_parameters", False),)


def descend(run, loss, optimizer):
    optimizer.zero_grad()
    run.backward(loss, optimizer)
    optimizer.step()


class Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Explodes(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise RuntimeError("out of memory")


class SumOverRanks(torch.autograd.Function):
    """Has a collective in its backward, as SyncBatchNorm has."""

    @staticmethod
    def forward(ctx, x):
        total = x.clone()
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx, gradient):
        total = gradient.clone()
        dist.all_reduce(total)
        return total


class OwnCheckpoint(torch.autograd.Function):
    """A project's own re-entrant checkpoint, which holds on to torch's function from before any patch."""

    run_backward = staticmethod(torch.autograd.backward)

    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.x = function, x.detach().requires_grad_()
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            OwnCheckpoint.run_backward(ctx.function(ctx.x), gradient)
        return None, ctx.x.grad


class Healthy(Program):
    def loss(self, x, run):
        return self(x).pow(2).mean()


class Accumulating(Healthy):
    accumulate, steps = 2, 6


class HarmlessFunction(Program):
    def loss(self, x, run):
        return self.head(self.middle(Identity.apply(self.stem(x)))).pow(2).mean()


class CollectiveInBackward(Program):
    def loss(self, x, run):
        return self.head(self.middle(SumOverRanks.apply(self.stem(x)))).pow(2).mean()


class Checkpointed(Program):
    ddp = STRICT

    def loss(self, x, run):
        return self.head(checkpoint(self.middle, self.stem(x))).pow(2).mean()


class SharedCheckpoint(Program):
    """ALBERT: one layer, checkpointed twice and also used in the open."""

    ddp = FIND_UNUSED

    def loss(self, x, run):
        hidden = checkpoint(self.middle, checkpoint(self.middle, self.stem(x)))
        return self.head(self.middle(hidden)).pow(2).mean()


class SharedCheckpointAsViews(SharedCheckpoint):
    ddp = (*FIND_UNUSED, ("gradient_as_bucket_view", True))


class NestedCheckpoints(SharedCheckpoint):
    def loss(self, x, run):
        def inner(hidden):
            return OwnCheckpoint.apply(self.middle, self.middle(hidden))

        return self.head(checkpoint(inner, self.stem(x))).pow(2).mean()


class DeepCheckpoints(SharedCheckpoint):
    """Past 60 levels the engine runs a nested backward on a thread of its own, as it does on CUDA."""

    steps = 2

    def loss(self, x, run):
        def nest(depth):
            return self.middle if depth == 0 else lambda hidden: checkpoint(nest(depth - 1), hidden)

        return self.head(nest(64)(self.middle(self.stem(x)))).pow(2).mean()


class FunctionThatStartsToReenter(SharedCheckpoint):
    """The same graph every step, but from the fourth one rank's checkpoint uses a layer that has been sent."""

    def loss(self, x, run):
        inner = (lambda hidden: hidden * self.head(hidden)) if (run.index, run.rank) >= (3, 1) else torch.tanh
        return self.head(self.middle(OwnCheckpoint.apply(inner, self.stem(x)))).pow(2).mean()


class SometimesReenters(torch.autograd.Function):
    """A fused kernel that falls back on autograd for some inputs."""

    @staticmethod
    def forward(ctx, layer, x):
        ctx.layer, ctx.x = layer, x.detach().requires_grad_()
        return x.clone() if layer is None else x * layer(x)

    @staticmethod
    def backward(ctx, gradient):
        if ctx.layer is None:
            return None, gradient
        with torch.enable_grad():
            (ctx.x * ctx.layer(ctx.x)).backward(gradient)
        return None, ctx.x.grad


FIRST_REENTRY = 4


def starts_to_reenter(ranks, layer="head", **changes):
    """By then `head` has been sent, and `stem` is still to come. `spare` is used nowhere else from then on."""

    class StartsToReenter(Program):
        ddp, steps = STRICT, FIRST_REENTRY + 3

        def __init__(self):
            super().__init__()
            self.spare = block()

        def loss(self, x, run):
            reenters = run.index >= FIRST_REENTRY and run.rank in ranks
            hidden = self.stem(x if reenters and layer == "spare" else x * self.spare(x))
            hidden = SometimesReenters.apply(getattr(self, layer) if reenters else None, hidden)
            return self.head(self.middle(hidden)).pow(2).mean()

    return type("StartsToReenter", (StartsToReenter,), changes)


class LateGradientAsViews(FunctionThatStartsToReenter):
    ddp = SharedCheckpointAsViews.ddp


class CheckpointOnOneRankBesideCollective(SharedCheckpoint):
    def loss(self, x, run):
        hidden = SumOverRanks.apply(self.stem(x))
        hidden = checkpoint(self.middle, hidden) if (run.rank + run.index) % 2 else self.middle(hidden)
        return self.head(SumOverRanks.apply(hidden)).pow(2).mean()


class CollectiveBesideAnUnusedLayer(Program):
    """The buckets of the two ranks fill at different moments, between the same two collectives."""

    ddp, steps = STRICT, 7

    def loss(self, x, run):
        hidden = SumOverRanks.apply(self.middle(SumOverRanks.apply(self.stem(x))))
        return (hidden if run.index in (3, 5) and run.rank else self.head(hidden)).pow(2).mean()


class LateSharingOnOneRank(Program):
    """Two checkpoints in every step. From the fourth, one rank runs the same layer in both."""

    ddp = STRICT

    def loss(self, x, run):
        second = self.middle if (run.index >= 3 and run.rank) else self.head
        return checkpoint(second, checkpoint(self.middle, self.stem(x))).pow(2).mean()


class LayerDrop(Program):
    """wav2vec2: each rank drops other layers."""

    ranks, ddp = 3, STRICT

    def loss(self, x, run):
        hidden = self.stem(x)
        return self.head(checkpoint(self.middle, hidden) if run.rank < run.index % 4 else hidden).pow(2).mean()


class Unused(Program):
    ddp = STRICT

    def loss(self, x, run):
        return self.head(self.stem(x)).pow(2).mean()


class Unfreezing(Healthy):
    ddp = FIND_UNUSED

    def __init__(self):
        super().__init__()
        self.stem.requires_grad_(False)

    def loss(self, x, run):
        self.stem.requires_grad_(run.index >= 2)
        return super().loss(x, run)


class UnfreezingOnOneRank(Unfreezing):
    def loss(self, x, run):
        self.stem.requires_grad_(run.index >= 2 + run.rank)
        return Healthy.loss(self, x, run)


def unfreezing_at(step):
    class UnfreezingAt(Unfreezing):
        def loss(self, x, run):
            self.stem.requires_grad_(run.index >= step)
            return Healthy.loss(self, x, run)

    return UnfreezingAt


class UnfrozenAndUsedOnOneRank(Unfreezing):
    def loss(self, x, run):
        self.stem.requires_grad_(run.index >= 2)
        return self.head(self.middle(self.stem(x) if run.rank else x)).pow(2).mean()


class BranchInTheLocalMicroBatch(Accumulating):
    """`middle` is unused at first, and then used only where nothing is averaged."""

    ddp, steps = FIND_UNUSED, 10

    def loss(self, x, run):
        hidden = self.stem(x)
        return self.head(self.middle(hidden) if run.index in (4 + 2 * run.rank, 8) else hidden).pow(2).mean()


class GivesNoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


class NoneFromAFunction(Program):
    ddp = STRICT

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(WIDTH))

    def loss(self, x, run):
        return self.head(self.middle(GivesNoGradient.apply(self.stem(x), self.gain))).pow(2).mean()


class IdleBranchIsCast(Program):
    """As after offloading it and bringing it back."""

    ddp, steps = FIND_UNUSED, 6

    def loss(self, x, run):
        if run.index == 3:
            self.middle.double().float()
        hidden = self.stem(x)
        return self.head(self.middle(hidden) if run.index >= 4 else hidden).pow(2).mean()


class AutomaticCast(Program):
    ddp = FIND_UNUSED

    def optimizers(self):
        return [torch.optim.SGD(self.parameters(), lr=0.05)]

    def loss(self, x, run):
        dtype = torch.float64 if run.index >= 2 else torch.float32
        return self.to(dtype)(x.to(dtype)).pow(2).mean()


class SwitchingAdapters(Program):
    """Only checkpointed adapters train, so no parameter is visible in the graph."""

    ddp = FIND_UNUSED

    def __init__(self):
        super().__init__()
        self.adapters = nn.ModuleList([block(), block()])
        self.requires_grad_(False)
        self.adapters[0].requires_grad_(True)

    def loss(self, x, run):
        self.adapters.requires_grad_(False)
        adapter = self.adapters[run.index // 2 % 2].requires_grad_(True)
        return (self(checkpoint(adapter, x)) - self(checkpoint(adapter, -x))).pow(2).mean()


class ConstantLoss(Healthy):
    def loss(self, x, run):
        return no_loss() if (run.index + run.rank) % 3 == 0 else super().loss(x, run)


class NoneOnOneRank(Healthy):
    clip = 0.01

    def loss(self, x, run):
        return None if (run.index + run.rank) % 3 == 0 else super().loss(x, run)


class NoneOnEveryRankAfterAccumulating(Accumulating):
    def loss(self, x, run):
        return None if run.index == 3 or (run.index, run.rank) in ((0, 0), (5, 1)) else super().loss(x, run)


class AlternatingOptimizers(Program):
    """Automatic optimization with two optimizers, before Lightning 2.0."""

    ddp = FIND_UNUSED

    def optimizers(self):
        return [sgd(self.stem, self.middle), sgd(self.head)]

    def loss(self, x, run):
        return (self.head(checkpoint(self.middle, checkpoint(self.middle, self.stem(x)))) - run.optimizer).pow(2).mean()


class SparseEmbedding(Program):
    ddp = FIND_UNUSED

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, WIDTH, sparse=True)

    def optimizers(self):
        return [torch.optim.SGD(self.parameters(), lr=0.05)]

    def loss(self, x, run):
        used = run.index != 1 and (run.index, run.rank) not in ((0, 0), (3, 1))
        return self(x + self.table(x.argmax(1) % 10) if used else x).pow(2).mean()


class SparseByFunction(Program):
    """No module tells DDP to expect a sparse gradient."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(10, WIDTH))

    def optimizers(self):
        return [torch.optim.SGD(self.parameters(), lr=0.05)]

    def loss(self, x, run):
        return self(x + nn.functional.embedding(x.argmax(1) % 10, self.table, sparse=True)).pow(2).mean()


class TiedWeights(SharedCheckpoint):
    def __init__(self):
        super().__init__()
        self.middle[0].weight = self.stem[0].weight


class ChannelsLastAndTwoDtypes(SharedCheckpoint):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(4, 4, 3, padding=1).double().to(memory_format=torch.channels_last)

    def loss(self, x, run):
        return super().loss(self.convolution(x.double().view(4, 4, 2, 2)).reshape(4, WIDTH).float(), run)


class Gan(Program):
    """`stem` generates. `middle` and `head` are two discriminators. Clipping needs averaged gradients."""

    ddp = STRICT

    def optimizers(self):
        return [sgd(self.stem), sgd(self.middle, self.head)]

    def score(self, x):
        return self.middle(x).mean(1, keepdim=True) + self.head(x)

    def step(self, x, optimizers, run):
        fake = self.stem(x.flip(1))
        critic_loss = (self.score(x) - 1).pow(2).mean() + self.score(fake.detach()).pow(2).mean()
        self.update(run, critic_loss, optimizers[1])
        self.update(run, (self.score(fake) - 1).pow(2).mean(), optimizers[0])

    def update(self, run, loss, optimizer):
        optimizer.zero_grad()
        run.backward(loss, optimizer)
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)
        optimizer.step()


class CheckpointedGan(Gan):
    ddp = FIND_UNUSED

    def score(self, x):
        return checkpoint(super().score, x)


class FairscaleGan(Gan):
    ddp = FIND_UNUSED

    def __init__(self):
        from fairscale.nn import checkpoint_wrapper

        super().__init__()
        self.middle = checkpoint_wrapper(self.middle)

    def score(self, x):
        return super().score(x if x.requires_grad else x.clone().requires_grad_())


class GanWithPenaltyAndClosures(Gan):
    def step(self, x, optimizers, run):
        def critic():
            real = x.clone().requires_grad_()
            (slope,) = torch.autograd.grad(self.score(real).sum(), real, create_graph=True)
            optimizers[1].zero_grad()
            run.backward(self.score(checkpoint(self.middle, x)).mean() + slope.pow(2).mean(), optimizers[1])

        optimizers[1].step(closure=critic)
        if run.index % 2:
            self.head.requires_grad_(False)
            descend(run, -self.score(self.stem(x)).mean(), optimizers[0])
            self.head.requires_grad_(True)


class RetainedGraph(Program):
    ddp = FIND_UNUSED

    def step(self, x, optimizers, run):
        hidden = checkpoint(self.stem, x)
        optimizers[0].zero_grad()
        run.backward(self.middle(hidden).pow(2).mean(), optimizers[0], retain_graph=True)
        run.backward(self.head(hidden).pow(2).mean(), optimizers[0])
        optimizers[0].step()


class SecondOrder(Program):
    """The averaged gradients keep their local graph, as a second-order optimizer needs."""

    ddp = STRICT

    def step(self, x, optimizers, run):
        for parameter in self.parameters():
            parameter.grad = None
        run.backward(self.head(x).pow(2).mean(), optimizers[0], create_graph=True)
        if hasattr(run, "module"):
            assert torch.autograd.grad(self.head[2].bias.grad.sum(), self.head[2].bias)[0].item() == 2
        optimizers[0].step()


class Inputs(Program):
    ddp = FIND_UNUSED

    def step(self, x, optimizers, run):
        optimizers[0].zero_grad()
        run.backward(self(x).pow(2).mean(), optimizers[0], inputs=list((self.stem, self.head)[run.rank].parameters()))
        optimizers[0].step()


class LocalThenSynchronising(Program):
    """The synchronising backward does not reach what the local one touched."""

    ddp = STRICT

    def step(self, x, optimizers, run):
        optimizers[0].zero_grad()
        with run.no_sync():
            run.backward((self.stem, self.middle)[run.rank](x).pow(2).mean(), optimizers[0])
        run.backward(self.head(x).pow(2).mean(), optimizers[0])
        nn.utils.clip_grad_norm_(self.parameters(), 0.1)
        optimizers[0].step()


class ThrownAwayGradients(Program):
    ddp = STRICT

    def step(self, x, optimizers, run):
        with run.no_sync():
            run.backward(self(x).mean(), optimizers[0])
        for parameter in self.parameters():
            parameter.grad = None
        run.backward(self.head(x).pow(2).mean(), optimizers[0])
        optimizers[0].step()


class PlaceholderLossThenClipping(Program):
    """Clipping shows whether the rank that sat the backward out had the average when it returned."""

    ddp = FIND_UNUSED

    def step(self, x, optimizers, run):
        optimizers[0].zero_grad()
        placeholder = no_loss() if run.index == 1 else torch.zeros(4, requires_grad=True).mean()
        run.backward(placeholder if run.index in (1, 2) and run.rank else self(x).pow(2).mean(), optimizers[0])
        nn.utils.clip_grad_value_(self.parameters(), 0.01)
        optimizers[0].step()


class NoParameterReachedOnOneRank(Program):
    """Every layer is dropped, so the backward looks like an inner loop's."""

    ddp = FIND_UNUSED

    def step(self, x, optimizers, run):
        hidden = x.requires_grad_() if (run.index, run.rank) in ((1, 0), (3, 0)) else self(x)
        descend(run, hidden.pow(2).mean(), optimizers[0])


class IdleOptimizer(Gan):
    """From the second step on, one optimizer steps on gradients that are only zeroed."""

    def step(self, x, optimizers, run):
        run.backward((self.score(x) if run.index else self(x)).pow(2).mean(), optimizers[1])
        for optimizer in reversed(optimizers):
            optimizer.step()
        for parameter in self.parameters():
            parameter.grad.zero_()


class BareBackward(Gan):
    def update(self, run, loss, optimizer):
        optimizer.zero_grad()
        run.bare_backward(no_loss() if (run.index, run.rank) == (2, 1) else loss)
        optimizer.step()


class BareBackwardInClosure(Program):
    def step(self, x, optimizers, run):
        def closure():
            optimizers[0].zero_grad()
            run.bare_backward(self(x).pow(2).mean())

        optimizers[0].step(closure=closure)


class BareAfterManualBackward(Program):
    def step(self, x, optimizers, run):
        optimizers[0].zero_grad()
        run.backward(self(x).pow(2).mean(), optimizers[0])
        run.bare_backward(self(-x).pow(2).mean())
        optimizers[0].step()


class GradientsAssignedByHand(Program):
    def step(self, x, optimizers, run):
        parameters = list(self.parameters())
        for parameter, gradient in zip(parameters, torch.autograd.grad(self(x).pow(2).mean(), parameters)):
            parameter.grad = gradient
        run.bare_backward(no_loss())
        optimizers[0].step()


class ExpandedGradientsAssignedByHand(Program):
    """Their elements share memory, and on rank 0 so do the two gradients."""

    def step(self, x, optimizers, run):
        pair = [self.stem[0].bias, self.stem[2].bias]
        total = (pair[0] + pair[1]).sum() if run.rank == 0 else pair[0].sum() - pair[1].sum()
        self.zero_grad()
        for parameter, gradient in zip(pair, torch.autograd.grad((total + x.mean()) ** 2 / 100, pair)):
            parameter.grad = gradient
        run.bare_backward(no_loss())
        optimizers[0].step()
        for parameter in self.parameters():
            parameter.grad = None


class SwappedParameter(Program):
    """As resizing an embedding does: the optimizer keeps its length."""

    ddp = FIND_UNUSED

    def optimizers(self):
        return [torch.optim.SGD(self.parameters(), lr=0.05)]

    def step(self, x, optimizers, run):
        if run.index in (1, 3):
            layer, held = self.head[2], optimizers[0].param_groups[0]["params"]
            position = [each is layer.weight for each in held].index(True)
            held[position] = layer.weight = nn.Parameter(torch.cat([layer.weight.data, layer.weight.data[:1] / 2]))
        hidden = self.head[:2](self.middle(self.stem(x)))
        descend(run, (hidden @ self.head[2].weight.t() + self.head[2].bias).pow(2).mean(), optimizers[0])


class OnlyUnfrozenLayerTrains(Program):
    """A second phase, whose backwards reach nothing that DDP was built with."""

    ddp = FIND_UNUSED

    def __init__(self):
        super().__init__()
        self.adapter = block().requires_grad_(False)

    def optimizers(self):
        return [sgd(self.stem, self.middle, self.head), sgd(self.adapter)]

    def step(self, x, optimizers, run):
        self.adapter.requires_grad_(run.index >= 2)
        network, optimizer = (self.adapter, optimizers[1]) if run.index >= 2 else (self, optimizers[0])
        descend(run, network(x).pow(2).mean(), optimizer)


class AddedParameter(Program):
    ddp = FIND_UNUSED

    def step(self, x, optimizers, run):
        if run.index == 2:
            self.gain = nn.Parameter(torch.ones(WIDTH))
            optimizers[0].add_param_group({"params": [self.gain]})
        descend(run, self(x * getattr(self, "gain", 1)).pow(2).mean(), optimizers[0])


class CastMidway(Program):
    """Casting gives each parameter a new accumulator, which torch's reducer never hears from."""

    ddp = FIND_UNUSED

    def optimizers(self):
        return [torch.optim.SGD(self.parameters(), lr=0.05)]

    def step(self, x, optimizers, run):
        dtype = torch.float64 if run.index >= 2 else torch.float32
        descend(run, self.to(dtype)(x.to(dtype)).pow(2).mean(), optimizers[0])


class RoundTripInsideCheckpoint(Checkpointed):
    """No visible parameter shows that the hidden ones have new accumulators."""

    def loss(self, x, run):
        if run.index == 2:
            self.middle.double().float()
        return super().loss(x, run)


class Experts(Program):
    """Parameters get their first gradient a few at a time."""

    steps, ddp = 20, STRICT

    def __init__(self):
        super().__init__()
        self.experts = nn.ParameterList([nn.Parameter(torch.ones(WIDTH)) for _ in range(20)])

    def loss(self, x, run):
        return self.head(x * self.experts[max(run.index - run.rank, 0)]).pow(2).mean()


class Ppo(Program):
    plain, ddp = True, FIND_UNUSED

    def __init__(self):
        super().__init__()
        self.log_std = nn.Parameter(torch.zeros(1))

    def step(self, x, optimizers, run):
        descend(run, -torch.distributions.Normal(run.model(x), self.log_std.exp()).log_prob(x).mean(), optimizers[0])


class Sac(Gan):
    plain = True

    def forward(self, x, act):
        return self.score(self.stem(x) if act else x)

    def step(self, x, optimizers, run):
        self.update(run, (run.model(x, False) - 1).pow(2).mean(), optimizers[1])
        self.update(run, -run.model(x, True).mean(), optimizers[0])


class TwoOutputsTwoBackwards(Program):
    plain, ddp = True, FIND_UNUSED

    def forward(self, x):
        return self.stem(x), self.head(self.middle(x))

    def step(self, x, optimizers, run):
        optimizers[0].zero_grad()
        for output in run.model(x):
            run.backward(output.pow(2).mean())
        optimizers[0].step()


class PlainWithEverythingHidden(Program):
    plain, ddp = True, FIND_UNUSED

    def step(self, x, optimizers, run):
        hide = run.index > 2 or run.rank == 0
        descend(run, (checkpoint(self, x) + checkpoint(self, -x) if hide else self(x)).pow(2).mean(), optimizers[0])


class PlainThroughAlias(Ppo):
    def step(self, x, optimizers, run):
        optimizers[0].zero_grad()
        if run.model is self:
            run.backward(self(x).pow(2).mean() + self.log_std.exp().sum() * x.mean())
        else:
            OwnCheckpoint.run_backward(run.model(x).pow(2).mean() + self.log_std.exp().sum() * x.mean())
        optimizers[0].step()


class PlainHealthy(Program):
    plain = True

    def step(self, x, optimizers, run):
        descend(run, run.model(x).pow(2).mean(), optimizers[0])
