"""A plateau scheduler that the user steps by hand. One rank may do that alone, so its `step` cannot communicate.

The ranks agree on their logged values at the meeting points before it, and a scheduler that is given one of those gets
the agreed one. Any other value stays the rank's own. If the rates then differ, all ranks take rank 0's.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..fit.fit import Fit, is_lightnings, unwrap_optimizer
from ..fit.listener import FitListener, override
from ..fit.notice import Notice
from ..ranks.collectives import digest_of
from ..ranks.exchange import portable
from ..releases.pytorch import never_compiled
from .agreement import Agreed, Agreement
from .decisions import Decisions
from .logbook import LogBook, as_number
from .logged_values.entries import epoch_entries

_PATCH = "monitored_values"


class PlateausByHand(FitListener):
    def __init__(self, fit: Fit, book: LogBook, agreement: Agreement, decisions: Decisions) -> None:
        self._fit, self._book, self._agreement, self._decisions = fit, book, agreement, decisions
        self._plateaus: dict[int, Any] = {}  # of this rank, by the number of their optimizer
        self._does_any_rank_have_one = False
        self._own: dict[str, float] = {}  # this rank's logged values at the last meeting point
        self._agreed: dict[str, Agreed] = {}  # for the keys in which the ranks differed
        self._has_stepped = self._is_stepping = False
        self._steps_in_batches = False

    def start(self) -> None:
        self._fit.wraps.wrap(ReduceLROnPlateau, "step", never_compiled(self._step))
        self._fit.add_listeners(self)

    @override
    def on_train_start(self) -> None:
        fit = self._fit
        listed = [config["scheduler"] for config in fit.schedulers()]
        by_lightning = set(map(id, listed)) if fit.is_automatic else set()
        for plateau in (*listed, *vars(fit.module).values()):
            is_by_hand = isinstance(plateau, ReduceLROnPlateau) and id(plateau) not in by_lightning
            # An override of `step` may never call its base class.
            if is_by_hand and self._adopt(plateau) and not is_lightnings(type(plateau).step, "torch."):
                fit.wraps.wrap_stateful(plateau, "step", never_compiled(self._step))

    def _adopt(self, plateau: Any) -> bool:
        """Return False for the scheduler of an optimizer that the trainer does not have, which is the rank's own."""
        for number, optimizer in enumerate(self._fit.optimizers()):
            if optimizer is unwrap_optimizer(plateau.optimizer):
                self._plateaus[number] = plateau
                self._book.open()
                return True
        return False

    def _step(self, wrapped: Any, plateau: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._decisions.is_deciding or self._is_stepping or plateau is None or not self._adopt(plateau):
            return wrapped(*args, **kwargs)
        if args:
            args = (self._agreed_value(args[0]), *args[1:])
        elif "metrics" in kwargs:
            kwargs = {**kwargs, "metrics": self._agreed_value(kwargs["metrics"])}
        self._has_stepped = self._is_stepping = True
        try:
            return wrapped(*args, **kwargs)
        finally:
            self._is_stepping = False

    def _agreed_value(self, value: Any) -> Any:
        number, shown = as_number(value), self._shown_values()
        keys = [key for key, own in self._own.items() if number is not None and math.isclose(number, own, rel_tol=1e-6)]
        keys = [key for key in keys if shown.get(key) is value] or keys
        outcomes = {float(self._agreed[key].value) if key in self._agreed else number for key in keys}
        if len(outcomes) != 1 or keys[0] not in self._agreed:  # two keys may have one value on this rank by chance
            return value
        agreed = self._agreed[keys[0]]
        what = f"{portable(keys[0])} {agreed.fault}. On stock each rank's plateau scheduler follows its own value"
        self._fit.changes.note(_PATCH, f"{what}. All followed {float(agreed.value):.4g}", "plateau")
        return agreed.value if torch.is_tensor(value) else float(agreed.value)

    def _shown_values(self) -> dict[str, Any]:
        """Return `callback_metrics` as it was last read. Reading it anew could start a reduction."""
        log = self._fit.internals.log
        connector = self._fit.find(log.connector)
        return dict(connector._callback_metrics if log.read else connector.callback_metrics)

    # Agreeing beforehand.

    @override
    def on_batches_done(self) -> None:
        self._agree()

    @override
    def on_evaluation_end(self) -> None:
        self._agree()

    def _agree(self) -> None:
        if self._does_any_rank_have_one and self._fit.can_meet:
            own = self._logged_values()
            entries = {key: self._book.entry(key) for key in sorted(own, key=portable)}
            self._agreed = self._agreement.agree({key: (own[key], entry) for key, entry in entries.items() if entry})
            self._own = {key: float(value) for key, value in own.items()}

    def _logged_values(self) -> dict[str, Any]:
        """Return what a read of `callback_metrics` would, without a reduction."""
        fit, log, values = self._fit, self._fit.internals.log, self._shown_values()
        results = fit.trainer._results if log.read else None
        for label, entry in epoch_entries(results or {}).items():
            if entry.is_tensor and not (entry.meta.sync.should or log.forces_sync):
                values[label.epoch_name] = entry.value / getattr(entry, "cumulated_batch_size", 1)
        return {key: value for key, value in values.items() if isinstance(key, str) and as_number(value) is not None}

    # Comparing afterwards.

    @override
    def on_notice_due(self, notice: Notice) -> None:
        if self._plateaus or self._does_any_rank_have_one:
            notice.has_plateau, notice.rates = True, digest_of(repr(self._rates()).encode())
            notice.has_stepped_plateau, self._has_stepped = self._has_stepped, False
            notice.waits |= self._steps_in_batches

    @override
    def on_notice(self, highest: Notice, lowest: Notice) -> None:
        if not highest.has_plateau:
            return
        self._does_any_rank_have_one = self._fit.meets_after_last_epoch = True
        self._book.open()
        # From now on all wait for each notice, so that no step is taken at different rates.
        self._steps_in_batches |= bool(highest.has_stepped_plateau and not lowest.waits)
        if lowest.has_plateau and highest.has_stepped_plateau and highest.rates != lowest.rates:
            self._take_those_of_rank_zero()

    def _rates(self) -> list[list[float]]:
        return [[float(group["lr"]) for group in optimizer.param_groups] for optimizer in self._fit.optimizers()]

    def _take_those_of_rank_zero(self) -> None:
        fit, own = self._fit, self._rates()
        states = {number: _plain_state(plateau) for number, plateau in self._plateaus.items()}
        rates, states = fit.ranks.gather(([], {}) if fit.ranks.rank else (own, states))[0]
        for optimizer, of_groups in zip(fit.optimizers(), rates):
            for group, rate in zip(optimizer.param_groups, of_groups):
                group["lr"] = group["lr"].fill_(rate) if torch.is_tensor(group["lr"]) else rate
        for number in states.keys() & self._plateaus.keys():
            vars(self._plateaus[number]).update(states[number])
        if rates != own:
            what = f"a plateau scheduler left rank {fit.ranks.rank} with other rates than rank 0 in epoch {fit.epoch}"
            fit.changes.note(_PATCH, f"{what}. Stock would have trained different models. All took rank 0's", "rates")


def _plain_state(plateau: Any) -> dict[str, Any]:
    state = plateau.state_dict()
    return {name: value for name, value in state.items() if isinstance(value, (int, float)) or name == "_last_lr"}
