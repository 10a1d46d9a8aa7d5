"""usage: phases.py WORK. Milliseconds a step that each rank spends in each part of the package."""

import sys
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from harness.ranks import launch
from lightning_ddp_patches.gradients import buckets, council, dispatch, interception
from workloads import WORKS

from lightning_ddp_patches.patching.wrapping import Wraps

PHASES = [
    (interception, "survey", "graph walk"),
    (dispatch.Dispatch, "on_gradient", "hooks"),
    (dispatch.Dispatch, "_agree", "vote 1"),
    (council.Council, "vote", "vote 2"),
    (buckets.Bucket, "send", "pack and send"),
    (buckets.Bucket, "wait", "wait for buckets"),
    (buckets.Bucket, "deliver", "copy back"),
]
WARM_UP_STEPS = 3


class Profile:
    steps = WARM_UP_STEPS + 15

    def __init__(self):
        self.seconds, self._step, self._start = Counter(), 0, 0
        for owner, name, label in PHASES:
            Wraps().wrap(owner, name, self._timer(label))

    def _timer(self, label):
        def timed(wrapped, _, args, kwargs):
            start, counted = time.perf_counter(), sum(self.seconds.values())
            result = wrapped(*args, **kwargs)
            self.seconds[label] += time.perf_counter() - start - (sum(self.seconds.values()) - counted)
            return result

        return timed

    def tick(self, _):
        if self._step == WARM_UP_STEPS:
            self.seconds, self._start = Counter(), time.perf_counter()
        if self._step == self.steps:
            totals = {"step": time.perf_counter() - self._start, **self.seconds}
            self.result = {
                label: round(1e3 * total / (self.steps - WARM_UP_STEPS), 1) for label, total in totals.items()
            }
        self._step += 1


def measure():
    profile = Profile()
    WORKS[sys.argv[1]].ours(profile)
    return profile.result


if __name__ == "__main__":
    for rank in launch(measure, timeout=300):
        print(rank.value)
