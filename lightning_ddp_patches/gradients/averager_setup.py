"""Installs an averager in each wrapper that a fit trains with, or says why the gradients stay stock."""

from __future__ import annotations

from typing import Any, Collection

import torch
import torch.distributed as dist

from .. import __version__
from ..fit.fit import Fit
from ..fit.listener import FitListener, override
from ..patching.messages import complain, first_few
from ..patching.wrapping import Wraps
from ..ranks.collectives import Ranks
from ..releases.lightning import known_forwards
from ..releases.pytorch import STOCK_POSTPONES_LOCAL_GRADIENTS, default_group, is_static, store_of
from . import wrappers
from .autograd import Backward
from .averager import Averager, Owner
from .eligibility import why_not_understood, why_tied_to_torch
from .faults import Fault
from .static_graph import why_static_graph_fails

_AUDITING = "auditing stock Lightning. Nothing is repaired, and the verdict comes at the end"
_OF_BUCKETS = (Fault.UNUSED, Fault.NEW, Fault.MOVED)


def driving_patch(fit: Fit) -> str:
    return "automatic_backward" if fit.is_automatic else "manual_backward"


class LightningOwner(Owner):
    """Under Lightning its own backwards synchronise. Any other may be one rank's private business."""

    def __init__(self, fit: Fit) -> None:
        self._fit = fit

    @override
    def synchronises(self) -> bool:
        # A user who calls the wrapper directly, say for a second pass in `optimizer_step`, gets an average from stock.
        averager = self._fit.averager
        return bool(averager and (averager.is_in_synchronising_backward or averager.is_arming_requested))

    @override
    def optimizers(self) -> list[Any]:
        return self._fit.optimizers()

    @override
    def postpones(self, parameter: torch.Tensor) -> bool:
        """A parameter that is toggled off waits for its optimizer's turn. Averaging twice would change last bits."""
        toggled_off = getattr(self._fit.module, "_param_requires_grad_state", ())
        can_wait = not self._fit.wrapper.gradient_as_bucket_view  # a view leaves with its bucket in any case
        return STOCK_POSTPONES_LOCAL_GRADIENTS and can_wait and parameter in toggled_off

    @override
    def names_of(self, parameters: Collection[torch.Tensor]) -> str:
        names = {id(parameter): name for name, parameter in self._fit.module.named_parameters()}
        unnamed = "a tensor of shape {} in an optimizer"
        return first_few([names.get(id(one)) or unnamed.format(list(one.shape)) for one in parameters], 1)

    @override
    def after_empty_backward(self, backward: Backward) -> None:
        self._fit.tell.on_empty_backward(backward)

    @override
    def after_local_backward(self) -> None:
        self._fit.tell.on_local_backward()

    @override
    def before_reduction(self) -> None:
        self._fit.has_shared_step = True
        self._fit.tell.on_reduction_due()

    @override
    def after_reduction(self) -> None:
        self._fit.tell.on_gradients_averaged()

    @override
    def note_fault(self, fault: Fault, parameters: Collection[torch.Tensor] = ()) -> None:
        fit = self._fit
        patch = "rebuild_buckets" if fault in _OF_BUCKETS and "rebuild_buckets" in fit.patches else driving_patch(fit)
        is_first = not fit.changes.has(patch, fault.name)
        words = fault.value.format(names=self.names_of(parameters), step=fit.place) if is_first else ""
        fit.changes.note(patch, words, fault.name)


def keep_sanity_check_from_arming(fit: Fit) -> None:
    """Keep a `validation_step` that enables gradients from arming the reducer, which could not be undone later."""
    if not fit.trains or driving_patch(fit) not in fit.patches:
        return

    def prepare_for_backward(reducer: Any, outputs: Any) -> None:
        is_too_early = (
            fit.is_evaluating and fit.batch_index is None and reducer is getattr(fit.wrapper, "reducer", None)
        )
        if not is_too_early:
            stock(reducer, outputs)

    stock = dist.Reducer.prepare_for_backward
    fit.until_first_batch.replace(dist.Reducer, "prepare_for_backward", prepare_for_backward)


