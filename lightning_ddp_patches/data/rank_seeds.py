"""After `seed_everything` all ranks draw the same noise, as Lightning documents. This gives each its own.

The streams part when training or an evaluation starts. The stream that the ranks shared until then is kept
for the hooks that make loaders, which may split the data, and returns at the end.
"""

from __future__ import annotations

import random
import sys
import zlib
from typing import Any, Callable

import torch

from ..fit.fit import Fit
from ..fit.listener import override
from ..fit.patch import Patch
from ..patching.targets import Target
from ..patching.versions import Releases
from ..patching.wrapping import Wraps
from ..releases.lightning import Internals, fit_targets, world_size_of
from . import loaders
from .loader_requests import LoaderRequest, on_each_loader
from .random_streams import RandomStreams, draw_from_each_global


class RankSeeds(Patch):
    name = "rank_seeds"
    repairs = "ranks that draw the same noise"
    releases = Releases("1.0")
    needs_one_of = ("samplers",)  # or the ranks would slice different draws
    is_opt_in = also_evaluates = True

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._has_parted = False

    @staticmethod
    @override
    def targets(internals: Internals) -> list[Target]:
        return [*fit_targets(internals), internals.data.prepare, internals.data.request]

    @staticmethod
    @override
    def install(package: str, internals: Internals, wraps: Wraps) -> None:
        on_each_loader(package, internals, wraps, _with_seeded_workers)

    @override
    def on_train_start(self) -> None:
        self._part()

    @override
    def on_evaluation_start(self) -> None:
        if not self.fit.trains:
            self._part()

    def _part(self) -> None:
        fit = self.fit
        if self._has_parted or world_size_of(fit.trainer) == 1:
            return
        self._has_parted = True
        self.note_change("each rank and each loader worker got a random stream of its own, which on stock they share")
        streams, seeds = RandomStreams(with_cuda=True), draw_from_each_global()
        shared = streams.get()

        def request(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            with streams.swapped(shared):
                return wrapped(*args, **kwargs)

        fit.wrap_target(fit.internals.data.request, request)
        fit.cleanup.callback(streams.set, shared)
        _reseed(seeds, fit.trainer.global_rank, fit.trainer.global_step)  # a resumed run must not repeat the first


class _SeedWorker:
    """Runs after the loader's own `worker_init_fn`, whose seeds still count."""

    def __init__(self, first: Callable[[int], None] | None, rank: int) -> None:
        self._first, self._rank = first, rank

    def __call__(self, worker: int) -> None:
        of_this_epoch = torch.initial_seed()
        if self._first:
            self._first(worker)
        _reseed(draw_from_each_global(), self._rank, worker, of_this_epoch)


def _with_seeded_workers(request: LoaderRequest, loader: Any) -> Any:
    result = request.stock(loader)
    if not result.num_workers or isinstance(result.worker_init_fn, _SeedWorker):
        return result
    return loaders.twin_of(result, worker_init_fn=_SeedWorker(result.worker_init_fn, request.trainer.global_rank))


def _reseed(seeds: list[float], *place: int) -> None:
    """Seed each generator from a seed of its own, so that one that the user has seeded stays reproducible."""
    for_torch, for_python, for_numpy = (zlib.crc32(repr((seed, place)).encode()) for seed in seeds)
    torch.manual_seed(for_torch)  # and CUDA
    random.seed(for_python)
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed(for_numpy)
