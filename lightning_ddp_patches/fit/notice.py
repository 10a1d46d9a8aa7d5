"""What the ranks tell each other after a batch, and at the meeting points of the training loop."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class Notice:
    """Each rank fills one in, and all hear the highest and the lowest of each field."""

    waits: int = False  # this rank has something to say. At a meeting point all wait
    batch_index: int = 0
    has_new_change: int = False  # in the store, for rank 0's log
    should_stop: int = False
    has_bare_step: int = False
    has_plateau: int = False  # a plateau scheduler that the user may step by hand
    has_stepped_plateau: int = False
    rates: int = 0  # a digest of the learning rates, if there is such a scheduler
    # Only before an epoch's batches.
    batch_count: int = 0  # -1 if the loader has no length
    has_stream: int = False  # which may end before the length that it claims
    validation_interval: int = 0
    accumulation: int = 0
    first_batch: int = 0  # above 0 in an epoch that is resumed
