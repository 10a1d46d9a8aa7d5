"""Counts what happens to each parameter during a fit, for the ParameterReport."""

from __future__ import annotations

from functools import partial, reduce
from typing import Any

from ..fit.fit import identity, running_fits, unwrap_optimizer
from ..fit.listener import FitListener, override
from ..gradients.parameters import accumulator_of, can_have_gradient, parameters_of
from ..ranks.checksum import checksum


class ParameterCounts(FitListener):
    def __init__(self, trainer: Any, module: Any) -> None:
        self._trainer = trainer
        self._parameters = {
            name: parameter for name, parameter in module.named_parameters() if can_have_gradient(parameter)
        }
        self._initial = {name: checksum(parameter) for name, parameter in self._parameters.items()}
        self._steps = 0
        self._counts = dict.fromkeys(map(id, self._parameters.values()), 0)
        self._this_step: set[int] = set()
        self._hooks: list[Any] = []
        fit = running_fits.get(identity(trainer))
        self._fit = fit if fit and fit.has_met else None

    def start(self) -> None:
        if self._fit:
            self._fit.add_listeners(self)
            self._fit.cleanup.callback(self._unhook)
        for parameter in self._parameters.values():
            node = accumulator_of(parameter)
            self._hooks.append((node, node.register_hook(partial(self._on_gradient, parameter))))

    @override
    def on_gradients_averaged(self) -> None:
        for parameter in self._fit.averager.parameters if self._fit and self._fit.averager else ():
            gradient = None if id(parameter) in self._this_step else parameter.grad
            if gradient is not None and not gradient.is_sparse and gradient.ne(0).any():  # another rank's
                self._this_step.add(id(parameter))

    def end_step(self) -> None:
        self._steps += 1
        for key in self._this_step & self._counts.keys():
            self._counts[key] += 1
        self._this_step.clear()

    def close(self) -> list[dict[str, Any]]:
        self._unhook()
        mine = {
            name: (self._counts[id(parameter)], checksum(parameter), True)
            for name, parameter in self._parameters.items()
        }
        everyone = None
        fit = self._fit
        if fit and fit.can_talk and "ParameterReport" in fit.shared_callbacks and not fit.is_interrupted:
            everyone = reduce(_merge, fit.ranks.gather(mine))
        owners: dict[int, list[str]] = {}
        for number, optimizer in enumerate(map(unwrap_optimizer, self._trainer.optimizers)):
            for parameter in parameters_of(optimizer):
                owners.setdefault(id(parameter), []).append(f"{number}:{type(optimizer).__name__}")
        rows = []
        for name, parameter in self._parameters.items():
            count, _, ranks_agree = (everyone or mine)[name]
            rows.append(
                {
                    "name": name,
                    "module": name.rpartition(".")[0],
                    "optimizers": owners.get(id(parameter), []),
                    "steps": self._steps,
                    "steps_with_gradient": count,
                    "moved": mine[name][1] != self._initial[name],
                    "ranks_agree": ranks_agree if everyone else None,
                }
            )
        return rows

    def _on_gradient(self, parameter: Any, _inputs: Any, gradients: Any) -> None:
        if any(gradient is not None for gradient in gradients):
            self._this_step.add(id(parameter))

    def _unhook(self) -> None:
        while self._hooks:
            self._hooks.pop()[1].remove()


def _merge(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """Return each name's most steps with a gradient, a checksum, and whether all ranks have that checksum."""
    both = {name: (first[name], second[name]) for name in first.keys() & second.keys()}
    merged = {name: (max(a[0], b[0]), a[1], a[2] and b[2] and a[1] == b[1]) for name, (a, b) in both.items()}
    return {**first, **second, **merged}
