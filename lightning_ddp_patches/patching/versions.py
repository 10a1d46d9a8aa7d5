"""Half-open ranges of releases."""

from __future__ import annotations

import re
from typing import NamedTuple, TypeVar

from packaging.version import Version

_Row = TypeVar("_Row")


def release_of(version: object) -> Version | None:
    """Return the release that a version is based on: `1.5.10-acme` and `1.6.0rc1` count as theirs."""
    numbers = re.match(r"\s*v?(\d+(\.\d+)+)", str(version))
    return Version(numbers.group(1)) if numbers else None


class Releases(NamedTuple):
    first: str
    before: str | None = None

    def holds(self, release: Version) -> bool:
        return Version(self.first) <= release and (self.before is None or release < Version(self.before))

    def __str__(self) -> str:
        return f"from {self.first}" + (f" and before {self.before}" if self.before else "")


def row_for(release: Version, by_first_release: dict[str, _Row]) -> _Row:
    return [row for first, row in by_first_release.items() if Version(first) <= release][-1]
