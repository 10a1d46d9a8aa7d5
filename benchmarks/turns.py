"""Runs several variants at once, each on ranks of its own, and lets one at a time train for a block."""

import contextlib
import logging
import multiprocessing
import os
import re
import tempfile
import time
import warnings
import zlib
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from harness.ranks import LOOPBACK, switch

WARM_UP_BLOCKS = 3
TIMEOUT_SECONDS = 300


class Block(NamedTuple):
    seconds: float  # a step
    bytes: float  # a step, over loopback, all ranks together
    peak_memory: int  # of rank 0 so far, in bytes
    weights: int  # a checksum, in the last block


def loopback_bytes():
    return int(re.search(r"lo:\s*(\d+)", Path("/proc/net/dev").read_text()).group(1))


def peak_memory():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()).group(1))


class Clock:
    """A workload calls `tick` before each step, and once after the last."""

    def __init__(self, pipe, steps_per_block, blocks):
        self.steps = steps_per_block * blocks
        self._pipe, self._steps_per_block, self._step = pipe, steps_per_block, 0

    def tick(self, model):
        step, self._step = self._step, self._step + 1
        if step % self._steps_per_block:
            return
        block = None
        if step:
            seconds, sent = time.perf_counter() - self._start, loopback_bytes() - self._sent
            memory, weights = peak_memory(), 0
            for parameter in model.parameters() if step == self.steps else ():
                weights = zlib.crc32(parameter.detach().numpy(), weights)
            block = Block(seconds / self._steps_per_block, sent / self._steps_per_block, memory, weights)
        self._pipe.send(block)
        self._pipe.recv()
        self._sent, self._start = loopback_bytes(), time.perf_counter()


def _rank(train, mode, rank, count, store, clock):
    os.environ.update(LOOPBACK)
    os.chdir(Path(store).parent)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # vanishing gradients would otherwise time the processor's slow path
    switch(mode)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=count)
    torch.manual_seed(rank)
    train(clock)


def _receive(pipes):
    if not all(pipe.poll(TIMEOUT_SECONDS) for pipe in pipes):
        raise TimeoutError("a rank did not finish its block")
    return [pipe.recv() for pipe in pipes]


def take_turns(variants, steps_per_block, blocks, count):
    """`variants` maps a name to (train, mode). Returns each one's blocks, without the warm-up."""
    context = multiprocessing.get_context("fork")
    pipes, results = {name: [] for name in variants}, {name: [] for name in variants}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        for number, (name, (train, mode)) in enumerate(variants.items()):
            for rank in range(count):
                ours, theirs = context.Pipe()
                clock = Clock(theirs, steps_per_block, WARM_UP_BLOCKS + blocks)
                process = context.Process(target=_rank, args=(train, mode, rank, count, f"{folder}/{number}", clock))
                process.start()
                theirs.close()
                cleanup.callback(process.join)
                cleanup.callback(process.kill)
                pipes[name].append(ours)
            _receive(pipes[name])
        for turn in range(WARM_UP_BLOCKS + blocks):
            for name in list(variants)[:: -1 if turn % 2 else 1]:
                for pipe in pipes[name]:
                    pipe.send("go")
                ranks = _receive(pipes[name])
                slowest = max(block.seconds for block in ranks)
                results[name].append(ranks[0]._replace(seconds=slowest, bytes=max(block.bytes for block in ranks)))
    return {name: timed[WARM_UP_BLOCKS:] for name, timed in results.items()}
