"""The environment variables."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from .messages import announce

MODE_VARIABLE = "LIGHTNING_DDP_PATCHES"
SKIP_VARIABLE = "LIGHTNING_DDP_PATCHES_SKIP"
ENABLE_VARIABLE = "LIGHTNING_DDP_PATCHES_ENABLE"
ONLY_VARIABLE = "LIGHTNING_DDP_PATCHES_ONLY"
REPORT_VARIABLE = "LIGHTNING_DDP_PATCHES_REPORT"
JOB_VARIABLE = "_LIGHTNING_DDP_PATCHES_JOB"  # ours. The ranks that a script starts inherit it
FULL_ENGINE = "full_engine"  # no patch, so `all` does not include it
MODES = ("on", "off", "audit", "strict", "watch")
_SYNONYMS = {"": "on", "1": "on", "true": "on", "yes": "on", "0": "off", "false": "off", "no": "off"}


class Settings(NamedTuple):
    mode: str
    skipped: frozenset[str]
    enabled: frozenset[str]
    report: Path | None
    only: frozenset[str] = frozenset()  # empty unless the patches are pinned

    @property
    def repairs(self) -> bool:
        return self.mode in ("on", "strict")

    def allows(self, patch: str) -> bool:
        return patch not in self.skipped and (not self.only or patch in self.only)


def read_mode() -> str:
    typed = os.environ.get(MODE_VARIABLE, "")
    mode = typed.strip().lower()
    mode = _SYNONYMS.get(mode, mode)
    if mode not in MODES:
        raise ValueError(f"{MODE_VARIABLE}={typed!r} is not a mode. The valid values are: {', '.join(MODES)}.")
    return mode


def read_settings(patch_names: list[str]) -> Settings:
    mode = read_mode()
    skipped = _read_names(SKIP_VARIABLE, patch_names, mode)
    enabled = _read_names(ENABLE_VARIABLE, [*patch_names, FULL_ENGINE, "all"], mode)
    enabled = enabled.union(patch_names) if "all" in enabled else enabled
    return Settings(mode, skipped, enabled, _read_report(mode), _read_names(ONLY_VARIABLE, patch_names, mode))


def wants_full_engine() -> bool:
    """Return True if that setting is named. `patch_ddp` knows no patch, so it cannot judge the other names."""
    return FULL_ENGINE in _typed_names(ENABLE_VARIABLE)


def _read_report(mode: str) -> Path | None:
    typed = os.environ.get(REPORT_VARIABLE, "").strip()
    if not typed or mode == "off":
        return None
    try:
        path = Path(typed).expanduser().absolute()
        if path.is_dir():
            raise IsADirectoryError("it is a folder. Name a file, such as audit.json")
    except (OSError, RuntimeError, ValueError) as error:  # RuntimeError for an unknown ~user
        announce(f"no report is written to {REPORT_VARIABLE}={typed!r}: {error}.", may_raise=False)
        return None
    os.environ.setdefault(JOB_VARIABLE, os.urandom(8).hex())
    return path


def _typed_names(variable: str) -> list[str]:
    return os.environ.get(variable, "").lower().replace("-", "_").replace(",", " ").split()


def _read_names(variable: str, valid: list[str], mode: str) -> frozenset[str]:
    names = _typed_names(variable)
    unknown = [name for name in names if name not in valid]
    # `off` is the way out of any trouble, this one included.
    if unknown and mode != "off":
        raise ValueError(
            f"{variable} names no patch called {', '.join(map(repr, unknown))}. "
            f"The valid names are: {', '.join(valid)}."
        )
    return frozenset(names)
