"""What an agreement costs as ranks are added: timed on real ranks, and simulated for 1,024. Linux only."""

import math
import random
import statistics
import sys
import time
from pathlib import Path
from types import SimpleNamespace

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import torch
import torch.distributed as dist
from harness.ranks import launch
from lightning_ddp_patches.gradients.engines.full.votes import EndVote
from lightning_ddp_patches.ranks.coordinator import Coordinator
from lightning_ddp_patches.ranks.masks import mask_of
from lightning_ddp_patches.ranks.positions import Position, Question, Report, Segment, Topic, settle
from lightning_ddp_patches.ranks.tallies import tallies_of

from lightning_ddp_patches.ranks.collectives import Alike, Collectives

BLOCKS, STEPS, PARAMETERS = 8, 6, 1000
BUCKET_BYTES = 1024  # about a vote's. With a single number, most links of gloo's ring would carry nothing


def end_vote(rank):
    """Of a rank that has touched other parameters than the rest."""
    touched = mask_of(random.Random(rank).sample(range(PARAMETERS), PARAMETERS // 4))
    return EndVote(touched, 0, 0, 0, 0, *[Alike(rank)] * 5, *[0] * 9)


def seconds_of(action):
    dist.barrier()
    start = time.perf_counter()
    for _ in range(STEPS):
        action()
    return (time.perf_counter() - start) / STEPS


def real_ranks():
    """For each block, the seconds of one bare all-reduce, a vote, a steady question and one through the store."""
    rank, group = dist.get_rank(), dist.distributed_c10d._get_default_group()
    coordinator, vote, value = Coordinator(group, torch.device("cpu")), end_vote(rank), tallies_of(value=rank)

    def question(is_steady):
        coordinator.progress.next_stage(is_among_batches=is_steady)
        assert coordinator.ask(Topic.STEP_VALUE, "key", value).all_came

    def block():
        bare = seconds_of(lambda: dist.all_reduce(torch.zeros(BUCKET_BYTES // 4)))
        voted = seconds_of(lambda: coordinator.vote(vote))
        for _ in range(4):
            question(is_steady=True)
        start = time.perf_counter()  # no barrier, which would break the pattern
        for _ in range(STEPS):
            question(is_steady=True)
        steady = (time.perf_counter() - start) / STEPS
        return bare, voted, steady, seconds_of(lambda: question(is_steady=False))

    return [block() for _ in range(BLOCKS)]


def simulated(size):
    """A vote's seconds of Python and its bytes, on a group that answers at once, and the seconds to settle."""
    sent, done = [], SimpleNamespace(wait=lambda: None)
    group = SimpleNamespace(rank=lambda: 1, size=lambda: size)
    group.allreduce = lambda tensors, _: sent.append(tensors[0].numel()) or done
    collectives, vote, start = Collectives(group, torch.device("cpu")), end_vote(1), time.perf_counter()
    for _ in range(200):
        collectives.vote(vote)
    voting = (time.perf_counter() - start) / 200
    asking = Position(question=Question(Topic.EPOCH_END, None, Segment(), None))
    reports, start = [Report(asking, {}, {}, tallies_of(value=rank)) for rank in range(size)], time.perf_counter()
    assert settle(reports).all_came
    return voting, sent[-1], time.perf_counter() - start


def main():
    print("| Ranks | ms of a bare all-reduce | Vote | Question of every step | Question through the store |")
    print("| --- " * 5 + "|")
    for size in map(int, sys.argv[1:] or (2, 4, 8, 16, 32)):
        blocks = launch(real_ranks, size, timeout=500)[0].value
        bare = 1e3 * statistics.median(block[0] for block in blocks)
        ratios = [f"{statistics.median(block[kind] / block[0] for block in blocks):.1f}" for kind in (1, 2, 3)]
        print(f"| {size} | {bare:.1f} | {' | '.join(ratios)} |", flush=True)
    for size in (2, 1024):
        voting, length, settling = simulated(size)
        print(
            f"\n{size} simulated ranks: a vote is one all-reduce of {length} bytes ({2 * math.ceil(math.log2(size))} "
            f"hops on a tree), and {1e3 * voting:.2f} ms of Python. Settling a question takes {1e3 * settling:.1f} ms"
        )


if __name__ == "__main__":
    main()
