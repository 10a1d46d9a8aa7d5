"""How the package speaks."""

from __future__ import annotations

import logging
import sys
import textwrap
import warnings
from typing import Any, Iterable

PREFIX = "lightning_ddp_patches: "
_WIDTH = 110
log = logging.getLogger("lightning_ddp_patches")


def warn(message: str) -> None:
    warnings.warn(PREFIX + message, stacklevel=2)


def announce(message: str, may_raise: bool = True) -> None:
    """Warn, and log too, since many projects ignore all warnings. The console shows it once."""
    shown: list[Any] = []
    show = warnings.showwarning
    warnings.showwarning = lambda *args, **kwargs: shown.append(show(*args, **kwargs))
    try:
        warn(message)
    except UserWarning:  # the user's filter has made it an error
        if may_raise:
            raise
    finally:
        warnings.showwarning = show
    if not shown:
        log.warning("%s%s", PREFIX, message)
    elif show.__module__ != "logging":  # else `captureWarnings` has logged it
        _log_but_not_to_console(PREFIX + message)


def _log_but_not_to_console(message: str) -> None:
    record = log.makeRecord(log.name, logging.WARNING, __file__, 0, message, (), None)
    consoles = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    logger = log if log.isEnabledFor(logging.WARNING) else None
    while logger:
        for handler in logger.handlers:
            is_console = hasattr(handler, "console") or getattr(handler, "stream", handler) in consoles
            if handler.level <= logging.WARNING and not is_console:
                handler.handle(record)
        logger = logger.parent if logger.propagate else None


def complain(message: str, fatal: bool) -> None:
    if fatal:
        raise RuntimeError(PREFIX + message)
    announce(message)


def wrapped(text: str, indent: str = "") -> str:
    """Return the text in lines that fit a terminal, also after our prefix. Paths and settings are never split."""
    lead = indent or " " * len(PREFIX)
    lines = textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=lead,
        subsequent_indent=f"{indent}  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
    return indent + "\n".join(lines).lstrip()


def first_few(names: list[str], limit: int = 8) -> str:
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def ranks_in_words(ranks: Iterable[int]) -> str:
    return first_few([f"rank {rank}" for rank in ranks])
