"""Finds trainable tensors that the wrapper's reducers were not built with. It looks before each reduction, so it is
written to stay out of Python's loops."""

from __future__ import annotations

import weakref
from itertools import chain
from operator import is_
from typing import TYPE_CHECKING, Any, Iterable

import torch

from .parameters import can_have_gradient, ignored_by, parameters_of, requires_grad, unignored_parameters

if TYPE_CHECKING:
    from .averager import Averager


class NewParameters:
    """Looks among the module's parameters and the optimizers'. One that DDP was told to ignore is never new."""

    def __init__(self, averager: Averager) -> None:
        self._averager = averager
        self._declined: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self._outsiders: list[torch.Tensor] = []  # that no reducer has. Most are frozen
        self._tables: list[Any] = []  # live views of each module's parameters and children, if no optimizers are known
        self._last_seen: list[Any] | None = None  # all that those or the optimizers held
        # With optimizers to go by, a module that is attached later and that none of them holds is no part of the job.
        self._at_start = weakref.WeakValueDictionary({id(one): one for one in averager.ddp.module.parameters()})

    def find(self) -> list[torch.Tensor]:
        optimizers = self._averager.owner.optimizers()
        seen: list[Any] = []
        if optimizers is None:
            seen.extend(chain.from_iterable(self._tables))
        for optimizer in optimizers or ():
            for group in optimizer.param_groups:
                seen.extend(group["params"])
        if self._last_seen is None or len(seen) != len(self._last_seen) or not all(map(is_, seen, self._last_seen)):
            self._look_again(optimizers)
        return list(filter(requires_grad, self._outsiders)) if self._outsiders else []

    def decline(self, parameters: Iterable[torch.Tensor]) -> None:
        """Take these for each rank's own from now on."""
        self._declined.update({id(parameter): parameter for parameter in parameters})
        self.forget()

    def forget(self) -> None:
        self._last_seen, self._outsiders = None, []

    def _look_again(self, optimizers: list[Any] | None) -> None:
        ddp = self._averager.ddp
        in_module = [parameter for _, parameter in unignored_parameters(ddp.module, ignored_by(ddp))]
        ignored = set(map(id, ddp.module.parameters())).difference(map(id, in_module))
        if optimizers is None:
            self._tables = [table.values() for one in ddp.module.modules() for table in (one._parameters, one._modules)]
            candidates, self._last_seen = in_module, list(chain.from_iterable(self._tables))
        else:
            optimized = list(chain.from_iterable(map(parameters_of, optimizers)))
            candidates = [*(parameter for parameter in in_module if id(parameter) in self._at_start), *optimized]
            self._last_seen = optimized
        known = {*self._averager.reducer_of, *self._declined, *ignored}
        outsiders = {id(parameter): parameter for parameter in candidates if id(parameter) not in known}
        self._outsiders = list(filter(can_have_gradient, outsiders.values()))
