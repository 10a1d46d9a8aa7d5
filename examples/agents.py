"""PPO and SAC on torch's own DistributedDataParallel, with no Lightning, on two ranks.

The task has one step: see a point, and answer with its mirror image. On stock DDP, PPO needs
find_unused_parameters=False and SAC needs True. With `patch_ddp` both work with either. Writes each
rank's weights to the current folder.
"""

import argparse
import os
import tempfile
import traceback

import torch
import torch.distributed as dist
from torch import nn
from torch.distributions import Normal
from torch.nn.parallel import DistributedDataParallel

from lightning_ddp_patches import patch_ddp


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 32), nn.Tanh(), nn.Linear(32, outputs))


def reward(states, actions):
    return -(actions + states).pow(2).sum(1)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


class Ppo(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.value = network(2, 2), network(2, 1)
        self.log_std = nn.Parameter(torch.zeros(2))  # joins the loss outside `forward`
        self.optimizer = torch.optim.Adam(self.parameters(), 2e-3)

    def forward(self, states):
        return self.actor(states), self.value(states).squeeze(1)

    def learn(self, wrapper, states):
        with torch.no_grad():
            means, values = self(states)
            old_policy = Normal(means, self.log_std.exp())
            actions = old_policy.sample()
            rewards = reward(states, actions)
            advantages = rewards - values
            advantages = (advantages - advantages.mean()) / advantages.std()
        for _ in range(3):
            means, values = wrapper(states)
            ratios = (Normal(means, self.log_std.exp()).log_prob(actions) - old_policy.log_prob(actions)).sum(1).exp()
            gain = torch.min(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages).mean()
            descend(self.optimizer, (values - rewards).pow(2).mean() - gain)


class Sac(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor = nn.Sequential(network(2, 2), nn.Tanh())
        self.log_std, self.critic = network(2, 2), network(4, 1)
        self.for_actor = torch.optim.Adam([*self.actor.parameters(), *self.log_std.parameters()], 3e-3)
        self.for_critic = torch.optim.Adam(self.critic.parameters(), 3e-2)

    def policy(self, states):
        return Normal(self.actor(states), (self.log_std(states).tanh() - 1.5).exp())

    def forward(self, states, actions=None):
        """The soft value of the given actions, or of the policy's own. Each uses a part of the agent."""
        entropy = 0
        if actions is None:
            policy = self.policy(states)
            actions, entropy = policy.rsample(), policy.entropy().sum(1)
        return self.critic(torch.cat([states, actions], 1)).squeeze(1) + 0.05 * entropy

    def learn(self, wrapper, states):
        actions = self.policy(states).sample()
        descend(self.for_critic, (wrapper(states, actions) - reward(states, actions)).pow(2).mean())
        descend(self.for_actor, -wrapper(states).mean())


def train(rank, options, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(rank)
    agent = {"ppo": Ppo, "sac": Sac}[options.agent]()
    wrapper = patch_ddp(DistributedDataParallel(agent, find_unused_parameters=options.find_unused_parameters))
    errors = []
    for _ in range(150):
        states = 2 * torch.rand(128, 2) - 1
        errors.append(-reward(states, agent.actor(states)).mean().item())
        agent.learn(wrapper, states)
    torch.save(agent.state_dict(), f"rank{rank}.pt")
    if rank == 0:
        print(f"loss: {errors[0]:.3f} -> {errors[-1]:.3f}")
    dist.barrier()


def run_rank(*arguments):
    try:
        train(*arguments)
    except RuntimeError:
        traceback.print_exc()
        os._exit(1)  # after its reducer has failed, stock torch can hang on the way out


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agent", choices=["ppo", "sac"])
    parser.add_argument("--find-unused-parameters", action="store_true")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (parser.parse_args(), f"{folder}/store"), nprocs=2)
