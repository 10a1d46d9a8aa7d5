"""Lightning reduces logged values with one collective each, so it pairs them by position and not by key.

It also drops or floors their weights in some releases, waits for ever for a value that a rank did not log, and sends a
CPU tensor to a GPU's group. We reduce them by key, over the ranks that have it.
"""

from __future__ import annotations

from ...fit.listener import override
from ...fit.patch import Patch
from ...patching.targets import Target
from ...patching.versions import Releases
from ...releases.lightning import Internals, fit_targets
from .kept_values import KeptValues
from .running_totals import RunningTotals
from .step_values import StepValues


class LoggedValues(Patch):
    name = "logged_values"
    repairs = "logged values that are mixed up, or hang"
    releases = Releases("1.0")
    also_evaluates = True

    @staticmethod
    @override
    def targets(internals: Internals) -> list[Target]:
        log = internals.log
        own = [log.record, log.read, log.hooks_done and log.hooks_done.base]
        return [*fit_targets(internals), *filter(None, own)]

    @override
    def on_fit_start(self) -> None:
        fit = self.fit
        if fit.can_talk:
            step_values = StepValues(fit)
            epoch_values = (KeptValues if fit.internals.log.keeps_every_value else RunningTotals)(fit, step_values)
            fit.add_listeners(step_values, epoch_values)
            step_values.on_fit_start()
            epoch_values.on_fit_start()
