"""usage: phases.py WORK. Milliseconds a step that each rank spends in each of the package's profiler ranges."""

import sys
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import torch
from harness.ranks import launch
from workloads import WORKS

PREFIX = "lightning_ddp_patches::"
WARM_UP_STEPS, TIMED_STEPS = 6, 10


class Profile:
    steps = WARM_UP_STEPS + TIMED_STEPS

    def __init__(self):
        self._profiler, self._step = torch.autograd.profiler.profile(), 0

    def tick(self, _):
        if self._step == WARM_UP_STEPS:
            self._profiler.__enter__()
            self._start = time.perf_counter()
        if self._step == self.steps:
            totals = Counter(step=1e6 * (time.perf_counter() - self._start))
            self._profiler.__exit__(None, None, None)
            for event in self._profiler.function_events:
                if event.name.startswith(PREFIX):
                    totals[event.name[len(PREFIX) :]] += event.cpu_time_total
            self.result = {name: round(total / 1e3 / TIMED_STEPS, 1) for name, total in totals.items()}
        self._step += 1


def measure():
    profile = Profile()
    WORKS[sys.argv[1]].ours(profile)
    return profile.result


if __name__ == "__main__":
    for rank in launch(measure, timeout=300):
        print(rank.value)
