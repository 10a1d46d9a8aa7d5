"""One file a patch. A patch comes after those that it needs."""

from . import automatic_backward, manual_backward, model_to_device, rebuild_buckets, skipped_batch, spawn_memory

PATCHES = [
    manual_backward.PATCH,
    automatic_backward.PATCH,
    rebuild_buckets.PATCH,
    skipped_batch.PATCH,
    model_to_device.PATCH,
    spawn_memory.PATCH,
]
