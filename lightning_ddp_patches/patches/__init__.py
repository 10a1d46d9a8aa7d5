"""One file a patch. They hear a fit in this order, and a patch comes after those that it needs."""

from __future__ import annotations

from .gradients.automatic_backward import AutomaticBackward
from .gradients.manual_backward import ManualBackward
from .gradients.model_to_device import ModelToDevice
from .gradients.rebuild_buckets import RebuildBuckets
from .gradients.skipped_batch import SkippedBatch
from .gradients.spawn_memory import SpawnMemory
from .patch import Patch

PATCHES: list[type[Patch]] = [
    ManualBackward,
    AutomaticBackward,
    RebuildBuckets,
    SkippedBatch,
    ModelToDevice,
    SpawnMemory,
]
