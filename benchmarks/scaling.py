"""What the full engine's vote costs as ranks are added: counted on real ranks, and simulated for 1,024. Linux only."""

import os
import random
import statistics
import sys
import time
from collections import Counter
from multiprocessing.connection import Connection
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import marshal

import torch
import torch.distributed as dist
from harness.ranks import launch
from lightning_ddp_patches.ranks.bits import both_ways, mask_of, members_of
from lightning_ddp_patches.ranks.channel import Channel, children_of, parent_of
from lightning_ddp_patches.ranks.standings import Operation
from torch.nn.parallel import DistributedDataParallel

from lightning_ddp_patches import patch_ddp
from lightning_ddp_patches.gradients.engines.full.votes import EndVote
from lightning_ddp_patches.ranks.coordinator import Coordinator

BLOCKS, STEPS = 8, 8


def hops(size):
    """Up from the deepest rank, and down again."""
    depth, rank = 0, size - 1
    while rank:
        depth, rank = depth + 1, parent_of(rank)
    return 2 * depth


def backwards(wrapper):
    dist.barrier()
    start = time.perf_counter()
    for _ in range(STEPS):
        wrapper(torch.ones(4)).sum().backward()
    return (time.perf_counter() - start) / STEPS


def tiny_layer():
    """The same ranks take turns at a stock wrapper and a patched one."""
    stock, ours = (DistributedDataParallel(torch.nn.Linear(4, 4)) for _ in range(2))
    descriptors = len(os.listdir("/proc/self/fd"))
    patch_ddp(ours)
    sockets = len(os.listdir("/proc/self/fd")) - descriptors
    backwards(stock), backwards(ours)
    seconds = [(backwards(ours), backwards(stock)) for _ in range(BLOCKS)]

    sent, send = Counter(), Connection.send_bytes
    Connection.send_bytes = lambda link, data: sent.update(messages=1, bytes=len(data)) or send(link, data)
    backwards(ours)
    return seconds, sockets, {name: count / STEPS for name, count in sent.items()}


class Stub:
    """A link whose other end has always just spoken."""

    def __init__(self, message):
        self.recv_bytes, self.poll, self.send_bytes = (lambda: message), (lambda _: True), len


def simulated_vote(size, parameters=1000):
    """Seconds of Python on a rank with all its children, when every rank has touched other parameters."""

    def vote(seed):
        touched = mask_of(random.Random(seed).sample(range(parameters), parameters // 4))
        return EndVote(touched, 0, 0, 0, 0, both_ways(seed), both_ways(seed), both_ways(0), 0, 0, 0, 0)

    header = []
    recorder = Stub(None)
    recorder.send_bytes = lambda message: header.extend(marshal.loads(message)[0])
    recorder.recv_bytes = lambda: marshal.dumps((tuple(header), {}))
    Coordinator(Channel(1, size, recorder, []), None, None).vote(Operation.BACKWARD_END)
    links = [Stub(marshal.dumps(((*header, *vote(rank)), {}))) for rank in (0, *children_of(1, size))]
    coordinator, mine = Coordinator(Channel(1, size, links[0], links[1:]), None, None), vote(1)
    start = time.perf_counter()
    for _ in range(200):
        members_of(EndVote(*coordinator.vote(Operation.BACKWARD_END, *mine).words).dense)
    return (time.perf_counter() - start) / 200, len(links), len(marshal.dumps(((*header, *mine), {})))


def main():
    print("| Ranks | Hops | Most sockets on a rank | Messages | Bytes a message | ms a backward | Stock | Ratio |")
    print("| --- " * 8 + "|")
    for size in map(int, sys.argv[1:] or (2, 4, 8, 16, 32)):
        ranks = launch(tiny_layer, size, timeout=300, enable="full_engine")
        times, sockets, sent = zip(*(rank.value for rank in ranks))
        messages, total = (sum(each[name] for each in sent) for name in ("messages", "bytes"))
        ours, stock = (1e3 * statistics.median(side) for side in zip(*times[0]))
        ratio = statistics.median(mine / theirs for mine, theirs in times[0])
        cells = f"{hops(size)} | {max(sockets)} | {messages:.0f} | {total / messages:.0f} | {ours:.1f} | {stock:.1f}"
        print(f"| {size} | {cells} | {ratio:.2f} |", flush=True)
    seconds, sockets, length = simulated_vote(1024)
    print(
        f"\n1,024 ranks, 1,000 parameters: {hops(1024)} hops, {sockets} sockets, {length} bytes, {1e3 * seconds:.2f} ms"
    )


if __name__ == "__main__":
    main()
