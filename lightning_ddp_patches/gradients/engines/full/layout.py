"""Which parameter travels in which bucket. It changes only between backwards, and alike on every rank."""

from __future__ import annotations

from typing import Collection, Hashable, Iterable, Mapping

import torch

from ....ranks.masks import mask_of
from ....releases.pytorch import gradient_dtype, split_by_size
from .buckets import Bucket


class Layout:
    def __init__(self, parameters: Mapping[int, torch.Tensor], limits: list[int]) -> None:
        self.buckets: list[Bucket] = []
        self.bucket_of: dict[int, Bucket] = {}  # by slot
        self.masks: list[int] = []  # of each bucket's slots
        self.assigned = 0  # the mask of all of them
        self.always_sent = 0  # a mask of slots whose buckets go along with any gradient
        self._parameters, self._limits = parameters, limits
        self._tidy_count = 0

    def split(
        self, slots: Iterable[int], owner_of: Mapping[int, int], limits: list[int] | None = None
    ) -> list[list[int]]:
        """Groups in the order in which they fill. None mixes optimizers, so a backward for one sends no more."""
        position = {slot: number for number, slot in enumerate(slots)}
        kinds: dict[Hashable, list[int]] = {}
        for slot in position:
            kinds.setdefault((owner_of.get(slot), gradient_dtype(self._parameters[slot])), []).append(slot)
        groups = [
            [kind[number] for number in numbers]
            for kind in kinds.values()
            for numbers in split_by_size([self._parameters[slot] for slot in kind], limits or self._limits)
        ]
        return sorted(groups, key=lambda group: position[group[-1]])

    def assign(self, groups: Iterable[list[int]]) -> None:
        added = [Bucket(0, group, [self._parameters[slot] for slot in group]) for group in groups]
        self._keep([*self.buckets, *added])
        self._tidy_count = self._tidy_count or len(self.buckets)

    def evict(self, slots: Collection[int]) -> None:
        """Free the buckets that hold any of these. Their other slots are assigned anew when they are next touched."""
        self._keep([bucket for bucket in self.buckets if not any(slot in slots for slot in bucket.slots)])

    def clear(self) -> None:
        self._keep([])
        self._tidy_count = 0

    def needed_for(self, slots: int, done: int = 0) -> list[Bucket]:
        """The buckets that have to travel for the gradients of a mask of slots, when some are done already."""
        wanted = (slots | self.always_sent) & ~done if slots & ~done else 0
        return [bucket for bucket, mask in zip(self.buckets, self.masks) if mask & wanted]

    @property
    def is_outdated(self) -> bool:
        return any(bucket.is_outdated for bucket in self.buckets)

    @property
    def is_fragmented(self) -> bool:
        """Parameters that trickle in, such as rarely chosen experts, leave many small buckets."""
        return len(self.buckets) > 2 * self._tidy_count + 8

    def _keep(self, buckets: list[Bucket]) -> None:
        for index, bucket in enumerate(buckets):
            bucket.index = index
        self.buckets, self.masks = buckets, [mask_of(bucket.slots) for bucket in buckets]
        self.bucket_of = {slot: bucket for bucket in buckets for slot in bucket.slots}
        self.assigned = sum(self.masks)
