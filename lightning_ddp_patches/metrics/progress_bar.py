"""Only rank 0 draws the bar, so only rank 0 reduces an epoch's values before the module's `on_train_epoch_end`.

That pairs its collectives with others, or with those of a metric that the module has reset. We have the other ranks
read the values where the bar does. Lightning's issues 19604 and 20223.
"""

from __future__ import annotations

from typing import Any

from ..fit.fit import is_a
from ..fit.listener import override
from ..fit.patch import Patch
from ..patching.versions import Releases

_HOOK = "on_train_epoch_end"


class ProgressBar(Patch):
    name = "progress_bar"
    repairs = "epoch values that only rank 0's bar reduces"
    releases = Releases("1.5")

    @override
    def on_fit_start(self) -> None:
        fit = self.fit
        if not fit.can_talk:
            return
        bar = fit.trainer.progress_bar_callback
        states = fit.coordinator.gather((bar is not None, bar is not None and _reads_values(bar, fit.package)))
        if all(each.value[0] for each in states) and len(states) > 1 and not _reads_values(bar, fit.package):
            fit.wrap_callback(bar, _HOOK, self._epoch_end)

    def _epoch_end(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        _ = self.fit.trainer.progress_bar_metrics
        return wrapped(*args, **kwargs)


def _reads_values(bar: Any, package: str) -> bool:
    """As Lightning's own do, if they are drawn. A subclass's hook is taken to call its base's."""
    is_known = is_a(bar, "TQDMProgressBar", package) or is_a(bar, "RichProgressBar", package)
    return is_known and bool(bar.is_enabled)
