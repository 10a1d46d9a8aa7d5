"""Ranks that shard a data set which is not the same on all of them."""

from __future__ import annotations

import zlib
from typing import Any, Hashable, Iterable

from torch.utils.data import ConcatDataset, DistributedSampler, Subset

from ...data import loaders
from ...data.random_streams import RandomStreams, seeded_states
from ...data.samplers import draws_in
from ...fit.fit import Fit
from ...releases.lightning import world_size_of
from ..verdict import Finding, Verdict
from .batches import fingerprints_of
from .check import Comparison, Holders, differing, who_differs

_INDICES_COMPARED, _SAMPLES_COMPARED = 256, 8
_IF_MEANT = (
    "If it is meant to differ, set replace_sampler_ddp=False, or from Lightning 2.0 use_distributed_sampler=False."
)


class DataDiffers(Comparison):
    code = "data-differs"

    def __init__(self, fit: Fit, verdict: Verdict) -> None:
        super().__init__(fit, verdict)
        self._read: set[str] = set()  # the loaders whose samples have been
        self.note_not_checked("that the ranks have the same data, because no loader is sharded")

    def facts(self) -> Iterable[Hashable]:
        trainer = self.fit.trainer
        for stage, given in (("training", trainer.train_dataloader), ("validation", trainer.val_dataloaders)):
            for number, loader in enumerate(loaders.loaders_in(given)):
                name = f"{stage} loader {number}"
                if not loaders.is_sharded(loader, world_size_of(trainer)):
                    continue
                yield (name, "length"), loaders.length_of(loader.dataset)
                yield (name, "indices"), _indices_of(loader.dataset)
                for sampler in loaders.samplers_in(loader) if self.fit.mode == "audit" else ():
                    if isinstance(sampler, DistributedSampler) and sampler.shuffle:
                        yield (name, "seed"), sampler.seed
                for draw in draws_in(loader):
                    if draw.digest is not None and not draw.is_whole:
                        yield (name, "draw", draw.count), draw.digest
                if self.fit.mode == "audit" and name not in self._read:
                    self._read.add(name)
                    yield from (
                        ((name, "samples", *place), fingerprint) for place, fingerprint in _samples_of(loader.dataset)
                    )

    def judge(self, holders: Holders, when: str) -> Finding | None:
        if holders:
            self.note_checked("that the ranks shard the same data")
        found = differing(holders)
        if not found:
            return None
        (name, aspect, *_), values = next(iter(found.items()))
        if aspect == "seed":
            return Finding(
                self.code,
                f"the ranks shard {name}, but {who_differs([values])} in the seed of its shuffle. So samples are lost, "
                "and others repeated.",
                "Lightning takes that seed from `seed_everything`, which each rank has given another.",
                f"give `seed_everything` one seed. For noise that differs by rank, {self.by_opt_in('rank_seeds')}",
            )
        if aspect == "draw":
            return Finding(
                self.code,
                f"the ranks shard {name}, but {who_differs([values])} in what its sampler has drawn. So samples may be "
                "lost, and others repeated.",
                "the sampler has a random generator of its own that is not seeded alike, or each rank has other data.",
                f"give that generator one seed on every rank. {_IF_MEANT}",
            )
        is_split = aspect == "indices"
        return Finding(
            self.code,
            f"the ranks shard {name}, but {who_differs([values])} in its data set's {aspect}. So samples are lost"
            f"{', and validation may leak into training' * is_split}.",
            "each rank draws a split of its own." if is_split else "each rank lists, shuffles or makes its own data.",
            "seed the split, as in `random_split(data, lengths, generator=torch.Generator().manual_seed(0))`."
            if is_split
            else f"sort or seed it, so that it is the same on every rank. {_IF_MEANT}",
        )


def _indices_of(dataset: Any) -> int:
    """Return a digest of the indices of the subsets that the data set is made of."""
    if isinstance(dataset, ConcatDataset):
        return zlib.crc32(repr([*map(_indices_of, dataset.datasets[:_INDICES_COMPARED])]).encode())
    if isinstance(dataset, Subset):
        some = dataset.indices[:: len(dataset.indices) // _INDICES_COMPARED + 1]
        return zlib.crc32(repr(loaders.key_of(some)).encode(), _indices_of(dataset.dataset))
    wrapped = [
        field for field in loaders.fields_of(dataset).values() if isinstance(field, Subset)
    ]  # to add a transform
    return _indices_of(wrapped[0]) if wrapped else 0


def _samples_of(dataset: Any) -> Iterable[tuple[tuple[int, int], Any]]:
    """Yield the parts of a few samples that do not depend on a random state, and leave those states unchanged."""
    streams, length = RandomStreams([dataset], with_cuda=True), len(dataset)
    for index in range(0, length, length // _SAMPLES_COMPARED + 1):
        readings = []
        with streams.swapped(streams.get()):
            for seed in range(3):
                streams.set(seeded_states(seed))
                readings.append(fingerprints_of(dataset[index]))
        for part, values in enumerate(zip(*readings)):
            if len(set(values)) == 1:
                yield (index, part), values[0]
