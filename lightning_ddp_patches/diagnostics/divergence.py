"""The guard: compares the trained parameters across ranks, now and then."""

from __future__ import annotations

import multiprocessing
import zlib
from typing import Any, NamedTuple

from ..control.bits import both_ways, is_unanimous, members_of
from ..control.coordinator import merge_masks
from ..control.standings import Operation
from ..fit.fit import Fit, lineage
from ..fit.listener import FitListener, override
from ..patching.messages import complain, first_few, ranks_in_words
from ..reducer.checksum import checksum
from ..reducer.comm_hooks import hook_label
from ..reducer.parameters import ignored_by, is_in_shared_memory, is_ordinary, parameters_of, unignored_parameters

_FIRST_STEPS = 3
_GROWTH = 4
_LONGEST_INTERVAL = 5000
# Methods under which ranks hold different weights between steps, on purpose.
_DIFFER_BY_DESIGN = ("localsgd", "hook_with_zero")


def next_check(step: int) -> int:
    return step + 1 if step < _FIRST_STEPS else min(step * _GROWTH, step + _LONGEST_INTERVAL)


class _Finding(NamedTuple):
    when: str
    message: str


class DivergenceCheck(FitListener):
    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._raises = fit.mode in ("audit", "strict")
        self._is_on = True
        self._steps, self._due = 0, 1
        self._trained: set[str] = set()  # names of parameters that were ever trained
        self._suspected: _Finding | None = None  # at the last batch's end
        self._stepped = False  # in this batch
        self._synchronised = False  # since the last manual optimizer step
        self._last_backward_was_local = False

    @override
    def on_backward_start(self, is_local: bool) -> None:
        self._last_backward_was_local = is_local
        self._synchronised |= not is_local
        self._stepped |= not is_local and self._fit.is_automatic

    @override
    def on_bare_backward(self, slots: list[int], is_local: bool) -> None:
        self.on_backward_start(is_local)

    @override
    def on_optimizer_stepped(self, optimizer: Any) -> None:
        # A step on gradients that the user kept local is local SGD.
        if self._last_backward_was_local and not self._synchronised:
            self._is_on = False
        self._synchronised = self._last_backward_was_local = False
        self._stepped = True

    @override
    def on_batch_end(self) -> None:
        stepped, self._stepped = self._stepped, False
        self._steps += stepped
        if stepped and self._steps >= self._due:
            self._due = self._steps + 1 if self._fit.mode == "audit" else next_check(self._steps)
            self._suspected = self._check(self._when("after"), self._steps)

    @override
    def on_batch_start(self, index: int) -> None:
        # The user's own hooks come after ours, and may have brought the ranks together again.
        if self._suspected:
            self._report(self._check(self._suspected.when, self._steps))

    @override
    def on_train_end(self) -> None:
        if self._fit.has_ended_together and (self._steps or not self._last_backward_was_local):
            when = self._suspected.when if self._suspected else self._when("at the end of training, after")
            self._report(self._check(when, 0))

    def _when(self, lead: str) -> str:
        return f"{lead} step {self._steps} of this fit (global_step {self._fit.trainer.global_step})"

    def _report(self, finding: _Finding | None) -> None:
        self._suspected = None
        if finding:
            self._is_on = False
            if self._raises or self._fit.coordinator.rank == 0:
                complain(finding.message, fatal=self._raises)

    def _check(self, when: str, subject: int) -> _Finding | None:
        fit, coordinator = self._fit, self._fit.coordinator
        if not self._is_on or fit.wrapper is None or coordinator.size == 1:
            return None
        methods = " ".join([hook_label(fit.wrapper), *map(lineage, fit.optimizers())]).lower()
        if any(mark in methods for mark in _DIFFER_BY_DESIGN):
            self._is_on = False
            return None
        trained = self._trained_parameters()
        # A spawned rank other than the first, that still has the memory it was handed.
        is_spawned = fit.trainer.local_rank > 0 and multiprocessing.current_process().name != "MainProcess"
        shares_memory = is_spawned and any(map(is_in_shared_memory, trained.values()))
        sums = [(name, checksum(parameter)) for name, parameter in trained.items()]
        digest = both_ways(zlib.crc32(repr(sums).encode()))
        result = coordinator.ask(Operation.CHECK, shares_memory, digest, subject=subject, patience=fit.patience).result
        if not result:
            return self._suspected
        if result.words[0]:
            return _Finding(
                when,
                f"the ranks share their parameter memory {when}, so each update lands once for each rank: "
                f"{first_few(list(trained))}. The spawn_memory patch repairs this.",
            )
        if is_unanimous(result.words[1]):
            return None
        message = describe_divergence(
            coordinator.exchange(dict.fromkeys(sums, 1 << coordinator.rank), merge_masks), when
        )
        return _Finding(when, message) if message else None

    def _trained_parameters(self) -> dict[str, Any]:
        wrapper, ignored = self._fit.wrapper, ignored_by(self._fit.wrapper)
        compared = {id(each) for name, each in unignored_parameters(wrapper.module, ignored) if name not in ignored}
        optimized = {id(each) for optimizer in self._fit.optimizers() for each in parameters_of(optimizer)}
        named = {name: each for name, each in self._fit.module.named_parameters() if id(each) in compared}
        self._trained.update(
            name
            for name, each in named.items()
            if each.is_leaf and (each.grad is not None or (each.requires_grad and id(each) in optimized))
        )
        return {name: each for name, each in named.items() if name in self._trained and is_ordinary(each)}


def describe_divergence(holders: dict[tuple[str, int], int], when: str) -> str | None:
    """`holders` has a mask of ranks for each (name, checksum). A parameter that some ranks lack is no finding."""
    by_name: dict[str, list[int]] = {}
    for (name, _), ranks in holders.items():
        by_name.setdefault(name, []).append(ranks)
    names, ranks = [], 0
    for name, masks in by_name.items():
        first, *others = sorted(masks, key=lambda mask: mask & -mask)
        if others:
            names.append(name)
            ranks |= first & -first | sum(others)
    if not names:
        return None
    first, *others = members_of(ranks)
    return f"the ranks have diverged {when}: rank {first} differs from {ranks_in_words(others)} in {first_few(names)}."
