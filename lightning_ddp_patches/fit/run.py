"""What a run of a Trainer and a job under Fabric have in common: a mode, a record of changes, and a log."""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from typing import Any

from ..patching.messages import PREFIX
from ..patching.settings import FULL_ENGINE, Settings
from ..ranks.mailbox import Mailbox, attempt_number
from ..releases.pytorch import default_group, store_of
from .changes import Changes

_mailboxes: weakref.WeakKeyDictionary[Any, Counter[str]] = weakref.WeakKeyDictionary()  # so far, by group and name


class Run:
    noun: str  # for a message, as in "this fit"

    def __init__(self, package: str, settings: Settings, rank: int, size: int, trains: bool) -> None:
        self.package, self.rank, self.size, self.trains, self.mode = package, rank, size, trains, settings.mode
        self.may_raise = settings.mode in ("strict", "audit")  # where `on` warns
        self.wants_full_engine = FULL_ENGINE in settings.enabled
        self.patches: list[str] = []  # that are applied
        self.patches_when_on: list[str] = []  # the same, but in an audit those that would be
        self.changes = Changes()
        self.left_stock: str | None = None  # why no patch acts in it
        self.name = attempt_number()  # for keys in the store, until the ranks have met and chosen one

    @property
    def is_automatic(self) -> bool:
        return True

    @property
    def is_last_epoch(self) -> bool:
        return False

    @property
    def was_interrupted(self) -> bool:
        return False

    def log(self, line: str) -> None:
        """Log on rank 0, as Lightning does."""
        sys.modules[f"{self.package}.utilities"].rank_zero_info(PREFIX + line)

    def mailbox(self, name: str) -> Mailbox | None:
        """Return one for this run. Every rank has to ask for it."""
        group = default_group()
        store, runs = store_of(group), _mailboxes.setdefault(group, Counter())
        runs[name] += 1
        return None if store is None else Mailbox(store, f"{name}{runs[name]}-{self.name}")
