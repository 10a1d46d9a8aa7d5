"""What a patch declares."""

from __future__ import annotations

from typing import ClassVar

from ..patching.targets import Target
from ..patching.versions import Releases
from ..patching.wrapping import Wraps
from ..releases.lightning import Internals, fit_targets
from .fit import Fit
from .listener import FitListener


class Patch(FitListener):
    """Each rank of a distributed fit makes one, which hears the moments that it overrides."""

    name: ClassVar[str]
    repairs: ClassVar[str]  # in a few words
    releases: ClassVar[Releases]  # of Lightning, that have the fault
    needs_one_of: ClassVar[tuple[str, ...]] = ()
    is_opt_in: ClassVar[bool] = False
    also_evaluates: ClassVar[bool] = False  # it hears `validate`, `test` and `predict` too

    def __init__(self, fit: Fit) -> None:
        self.fit = fit

    def note_change(self, what: str, kind: str = "") -> None:
        """Record what happened. Call it whenever the job's results may no longer be stock's."""
        self.fit.changes.note(self.name, what, kind)

    @staticmethod
    def targets(internals: Internals) -> list[Target]:
        """Return the functions of Lightning that must have the shape we know."""
        return fit_targets(internals)

    @staticmethod
    def install(package: str, internals: Internals, wraps: Wraps) -> None:
        """Wrap what has to be in place from Lightning's import on.

        It acts whether or not other ranks have the package.
        """
