"""Compares the trained parameters across ranks, now and then."""

from __future__ import annotations

import multiprocessing
import zlib
from typing import Any, NamedTuple

from ..fit.fit import Fit, lineage
from ..gradients.averager import parameters_of
from ..gradients.eligibility import hook_label
from ..gradients.roster import averaged_parameters
from ..patches.spawn_memory import is_in_shared_memory
from ..patching.messages import complain, first_few
from .checksum import checksum
from .mailbox import PATIENCE_SECONDS, Mailbox

_FIRST_STEPS = 3
_GROWTH = 4
_LONGEST_INTERVAL = 5000
# Methods under which ranks hold different weights between steps, on purpose.
_DIFFER_BY_DESIGN = ("localsgd", "hook_with_zero")


def next_check(step: int) -> int:
    return step + 1 if step < _FIRST_STEPS else min(step * _GROWTH, step + _LONGEST_INTERVAL)


class _Check(NamedTuple):
    key: str
    when: str
    names: dict[str, str]  # by the short key that stands for each in the store


class Guard:
    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._mailbox = Mailbox(fit.wrapper)
        self._raises = fit.mode in ("audit", "strict")
        self._is_on = self._mailbox.size > 1
        self._steps, self._due, self._ends = 0, 1, 0
        self._trained: set[int] = set()  # ids of parameters that were ever trained
        self._unread: list[_Check] = []
        self._stepped = False  # in this batch
        self._synchronised = False  # since the last manual optimizer step
        self._last_backward_was_local = False
        fit.on("synchronising_backward", lambda: self._on_backward(local=False))
        fit.on("local_backward", lambda: self._on_backward(local=True))
        fit.on("bare_backward", self._on_backward)
        fit.on("stepped", self._on_manual_step)
        fit.on("on_train_batch_end", self._on_batch_end)
        fit.on("on_train_end", self._on_end)

    def _on_backward(self, local: bool) -> None:
        self._last_backward_was_local = local
        self._synchronised |= not local
        self._stepped |= not local and self._fit.is_automatic

    def _on_manual_step(self, optimizer: Any) -> None:
        # A step on gradients that the user kept local is local SGD.
        if self._last_backward_was_local and not self._synchronised:
            self._is_on = False
        self._synchronised = self._last_backward_was_local = False
        self._stepped = True

    def _on_batch_end(self, *_: Any) -> None:
        stepped, self._stepped = self._stepped, False
        self._steps += stepped
        if stepped and self._steps >= self._due:
            self._due = self._steps + 1 if self._fit.mode == "audit" else next_check(self._steps)
            self._post(str(self._steps), f"after step {self._steps} of this fit")
            self._read(PATIENCE_SECONDS if self._raises else 0)
        elif self._unread:
            self._read(0)

    def _on_end(self, *_: Any) -> None:
        if self._fit.is_interrupted or (self._last_backward_was_local and not self._steps):
            return
        self._ends += 1
        self._post(f"end{self._ends}", f"at the end of training, after step {self._steps} of this fit")
        if self._unread:
            self._mailbox.collect(self._unread[-1].key, PATIENCE_SECONDS)
        self._read(0)

    def _post(self, key: str, when: str) -> None:
        fit, wrapper = self._fit, self._fit.wrapper
        if not self._is_on or wrapper is None:
            return
        methods = " ".join([hook_label(wrapper), *map(lineage, fit.optimizers())]).lower()
        if any(mark in methods for mark in _DIFFER_BY_DESIGN):
            self._is_on = False
            return
        trained = self._trained_parameters()
        # A spawned rank other than the first, that still has the memory it was handed.
        shared = fit.trainer.local_rank > 0 and multiprocessing.current_process().name != "MainProcess"
        shared = shared and any(map(is_in_shared_memory, trained.values()))
        keys = {f"{zlib.crc32(name.encode()):x}": name for name in trained}
        sums = {short: checksum(trained[name]) for short, name in keys.items()}
        self._mailbox.post(key, {"shared": shared, "sums": sums})
        if self._raises or self._mailbox.rank == 0:
            self._unread.append(_Check(key, f"{when} (global_step {fit.trainer.global_step})", keys))

    def _trained_parameters(self) -> dict[str, Any]:
        wrapper = self._fit.wrapper
        ignored = getattr(wrapper, "parameters_to_ignore", ())
        compared = {id(each) for name, each in averaged_parameters(wrapper.module, ignored) if name not in ignored}
        optimized = {id(each) for optimizer in self._fit.optimizers() for each in parameters_of(optimizer)}
        named = [(name, each) for name, each in self._fit.module.named_parameters() if id(each) in compared]
        self._trained.update(
            id(each) for _, each in named if each.grad is not None or (each.requires_grad and id(each) in optimized)
        )
        return {name: each for name, each in named if id(each) in self._trained}

    def _read(self, patience: float) -> None:
        unread = []
        for check in self._unread:
            answers = self._mailbox.collect(check.key, patience if check is self._unread[-1] else 0)
            finding = answers and _finding(check, answers)
            if finding:
                self._is_on, self._unread = False, []
                complain(finding, fatal=self._raises)
                return
            if answers is None:
                unread.append(check)
        # A rank that left early never posts. Keep asking only for the latest checks.
        self._unread = unread[-_FIRST_STEPS:]


def _finding(check: _Check, answers: list[Any]) -> str | None:
    if any(answer["shared"] for answer in answers):
        return (
            f"the ranks share their parameter memory {check.when}, so each update lands once for each rank: "
            f"{first_few(list(check.names.values()))}. The spawn_memory patch repairs this."
        )
    sums = [answer["sums"] for answer in answers]
    names, ranks = [], set()
    for short, name in check.names.items():
        holders = [(rank, each[short]) for rank, each in enumerate(sums) if short in each]
        others = {rank for rank, value in holders if value != holders[0][1]}
        if others:
            names.append(name)
            ranks |= {holders[0][0], *others}
    if not names:
        return None
    first, *rest = (f"rank {rank}" for rank in sorted(ranks))
    return f"the ranks have diverged {check.when}: {first} differs from {first_few(rest)} in {first_few(names)}."
