"""The two environment variables."""

from __future__ import annotations

import os
from typing import NamedTuple

MODE_VARIABLE = "LIGHTNING_DDP_PATCHES"
SKIP_VARIABLE = "LIGHTNING_DDP_PATCHES_SKIP"
MODES = ("on", "off", "audit", "strict")
_SYNONYMS = {"": "on", "1": "on", "true": "on", "yes": "on", "0": "off", "false": "off", "no": "off"}


class Settings(NamedTuple):
    mode: str
    skipped: frozenset[str]

    @property
    def repairs(self) -> bool:
        return self.mode in ("on", "strict")


def read_mode() -> str:
    typed = os.environ.get(MODE_VARIABLE, "")
    mode = typed.strip().lower()
    mode = _SYNONYMS.get(mode, mode)
    if mode not in MODES:
        raise ValueError(f"{MODE_VARIABLE}={typed!r} is not a mode. The valid values are: {', '.join(MODES)}.")
    return mode


def read_settings(patch_names: list[str]) -> Settings:
    mode = read_mode()
    skipped = os.environ.get(SKIP_VARIABLE, "").lower().replace(",", " ").split()
    unknown = [name for name in skipped if name not in patch_names]
    # `off` is the way out of any trouble, this one included.
    if unknown and mode != "off":
        raise ValueError(
            f"{SKIP_VARIABLE} names no patch called {', '.join(map(repr, unknown))}. "
            f"The valid names are: {', '.join(patch_names)}."
        )
    return Settings(mode, frozenset(skipped))