class AveragerSetup(FitListener):
    """It waits for the first batch, because the user's hooks may yet change the wrapper."""

    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._served: Any = self  # the last wrapper that we have looked at
        self._wraps = Wraps()
        self._announced: str | None = None
        self._first_step = fit.trainer.global_step

    @override
    def on_fit_start(self) -> None:
        self._fit.cleanup.callback(self._uninstall)
        is_audit = self._fit.mode == "audit"
        self._fit.log(_AUDITING if is_audit else f"version {__version__} is active")

    @override
    def on_batches_due(self) -> None:
        if self._fit.averager and why_tied_to_torch(self._served):  # as when an epoch's hook has entered Join
            self._served = self
        self._serve()

    @override
    def on_batch_start(self, index: int) -> None:
        if self._fit.trainer.model is not self._served:
            self._serve()

    @override
    def on_backward_start(self, is_local: bool) -> None:
        fit = self._fit
        if fit.batch_index is not None:
            fit.stop_telling(self.on_backward_start)
        elif fit.trainer.global_step > self._first_step:
            fit.stop_telling(self.on_backward_start)
            complain("unable to apply: this training loop does not call on_train_batch_start.", fatal=fit.may_raise)

    @override
    def on_train_end(self) -> None:
        if self._fit.averager and self._fit.averager.rebuilder:
            self._fit.averager.rebuilder.restore_one_reducer()

    def _serve(self) -> None:
        """Install an averager in a new wrapper.

        Every rank is here: at an epoch's start, or after building that wrapper.
        """
        fit = self._fit
        if fit.wrapper is self._served:
            return
        self._uninstall()
        self._served = fit.wrapper
        reason = None if fit.mode == "audit" else fit.why_foreign() or self._install()
        if reason and reason != self._announced:
            self._announced = reason
            fit.log(f"gradients are left to stock Lightning: {reason}")

    def _install(self) -> str | None:
        """Return why the wrapper stays stock, if it does."""
        fit, wrapper = self._fit, self._fit.wrapper
        reason = why_tied_to_torch(wrapper)
        if reason:
            return reason
        ranks = Ranks(wrapper.process_group, fit.device)
        store = store_of(wrapper.process_group) or store_of(default_group())
        reason = ranks.first_objection(why_not_understood(wrapper, known_forwards(fit.package)) or self._why_not())
        if reason:
            return reason
        fit.repairs_gradients = True
        if is_static(wrapper) and not (why_static_graph_fails(fit) or fit.wants_full_engine):
            return None  # a healthy static graph is torch's own business

        parameters, owner = wrappers.take_parameters(wrapper, ranks), LightningOwner(fit)
        averager = fit.averager = Averager(wrapper, parameters, ranks, store, owner, fit.wants_full_engine)
        averager.may_arm_in_forward = len(fit.trainer.optimizers) == 1
        fit.wrap(fit.internals.training_step, self._training_step, self._wraps)
        fit.tell.on_averager_installed(averager)
        return None

    def _why_not(self) -> str | None:
        fit = self._fit
        if driving_patch(fit) not in fit.patches:
            return f"{driving_patch(fit)} is not applied"
        if is_static(fit.wrapper) and "static_graph" not in fit.patches:
            return "it uses static_graph=True, and static_graph is not applied"
        return "patch_ddp drives this wrapper" if id(fit.wrapper.reducer) in wrappers.averagers else None

    def _training_step(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        fit = self._fit
        averager, is_automatic = fit.averager, fit.is_automatic
        assert averager, "this is wrapped only while there is one"
        if averager.has_failed:
            averager.refuse_retry()
        averager.is_arming_requested, averager.is_in_training_step = False, is_automatic
        try:
            return wrapped(*args, **kwargs)
        finally:
            averager.is_in_training_step = False
            averager.is_arming_requested &= is_automatic  # Lightning 1.0 and 1.1 arm after a manual step too
            averager.has_step_requested_arming = averager.is_arming_requested

    def _uninstall(self) -> None:
        fit = self._fit
        self._wraps.undo()
        self._wraps = Wraps()
        if fit.averager:
            fit.averager.close()
        fit.averager, fit.repairs_gradients = None, False
