"""Gradients that Lightning's backward did not make: from `loss.backward()`, or assigned by hand. Stock never averages
them, and the ranks train different models. Reported in https://github.com/Lightning-AI/pytorch-lightning/issues/9237.

They may also be local on purpose, as in MAML's inner loop, or the user may average them. So we wait for a proof: all
ranks have stepped on such gradients, and their weights differ at the batch's end. Then the ranks take the mean of their
weights and optimizer states, which for one step of SGD is exact. From then on we average before each step.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from ..fit.fit import Fit
from ..fit.listener import FitListener, override
from ..fit.notice import Notice
from ..patching.messages import warn
from ..ranks.checksum import checksum
from ..ranks.collectives import Ranks
from ..releases.pytorch import reserve_address
from .averager import Averager
from .averager_setup import driving_patch
from .parameters import gradient_of, parameters_of

# Under automatic optimization only these run between Lightning's backward and the optimizer's step.
_HOOKS_BEFORE_A_STEP = (
    "backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "configure_gradient_clipping",
    "optimizer_step",
)


class BareGradients(FitListener):
    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._is_proven = False
        self._averaged: dict[int, Any] = {}  # the gradients after the last reduction, by their addresses
        self._has_backward = False  # of Lightning's, in this batch
        self._stepped: dict[int, int | None] = {}  # optimizers, by number, with their weights' checksum before that
        self._stepped_before_notice: dict[int, int | None] = {}
        self._batches, self._next_comparison = 0, 1  # counted in batches in which all ranks had such a step

    @override
    def on_fit_start(self) -> None:
        fit = self._fit
        if fit.is_automatic and not fit.has_own_hook(*_HOOKS_BEFORE_A_STEP):
            fit.stop_telling(*(getattr(self, name) for name in vars(BareGradients) if name.startswith("on_")))
        else:
            fit.watches_steps = True

    @override
    def on_batch_start(self, index: int) -> None:
        self._has_backward = False

    @override
    def on_backward_start(self, is_local: bool) -> None:
        self._has_backward = True

    @override
    def on_gradients_averaged(self) -> None:
        if self._fit.averager:
            gradients = map(gradient_of, self._fit.averager.parameters)
            self._averaged = {grad._cdata: reserve_address(grad) for grad in gradients if grad is not None}

    @override
    def on_gradients_due(self, optimizer: Any) -> None:
        fit, averager = self._fit, self._fit.averager
        if averager is None or fit.is_backward_local or not averager.ddp.require_backward_grad_sync:
            return  # a step on gradients that the user keeps local is never a proof
        newcomers = averager.rebuilder.new_parameters.find() if self._is_proven and averager.rebuilder else []
        known = {*averager.reducer_of, *map(id, newcomers)} if newcomers else averager.reducer_of
        parameters = [parameter for parameter in parameters_of(optimizer) if id(parameter) in known]
        bare = [
            parameter
            for parameter, gradient in zip(parameters, map(gradient_of, parameters))
            if gradient is not None and (gradient._cdata not in self._averaged or id(parameter) in averager.local)
        ]
        if self._is_proven:
            if parameters and averager.ranks.highest([bool(bare)])[0]:
                self._average(averager, bare)
        elif bare or (parameters and not (self._has_backward or fit.is_automatic)):
            number = list(map(id, fit.optimizers())).index(id(optimizer))
            if number not in self._stepped:
                self._stepped[number] = _checksum_of(parameters) if self._is_comparison_due else None
            fit.has_shared_step |= not self._has_backward

    @override
    def on_optimizer_stepped(self, optimizer: Any) -> None:
        averager = self._fit.averager
        if averager and averager.local:
            averager.local.difference_update(map(id, parameters_of(optimizer)))
        if self._is_proven:  # the next step's gradients may be written into these very tensors
            for gradient in map(gradient_of, parameters_of(optimizer)):
                if gradient is not None:
                    self._averaged.pop(gradient._cdata, None)

    @override
    def on_notice_due(self, notice: Notice) -> None:
        notice.has_bare_step = bool(self._stepped)
        notice.waits |= bool(self._stepped) and self._is_comparison_due
        self._stepped_before_notice, self._stepped = self._stepped, {}

    @override
    def on_notice(self, highest: Notice, lowest: Notice) -> None:
        if not lowest.has_bare_step or self._fit.averager is None:
            return
        if lowest.waits and self._is_comparison_due:
            self._compare_weights(self._fit.averager)
        self._batches += 1

    @property
    def _is_comparison_due(self) -> bool:
        return self._batches + 1 >= self._next_comparison

    def _compare_weights(self, averager: Averager) -> None:
        ranks, optimizers, stepped = averager.ranks, self._fit.optimizers(), self._stepped_before_notice
        counts = ranks.total([number in stepped for number in range(len(optimizers))])
        numbers = [number for number, count in enumerate(counts) if count == ranks.size]
        held = {
            number: [
                parameter for parameter in parameters_of(optimizers[number]) if id(parameter) in averager.reducer_of
            ]
            for number in numbers
        }
        checksums = {number: _checksum_of(held[number]) for number in numbers}
        if not ranks.are_equal(checksums):
            self._is_proven = True
            _take_mean_of_weights(ranks, {optimizers[number]: held[number] for number in numbers})
            _take_lowest_scale(ranks, list(self._fit.scalers.values()))
            if averager.rebuilder and averager.reducers[0].finds_unused:  # its search remembers the bare gradients
                averager.rebuilder.rebuild(averager.parameters)
            self._report([parameter for number in numbers for parameter in held[number]], averager)
        # Equal weights count only if they have moved, since a warm-up may start at a rate of 0.
        elif ranks.highest([any(checksums[number] != stepped[number] for number in numbers)])[0]:
            self._next_comparison = 2 * (self._batches + 1)

    def _average(self, averager: Averager, bare: list[torch.Tensor]) -> None:
        memory = set()
        for parameter in bare:
            gradient = parameter.grad
            if self._fit.is_standing_by and id(parameter) not in averager.local:
                parameter.grad = None  # it was assigned from a batch that is only being repeated
            # `torch.autograd.grad` may return one tensor for two parameters, or one whose elements share their memory.
            elif not gradient.is_sparse and (gradient.data_ptr() in memory or 0 in gradient.stride()):
                parameter.grad = torch.empty_like(parameter).copy_(gradient.detach())
            elif not gradient.is_sparse:
                memory.add(gradient.data_ptr())
        averager.local.update(map(id, bare))
        averager.average_now()

    def _report(self, parameters: list[torch.Tensor], averager: Averager) -> None:
        fit, names = self._fit, averager.owner.names_of(parameters)
        fit.changes.note(
            driving_patch(fit),
            f"{names} took a step on gradients that nothing had averaged {fit.place}. Stock would have trained "
            "different models. The weights were averaged once, and the gradients before each later step",
            "bare",
        )
        if fit.trainer.is_global_zero:
            warn(
                "the ranks' weights came apart in a step on gradients from loss.backward(), or that were assigned by "
                "hand. Such gradients are now averaged before each step, but code in between, such as clipping, sees "
                "only its own rank's. Call self.manual_backward(loss), or if you mean local SGD, run the backward "
                "under self.trainer.model.no_sync()."
            )


def _checksum_of(parameters: list[torch.Tensor]) -> int:
    return hash(tuple(map(checksum, parameters)))


def _take_mean_of_weights(ranks: Ranks, held: dict[Any, list[torch.Tensor]]) -> None:
    for optimizer, parameters in held.items():
        for parameter in parameters:
            parameter.data.copy_(_mean(ranks, parameter.data))
        # A rank that had no gradient, or whose GradScaler skipped the step, has no state yet.
        own = [{key: _outline(value) for key, value in optimizer.state.get(one, {}).items()} for one in parameters]
        for parameter, *outlines in zip(parameters, *ranks.gather(own)):
            for key, outline in {key: value for theirs in outlines for key, value in theirs.items()}.items():
                _merge_state(ranks, optimizer.state[parameter], key, outline, parameter)


def _outline(value: Any) -> Any:
    """Return what a rank that lacks this part of an optimizer's state needs in order to make it."""
    if torch.is_tensor(value):
        return tuple(value.shape), str(value.dtype).replace("torch.", ""), value.device.type == "cpu", value.is_sparse
    return value if isinstance(value, (int, float)) else None


