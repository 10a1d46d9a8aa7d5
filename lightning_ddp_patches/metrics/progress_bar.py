"""Only rank 0 draws the bar, so only rank 0 reduces an epoch's values before the module's `on_train_epoch_end`.

That pairs its collectives with others, or with those of a metric that the module has reset. Lightning's issues 19604
and 20223. Each rank says once whether it has had to reduce anything by the end of the bar's hook. If one has, the
others read the values there too.
"""

from __future__ import annotations

from typing import Any

from ..fit.fit import Fit
from ..fit.listener import override
from ..fit.patch import Patch
from ..patching.targets import Target
from ..patching.versions import Releases
from ..patching.wrapping import Wraps
from ..releases.lightning import Internals, fit_targets
from ..releases.pytorch import collectives_issued
from .logged_values.entries import Label, epoch_entries, gathers_itself

_HOOK = "on_train_epoch_end"


class ProgressBar(Patch):
    name = "progress_bar"
    repairs = "epoch values that only rank 0's bar reduces"
    releases = Releases("1.5.6")

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._applies = self._has_epoch_ended = False
        self._until_said: Wraps | None = None
        self._read_early: dict[Label, Any] = {}

    @staticmethod
    @override
    def targets(internals: Internals) -> list[Target]:
        return [*fit_targets(internals), *filter(None, [internals.log.read])]

    @override
    def on_fit_start(self) -> None:
        fit, bar = self.fit, self.fit.trainer.progress_bar_callback
        # With no hook of the user's after the bar's, the other ranks' next collectives are these very reductions.
        self._applies = fit.has_own_hook(_HOOK) and bool(fit.shared_callbacks & {"ProgressBar", "ProgressBarBase"})
        # In that hook rank 0 may start them unannounced, and the others' answer would pair with those.
        self._applies &= not fit.has_own_hook("training_epoch_end")
        if self._applies and bar is not None:
            fit.wrap_callback(bar, _HOOK, self._hook_of_bar)
            if fit.is_own_hook(fit.module, _HOOK):
                fit.wraps.wrap(fit.module, _HOOK, self._hook_of_module)
            fit.cleanup.callback(self._stop_listening)

    @override
    def on_epoch_end(self) -> None:
        fit = self.fit
        # From 2.0 Lightning calls the hook twice, and the bar is in the first round.
        is_first, self._has_epoch_ended = not self._has_epoch_ended, True
        if is_first and self._applies and fit.can_meet and fit.internals.log.read:
            self._until_said = Wraps()
            fit.wrap_target(fit.internals.log.read, self._read, self._until_said)

    @override
    def on_epoch_done(self) -> None:
        self._has_epoch_ended = False
        self._stop_listening()

    def _read(self, wrapped: Any, results: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._pending():
            self._does_any_rank_read(True)
        return wrapped(*args, **kwargs)

    @override
    def on_decision_due(self) -> None:
        self._does_any_rank_read(True)

    def _hook_of_bar(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = wrapped(*args, **kwargs)
        if self._does_any_rank_read(False):
            self._read_early = self._pending()
            _ = self.fit.trainer.progress_bar_metrics
        return result

    def _does_any_rank_read(self, does_this_one: bool) -> bool:
        if not self._until_said:
            return False
        self._stop_listening()
        return bool(self.fit.ranks.highest([does_this_one])[0])

    def _stop_listening(self) -> None:
        if self._until_said:
            self._until_said.undo()
        self._until_said = None

    def _hook_of_module(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Reading early has made a difference only if this hook communicates, or changes a metric."""
        read_early, self._read_early = self._read_early, {}
        collectives = collectives_issued()
        result = wrapped(*args, **kwargs)
        for label, entry in read_early.items():
            if collectives_issued() != collectives or (not entry.is_tensor and entry.value._computed is None):
                self.note_change(
                    f"only rank 0's bar reduced {label.name} before on_train_epoch_end. Stock would have hung or got "
                    "it wrong. Every rank reduced it there"
                )
        return result

    def _pending(self) -> dict[Label, Any]:
        """Return the entries whose next read starts a collective."""
        forces_sync = self.fit.internals.log.forces_sync
        return {
            label: entry
            for label, entry in epoch_entries(self.fit.trainer._results or {}).items()
            if entry._computed is None
            and (gathers_itself(entry) or (entry.is_tensor and (label.is_synced or forces_sync)))
        }
