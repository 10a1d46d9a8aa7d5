"""A `training_step` that returns None skips its backward, and leaves the other ranks waiting.

Lightning also skips that rank's clipping and `GradScaler`, and from 2.3 it raises. Unless every rank
returns None, we give the rank a loss that reaches no parameter, and keep that loss out of the outputs.
"""

from __future__ import annotations

from typing import Any

import torch

from ..fit.driver import LightningDriver
from ..fit.fit import Fit
from ..fit.seams import fit_targets
from ..gradients.ballot import Topic
from ..patching.versions import Releases
from .patch import Patch

_NONE = object()  # carries a None past Lightning's check


class _SkippedBatch:
    def __init__(self, fit: Fit, driver: LightningDriver) -> None:
        self._fit, self._driver = fit, driver
        self._stood_in = False
        seams = fit.seams
        driver.wraps.wrap(seams.step_output.owner(fit.package), seams.step_output.name, self._step_output)
        driver.wraps.wrap(seams.step_result.owner(fit.package), seams.step_result.name, self._step_result)
        if seams.rejects_none:
            fit.wrap(seams.training_step, self._training_step, driver.wraps)
        fit.on("training_step", self._expect_output)
        self._expects_output = False

    def _expect_output(self) -> None:
        # The seams are shared by every trainer of the process, and by manual optimization.
        self._expects_output = self._fit.is_automatic

    def _training_step(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output = wrapped(*args, **kwargs)
        return _NONE if output is None and self._expects_output else output

    def _step_output(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._expects_output and args:
            self._expects_output = self._stood_in = False
            if args[0] is None or args[0] is _NONE:
                args = (self._stand_in(), *args[1:])
        return wrapped(*args, **kwargs)

    def _stand_in(self) -> torch.Tensor | None:
        wrapper, averager = self._driver.wrapper, self._driver.averager
        if not wrapper.require_backward_grad_sync:
            return None
        if averager.council.vote(Topic.SKIPPED_BATCH, None):
            averager.flush()  # the optimizer still steps, on what earlier batches accumulated
            return None
        self._stood_in = True
        return torch.zeros((), device=wrapper.device, requires_grad=True)

    def _step_result(self, wrapped: Any, loop: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = wrapped(*args, **kwargs)
        if self._stood_in:
            self._stood_in = False
            _mark_as_skipped(loop, result)
        return result


def _mark_as_skipped(loop: Any, result: Any) -> None:
    if hasattr(loop, "_curr_step_result"):  # to 1.3
        loop._curr_step_result = None
    elif isinstance(result, dict):  # 1.4
        result.clear()
    else:
        result.loss = None


PATCH = Patch(
    "skipped_batch",
    Releases("1.0"),
    lambda seams: [*fit_targets(seams), seams.step_output, seams.step_result],
    needs_one_of=("automatic_backward",),
    join=lambda fit: fit.on("takeover", lambda driver: _SkippedBatch(fit, driver)),
)