def _merge_state(ranks: Ranks, state: dict[str, Any], key: str, outline: Any, parameter: torch.Tensor) -> None:
    if not isinstance(outline, tuple):
        if outline is not None:
            state[key] = type(outline)(ranks.highest([state.get(key) or 0])[0])
        return
    shape, dtype, is_on_cpu, is_sparse = outline
    if not torch.is_tensor(state.get(key)):
        like = parameter if shape == tuple(parameter.shape) else torch.empty(shape)
        state[key] = torch.zeros_like(
            like, dtype=getattr(torch, dtype), device="cpu" if is_on_cpu else parameter.device
        )
    value = state[key].detach()
    if is_sparse:
        state[key] = _mean(ranks, value.to_dense() if value.is_sparse else value).to(value.device).to_sparse(1)
    elif key == "step" or not (value.is_floating_point() or value.is_complex()):
        value.copy_(ranks.all_reduce(value.double(), dist.ReduceOp.MAX))
    else:
        value.copy_(_mean(ranks, value))


def _mean(ranks: Ranks, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_complex():  # old back ends take no complex numbers
        return torch.view_as_complex(_mean(ranks, torch.view_as_real(tensor)))
    exact = tensor.to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
    return ranks.all_reduce(exact) / ranks.size


def _take_lowest_scale(ranks: Ranks, scalers: list[Any]) -> None:
    """Give all ranks the lowest scale, since an overflow on one rank has lowered only that rank's."""
    for scaler, *states in zip(scalers, *ranks.gather([scaler.state_dict() for scaler in scalers])):
        if all(states):  # a scaler that is disabled has none
            scaler.load_state_dict(min(states, key=lambda state: (state["scale"], state["_growth_tracker"])))
