"""Fabric is neither repaired nor checked. A mode that is meant to check must not look like a pass there."""

from __future__ import annotations

from typing import Any

from ..patching.messages import announce
from ..patching.settings import read_mode
from ..patching.wrapping import Wraps


def disclaim(fabric: Any) -> Wraps:
    """`fabric` is the package."""
    mode, wraps = read_mode(), Wraps()

    def construct(wrapped: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        wrapped(*args, **kwargs)
        if instance is not None and not instance.global_rank:
            announce(f"Fabric is not covered, so {mode} mode checks and repairs nothing here.", may_raise=False)

    if mode in ("audit", "watch", "strict") and hasattr(fabric, "Fabric"):
        wraps.wrap(fabric.Fabric, "__init__", construct)
    return wraps
