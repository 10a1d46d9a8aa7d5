"""Compares the package with its baselines, in alternating blocks, and prints a Markdown table. Linux only."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import numpy
import pytorch_lightning
import torch
from harness.program import build
from turns import take_turns
from workloads import WORKS, Gan, Tiny, Transformer

from lightning_ddp_patches.diagnostics.guard import next_check
from lightning_ddp_patches.ranks.checksum import checksum


def spread(ratios):
    """The median, and its 95% interval from the order statistics."""
    margin = min(50, 98 / len(ratios) ** 0.5)
    low, middle, high = numpy.percentile(ratios, [50 - margin, 50, 50 + margin])
    return f"{middle:.3f} ({low:.2f} to {high:.2f})"


def median(blocks, field):
    return statistics.median(getattr(block, field) for block in blocks)


def compare(name, options):
    """Prints a row for each baseline, and returns our seconds a step."""
    work = WORKS[name]
    variants = {"ours": (work.ours, work.mode), **{label: (train, "off") for label, train in work.baselines.items()}}
    # A process is lucky or unlucky with its memory for life, so start anew a few times.
    launches = [
        take_turns(variants, work.steps_per_block, options.blocks, options.ranks) for _ in range(options.launches)
    ]
    blocks = {label: [block for launch in launches for block in launch[label]] for label in variants}
    ours = blocks["ours"]
    for label in work.baselines:
        theirs = blocks[label]
        cells = [
            name,
            label,
            spread([mine.seconds / other.seconds for mine, other in zip(ours, theirs)]),
            f"{1e3 * median(ours, 'seconds'):.1f} / {1e3 * median(theirs, 'seconds'):.1f}",
            f"{median(ours, 'bytes') / median(theirs, 'bytes'):.3f} ({median(ours, 'bytes') / 1e6:.2f} MB)",
            f"{median(ours, 'peak_memory') / median(theirs, 'peak_memory'):.3f}",
            "yes" if ours[-1].weights == theirs[-1].weights else "no",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    return median(ours, "seconds")


def guard_share(model, seconds_a_step):
    """The guard's checks in a run of 1,000 steps, as a share of that run."""
    checks, step = 2, 1  # one before the first step, and one at the end
    while step <= 1000:
        checks, step = checks + 1, next_check(step)
    start = time.perf_counter()
    for parameter in model.parameters():
        checksum(parameter)
    return checks * (time.perf_counter() - start) / (1000 * seconds_a_step)


def start_up(code, repeats):
    """Seconds for a fresh interpreter to run `code`, with and without the .pth file."""
    site = Path(pytorch_lightning.__file__).parents[1]
    lines = {"with": (site / "lightning_ddp_patches.pth").read_text(), "without": "import sys\n"}
    seconds = {name: [] for name in lines}
    with tempfile.TemporaryDirectory() as folder:
        # Two empty environments that borrow this one's packages, but not its .pth files.
        for name, line in lines.items():
            venv.create(Path(folder, name), symlinks=True)
            (next(Path(folder, name).glob("lib/*/site-packages")) / "bench.pth").write_text(f"{site}\n{line}")
        for turn in range(repeats + 1):
            for name in list(lines)[:: -1 if turn % 2 else 1]:
                start = time.perf_counter()
                subprocess.run([os.path.join(folder, name, "bin", "python"), "-c", code], cwd=folder, check=True)
                seconds[name].append(time.perf_counter() - start)
    return numpy.array(seconds["with"][1:]), numpy.array(seconds["without"][1:])


def main():
    names = [*WORKS, "start-up"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--blocks", type=int, default=12, help="timed blocks of each variant in a launch")
    parser.add_argument("--launches", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)

    print(f"Lightning {pytorch_lightning.__version__}, torch {torch.__version__}, {options.ranks} ranks\n")
    print("| Work | Against | Time ratio (95% interval) | ms a step | Bytes ratio (ours) | Peak memory | Same bits |")
    print("| --- " * 7 + "|")
    seconds = {name: compare(name, options) for name in options.only if name in WORKS}
    models = {"transformer": lambda: Transformer(None), "tiny-1000": lambda: Tiny(None, 1000), "gan": lambda: Gan(None)}
    print()
    for name in sorted(models.keys() & seconds.keys()):
        print(f"Guard, {name}: {guard_share(build(models[name]), seconds[name]):.2%} of 1,000 steps")
    if "start-up" in options.only:
        ours, theirs = start_up("pass", 200)
        print(f"python -c pass: {spread(1e3 * (ours - theirs))} ms more")
        ours, theirs = start_up("import pytorch_lightning", 20)
        print(f"import pytorch_lightning: time ratio {spread(ours / theirs)}")


if __name__ == "__main__":
    main()
