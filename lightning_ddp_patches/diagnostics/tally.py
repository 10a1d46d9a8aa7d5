"""Counts what happens to each parameter during a fit, for the ParameterReport."""

from __future__ import annotations

from functools import partial
from typing import Any, Collection

from ..fit.driver import LightningDriver
from ..fit.fit import identity, running_fits, unwrap_optimizer
from ..gradients.averager import parameters_of
from ..gradients.graph import accumulator_of, can_have_gradient
from .checksum import checksum
from .mailbox import PATIENCE_SECONDS, Mailbox


class Tally:
    def __init__(self, trainer: Any, module: Any) -> None:
        self._trainer = trainer
        self._parameters = {name: each for name, each in module.named_parameters() if can_have_gradient(each)}
        self._initial = {name: checksum(each) for name, each in self._parameters.items()}
        self._steps = 0
        self._counts = dict.fromkeys(map(id, self._parameters.values()), 0)
        self._this_step: set[int] = set()
        self._hooks: list[Any] = []

        self._fit = running_fits.get(identity(trainer))
        wrapper = self._fit.wrapper if self._fit and not self._fit.why_foreign() else None
        self._mailbox = Mailbox(wrapper) if wrapper else None
        if self._fit:
            self._fit.on("averaged", self._on_averaged)
            self._fit.cleanup.callback(self._unhook)
        for parameter in self._parameters.values():
            node = accumulator_of(parameter)
            self._hooks.append((node, node.register_hook(partial(self._on_gradient, parameter))))

    def end_step(self) -> None:
        self._steps += 1
        for key in self._this_step & self._counts.keys():
            self._counts[key] += 1
        self._this_step.clear()

    def close(self) -> list[dict[str, Any]]:
        self._unhook()
        mine = {name: [self._counts[id(each)], checksum(each)] for name, each in self._parameters.items()}
        ranks = None
        if self._mailbox and self._fit and not self._fit.is_interrupted:
            self._mailbox.post("report", mine)
            ranks = self._mailbox.collect("report", PATIENCE_SECONDS)
        owners: dict[int, list[str]] = {}
        for number, optimizer in enumerate(map(unwrap_optimizer, self._trainer.optimizers)):
            for parameter in parameters_of(optimizer):
                owners.setdefault(id(parameter), []).append(f"{number}:{type(optimizer).__name__}")
        rows = []
        for name, parameter in self._parameters.items():
            counts, sums = zip(*(rank[name] for rank in ranks or [mine] if name in rank))
            rows.append(
                {
                    "name": name,
                    "module": name.rpartition(".")[0],
                    "optimizers": owners.get(id(parameter), []),
                    "steps": self._steps,
                    "steps_with_gradient": max(counts),
                    "moved": mine[name][1] != self._initial[name],
                    "ranks_agree": len(set(sums)) == 1 if ranks else None,
                }
            )
        return rows

    def _on_gradient(self, parameter: Any, _inputs: Any, gradients: Any) -> None:
        if any(gradient is not None for gradient in gradients):
            self._this_step.add(id(parameter))

    def _on_averaged(self, driver: LightningDriver, indices: Collection[int]) -> None:
        self._this_step.update(id(driver.averager.roster.parameters[index]) for index in indices)

    def _unhook(self) -> None:
        while self._hooks:
            self._hooks.pop()[1].remove()


def table(rows: list[dict[str, Any]]) -> str:
    modules: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        modules.setdefault(row["module"] or "(top level)", []).append(row)
    lines = [("module", "optimizer", "steps with gradient", "moved", "ranks agree")]
    for module, members in modules.items():
        optimizers = sorted({name for row in members for name in row["optimizers"] or ["none"]})
        counts = sorted({row["steps_with_gradient"] for row in members})
        steps = f"{counts[0]}" + (f" to {counts[-1]}" if counts[1:] else "") + f" of {members[0]['steps']}"
        lines.append((module, ", ".join(optimizers), steps, _answer(members, "moved"), _answer(members, "ranks_agree")))
    widths = [max(map(len, column)) for column in zip(*lines)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _answer(rows: list[dict[str, Any]], key: str) -> str:
    values = {row[key] for row in rows}
    return "partly" if len(values) > 1 else {True: "yes", False: "no", None: "-"}[values.pop()]
