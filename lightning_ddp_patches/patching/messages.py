"""How the package speaks."""

from __future__ import annotations

import logging
import warnings
from typing import Iterable

PREFIX = "lightning_ddp_patches: "
log = logging.getLogger("lightning_ddp_patches")


def warn(message: str) -> None:
    warnings.warn(PREFIX + message, stacklevel=2)


def complain(message: str, fatal: bool) -> None:
    if fatal:
        raise RuntimeError(PREFIX + message)
    warn(message)


def first_few(names: list[str], limit: int = 8) -> str:
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def ranks_in_words(ranks: Iterable[int]) -> str:
    return first_few([f"rank {rank}" for rank in ranks])
