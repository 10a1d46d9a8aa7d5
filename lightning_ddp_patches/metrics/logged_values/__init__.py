"""Lightning reduces logged values with one collective each, so it pairs them by position and not by key.

It also drops or floors their weights in some releases, and waits for ever for a value that a rank did not
log. We reduce them by key, over the ranks that have it.
"""

from __future__ import annotations

from ...fit.listener import override
from ...fit.patch import Patch
from ...patching.targets import Target
from ...patching.versions import Releases
from ...releases.lightning import Internals, fit_targets
from .kept_values import KeptValues
from .running_totals import RunningTotals


class LoggedValues(Patch):
    name = "logged_values"
    repairs = "logged values that are mixed up, or hang"
    releases = Releases("1.0")
    also_evaluates = True

    @staticmethod
    @override
    def targets(internals: Internals) -> list[Target]:
        own = [internals.log.record, internals.log.read, *(each.base for each in internals.log.reductions)]
        return [*fit_targets(internals), *filter(None, own)]

    @override
    def on_fit_start(self) -> None:
        if self.fit.can_talk:
            (KeptValues if self.fit.internals.log.keeps_every_value else RunningTotals)(self.fit).start()
