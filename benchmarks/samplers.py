"""Time and memory of one epoch of a sampler with a million samples, on two ranks. For Lightning 1.7 and later."""

import statistics
import sys
import time
import tracemalloc
from collections import deque
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import torch
from harness.jobs import Job, rank
from harness.ranks import launch
from torch.utils import data

SAMPLES = 1_000_000
LAUNCHES, EPOCHS = 3, 3


class Curriculum:
    def __iter__(self):
        return iter(range(SAMPLES - 1, -1, -1))

    def __len__(self):
        return SAMPLES


class Shuffle(Curriculum):
    def __iter__(self):
        return iter(torch.randperm(SAMPLES).tolist())


class Records(Curriculum):
    def __init__(self):
        self.records = [{"index": index, "length": index % 97} for index in range(SAMPLES)]

    def __iter__(self):
        return (self.records[index]["index"] for index in torch.randperm(SAMPLES).tolist())


SAMPLERS = {
    "shuffle=True": lambda: data.RandomSampler(range(SAMPLES)),
    "weighted": lambda: data.WeightedRandomSampler(torch.ones(SAMPLES), SAMPLES),
    "subset": lambda: data.SubsetRandomSampler(range(SAMPLES)),
    "the user's own shuffle": Shuffle,
    "a fixed order": Curriculum,
    "a million records": Records,
}


def measure(make_sampler, seeds_differ):
    class Measured(Job):
        def train_dataloader(self):
            torch.manual_seed(rank() * seeds_differ)
            return data.DataLoader(range(SAMPLES), 64, sampler=make_sampler())

        def on_train_start(self):
            sampler = self.trainer.train_dataloader.sampler
            for _ in range(EPOCHS):
                torch.distributed.barrier()
                start = time.perf_counter()
                deque(sampler, maxlen=0)
                self.notes["seconds"].append(time.perf_counter() - start)
            tracemalloc.start()
            deque(sampler, maxlen=0)
            self.notes["bytes"] = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()

    job = Measured()
    job.make_trainer(limit_train_batches=1).fit(job)
    return statistics.median(job.notes["seconds"]), job.notes["bytes"]


def of_slowest_rank(make_sampler, seeds_differ, mode):
    ranks = launch(lambda: measure(make_sampler, seeds_differ), timeout=300, mode=mode)
    return [max(values) for values in zip(*(each.value for each in ranks))]


if __name__ == "__main__":
    print("| Sampler | Seeds | Time ratio | ms, ours / stock | Ratio of Python's peak memory |\n" + "| --- " * 5 + "|")
    for name, make_sampler in SAMPLERS.items():
        for seeds_differ in (False, True):
            pairs = [
                [of_slowest_rank(make_sampler, seeds_differ, mode) for mode in ("on", "off")] for _ in range(LAUNCHES)
            ]
            seconds, memory = (statistics.median(on[n] / off[n] for on, off in pairs) for n in range(2))
            ours, stock = (1e3 * statistics.median(pair[n][0] for pair in pairs) for n in range(2))
            seeds = "differ" if seeds_differ else "equal"
            print(f"| {name} | {seeds} | {seconds:.2f} | {ours:.0f} / {stock:.0f} | {memory:.2f} |", flush=True)
