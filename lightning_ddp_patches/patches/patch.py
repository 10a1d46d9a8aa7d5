"""What a patch declares."""

from __future__ import annotations

from typing import Callable, NamedTuple

from ..fit.fit import Fit
from ..fit.seams import Seams, fit_targets
from ..patching.targets import Target
from ..patching.versions import Releases
from ..patching.wrapping import Wraps


class Patch(NamedTuple):
    name: str
    releases: Releases  # of Lightning, that have the fault
    targets: Callable[[Seams], list[Target]] = fit_targets
    needs_one_of: tuple[str, ...] = ()
    install: Callable[[str, Wraps], None] | None = None  # when Lightning is imported
    join: Callable[[Fit], None] | None = None  # when a distributed fit starts, in each rank
