"""Parameters that differ between the ranks: those that are trained, and frozen ones that have changed."""

from __future__ import annotations

import multiprocessing
from typing import Any, Hashable, Iterable

from ...fit.fit import Fit
from ...fit.listener import override
from ...gradients.parameters import ignored_by, is_in_shared_memory, parameters_of, unignored_parameters
from ...patching.messages import first_few
from ...ranks.checksum import checksum, has_checksum
from ...releases.pytorch import is_static
from ..verdict import Finding, Verdict
from .check import Comparison, Holders, differing, who_differs


class WeightsDiffer(Comparison):
    code = "weights-differ"

    def __init__(self, fit: Fit, verdict: Verdict) -> None:
        super().__init__(fit, verdict)
        self._trained: set[str] = set()  # names of parameters that were ever trained
        self._changed: set[str] = set()  # and of frozen ones that have changed on this rank
        self._first_seen: dict[str, int] | None = None  # checksums of the frozen ones
        self._before_first_step: dict[str, int] | None = None
        self.note_not_checked("the weights, because the ranks never met after an optimizer step")

    @override
    def on_batch_start(self, index: int) -> None:
        if self._first_seen is None and self.fit.wrapper is not None and self.fit.group.size() > 1:
            parameters = self._parameters()
            self._first_seen = {
                name: checksum(parameter) for name, parameter in parameters.items() if name not in self._trained
            }
        if self.fit.wrapper is not None:
            self.fit.stop_telling(self.on_batch_start)

    @override
    def on_backward_start(self, is_local: bool) -> None:
        if self._before_first_step is None and self._first_seen is not None and self.fit.wrapper is not None:
            parameters = self._parameters()
            self._before_first_step = {name: checksum(parameters[name]) for name in self._trained & parameters.keys()}
        self.fit.stop_telling(self.on_backward_start, self.on_gradients_due)

    @override
    def on_gradients_due(self, optimizer: Any) -> None:
        self.on_backward_start(is_local=False)

    @override
    def facts(self) -> Iterable[Hashable]:
        parameters, first_seen = self._parameters(), {} if self._first_seen is None else self._first_seen
        now = {name: checksum(parameter) for name, parameter in parameters.items()}
        frozen = now.keys() - self._trained
        self._changed.update(name for name in frozen if first_seen.setdefault(name, now[name]) != now[name])
        yield from (("now", fact) for fact in now.items())
        yield from (("before", fact) for fact in sorted((self._before_first_step or {}).items()))
        yield from (("trained", name) for name in now if name in self._trained)
        yield from (("changed", name) for name in sorted(self._changed))
        # A spawned rank other than the first, that still has the memory it was handed.
        is_spawned = self.fit.trainer.local_rank > 0 and multiprocessing.current_process().name != "MainProcess"
        if is_spawned and any(
            is_in_shared_memory(parameter) for name, parameter in parameters.items() if name in self._trained
        ):
            yield "shared", None

    @override
    def judge(self, holders: Holders, when: str) -> Finding | None:
        self.note_checked("the weights, with frozen ones that change")
        now, before, trained, changed, shared = (
            {fact: ranks for (kind, fact), ranks in holders.items() if kind == wanted}
            for wanted in ("now", "before", "trained", "changed", "shared")
        )
        if shared:
            return Finding(
                self.code,
                f"the ranks share their parameter memory {when}, so each update lands once for each rank: "
                f"{first_few(list(trained))}.",
                "ddp_spawn hands CPU ranks the same memory.",
                self.by_patch("spawn_memory"),
                patch="spawn_memory",
            )
        found = {name: pairs for name, pairs in differing(now).items() if name in trained or name in changed}
        if not found:
            return None
        frozen, early = [name for name in found if name not in trained], [*filter(found.get, differing(before))]
        evidence = f"the ranks have diverged {when}: {who_differs(found.values())} in {first_few(list(found))}."
        evidence += f" No optimizer trains {first_few(frozen)}." * bool(frozen)
        evidence += f" They differed before the first optimizer step in {first_few(sorted(early))}." * bool(early)
        may_be_gradients = not (frozen or early or self.verdict.has("rates-differ"))
        patch = ("automatic_backward" if self.fit.is_automatic else "manual_backward") if may_be_gradients else None
        return Finding(self.code, evidence, *self._cause_and_remedy(bool(frozen), bool(early)), patch)

    def _cause_and_remedy(self, has_frozen: bool, differed_early: bool) -> tuple[str, str]:
        if self.verdict.has("rates-differ"):
            return "the ranks' optimizer settings, which came to differ first.", "see rates-differ."
        if differed_early:
            return (
                "each rank initialises them from its own first batch, as ActNorm does.",
                "after that initialisation, call `torch.distributed.broadcast(parameter.data, 0)` for each.",
            )
        if has_frozen:
            return (
                "each rank updates them from its own batches, as with a codebook that is a moving average.",
                "call `torch.distributed.all_reduce` on the batch's statistics before the update.",
            )
        own_code = "If your code changes them, give it the same inputs on every rank, or broadcast them afterwards."
        if is_static(self.fit.wrapper):
            cause = "static_graph=True, with which DDP averages only the parameters that the first step has used."
            return cause, f"if later steps use others, set static_graph=False. {own_code}"
        if self.fit.repairs_gradients:
            return "something other than an averaged gradient changed them on one rank.", own_code
        by_patch = self.by_patch("manual_backward, automatic_backward or rebuild_buckets")
        return (
            "stock DDP did not average their gradients, or your code changes them on each rank by itself.",
            f"if it is the gradients, {by_patch} {own_code}",
        )

    def _parameters(self) -> dict[str, Any]:
        wrapper, ignored = self.fit.wrapper, ignored_by(self.fit.wrapper)
        compared = {
            id(parameter) for name, parameter in unignored_parameters(wrapper.module, ignored) if name not in ignored
        }
        optimized = {id(parameter) for optimizer in self.fit.optimizers() for parameter in parameters_of(optimizer)}
        named = {name: parameter for name, parameter in self.fit.module.named_parameters() if id(parameter) in compared}
        self._trained.update(
            name
            for name, parameter in named.items()
            if parameter.is_leaf
            and (parameter.grad is not None or (parameter.requires_grad and id(parameter) in optimized))
        )
        return {name: parameter for name, parameter in named.items() if has_checksum(parameter)}
