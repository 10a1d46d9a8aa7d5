"""Only rank 0 draws the bar, so only rank 0 reduces an epoch's values before the module's `on_train_epoch_end`.

That pairs its collectives with others, or with those of a metric that the module has reset. We have the other ranks
read the values where the bar does. Lightning's issues 19604 and 20223.
"""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from ..fit.fit import Fit, is_a, is_lightnings
from ..fit.listener import override
from ..fit.patch import Patch
from ..patching.versions import Releases
from ..ranks.tallies import portable

_HOOK = "on_train_epoch_end"


class _BarVote(NamedTuple):
    is_drawn: int
    lacks_bar: int


class ProgressBar(Patch):
    name = "progress_bar"
    repairs = "epoch values that only rank 0's bar reduces"
    releases = Releases("1.5.6")

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._read_early: list[tuple[Any, Any]] = []  # keys, with their metrics of torchmetrics

    @override
    def on_fit_start(self) -> None:
        fit = self.fit
        if not fit.can_talk:
            return
        bar = fit.trainer.progress_bar_callback
        # Lightning 1.5 has yet to switch the other ranks' bars off.
        is_drawn = bar is not None and fit.trainer.is_global_zero and _reads_values(bar, fit.package)
        vote = fit.coordinator.vote(_BarVote(is_drawn=is_drawn, lacks_bar=bar is None))
        if vote.is_drawn and not (vote.lacks_bar or is_drawn):
            fit.wrap_callback(bar, _HOOK, self._epoch_end)
            if not is_lightnings(getattr(fit.module, _HOOK), fit.package):
                fit.wraps.wrap(fit.module, _HOOK, self._modules_hook)

    def _epoch_end(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        results = self.fit.trainer._results or {}
        pending = [each for each in results.values() if self._is_reduced_when_read(each)]
        self._read_early = [(each.meta.name, None if each.is_tensor else each.value) for each in pending]
        _ = self.fit.trainer.progress_bar_metrics
        return wrapped(*args, **kwargs)

    def _modules_hook(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Reading early has made a difference only if this hook communicates, or changes a metric."""
        progress, read_early, self._read_early = self.fit.coordinator.progress, self._read_early, []
        collectives = progress.users_collectives
        result = wrapped(*args, **kwargs)
        for name, metric in read_early:
            if progress.users_collectives != collectives or (metric is not None and metric._computed is None):
                self.note_change(f"every rank reduced {portable(name)} before on_train_epoch_end, as the bar does")
        return result

    def _is_reduced_when_read(self, entry: Any) -> bool:
        if not hasattr(entry, "meta") or not entry.meta.on_epoch or entry.has_reset:
            return False
        return bool(entry.meta.sync.should or self.fit.internals.log.forces_sync or not entry.is_tensor)


def _reads_values(bar: Any, package: str) -> bool:
    """As Lightning's own do, if they are drawn. A subclass's hook is taken to call its base's."""
    is_known = is_a(bar, "TQDMProgressBar", package) or is_a(bar, "RichProgressBar", package)
    # Before 1.5.10 Rich's bar has only the empty hook of every callback.
    has_hook = getattr(type(bar), _HOOK) is not getattr(sys.modules[package].Callback, _HOOK)
    return is_known and has_hook and bool(bar.is_enabled)
