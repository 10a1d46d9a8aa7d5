"""RuntimeError: Expected to mark a variable ready only once.

Under manual optimization backward runs inside DDP's `forward`, before that has armed the reducer. Lightning 1.0 does
not average it, and 1.1 averages only the first of a step. Later releases arm the reducer in `manual_backward`, from
the parameters that the loss's graph shows. A checkpoint, `inputs=` or a loss that reaches no parameter proves that
guess wrong. Reported in https://github.com/Lightning-AI/pytorch-lightning/issues/4953.

We leave the arming to the backward itself, when it is known whether it has to be held, and finish the reduction before
`manual_backward` returns. So clipping sees averaged gradients. `bare_gradients.py` covers `loss.backward()`.
"""

from __future__ import annotations

from typing import Any

import torch

from ..fit.listener import override
from ..fit.patch import Patch
from ..patching.targets import Target
from ..patching.versions import Releases
from ..releases.lightning import Internals, fit_targets
from .autograd import Backward
from .faults import Fault

_MANUAL_BACKWARD = Target("core", "LightningModule.manual_backward", 2)
_PLAIN_ARITHMETIC = ("AccumulateGrad", "Mul", "Div", "AddBackward", "Sum", "Mean", "Clone", "Copy", "ToCopy")
_MOST_NODES_OF_A_PLACEHOLDER = 8


class ManualBackward(Patch):
    name = "manual_backward"
    repairs = "gradients under manual optimization"
    releases = Releases("1.0")

    @staticmethod
    @override
    def targets(internals: Internals) -> list[Target]:
        return [*fit_targets(internals), _MANUAL_BACKWARD]

    @override
    def on_batch_start(self, index: int) -> None:
        if not self.fit.is_automatic:
            self.fit.wrap(self.fit.internals.inner_backward, self._backward)
            self.fit.stop_telling(self.on_batch_start)

    @override
    def on_backward_start(self, is_local: bool) -> None:
        if self.fit.is_automatic:
            self.fit.stop_telling(self.on_backward_start)
        elif self.fit.averager and self.fit.averager.has_failed:
            self.fit.averager.refuse_retry()

    def _backward(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the backward of a `manual_backward` as one that synchronises, unless the user is in `no_sync`."""
        fit, averager = self.fit, self.fit.averager
        if averager is None or fit.is_automatic:
            return wrapped(*args, **kwargs)
        averager.is_in_synchronising_backward = averager.ddp.require_backward_grad_sync
        if averager.is_in_synchronising_backward and not fit.internals.averages_manual_backward:
            self.note_change("each manual_backward was averaged, where this Lightning trains different models")
        try:
            return wrapped(*args, **kwargs)
        finally:
            averager.is_in_synchronising_backward = averager.is_arming_requested = False

    @override
    def on_empty_backward(self, backward: Backward) -> None:
        """Take part in the other ranks' reduction, unless this was an inner loop of this rank's own."""
        fit, averager = self.fit, self.fit.averager
        if averager is None or fit.is_automatic:
            return
        if not averager.is_in_synchronising_backward and fit.is_backward_local and _is_placeholder(backward):
            fit.is_backward_local = not averager.ddp.require_backward_grad_sync  # as on the ranks that had a loss
        elif averager.is_in_synchronising_backward and _is_placeholder(backward):
            had_local_gradients = bool(averager.local)
            if averager.average_now(has_loss=False) or had_local_gradients:
                averager.owner.note_fault(Fault.NO_GRADIENT)


def _is_placeholder(backward: Backward) -> bool:
    """Return True for a constant that no model has computed, which is how a rank says that it has no loss.

    That is `torch.zeros((), requires_grad=True)`, another single number, or the mean of some zeros, scaled or not.
    """
    if backward.inputs is not None or not all(map(torch.is_tensor, backward.roots)):
        return False
    nodes = [root.grad_fn for root in backward.roots if root.grad_fn]
    for node in nodes:
        if len(nodes) > _MOST_NODES_OF_A_PLACEHOLDER or not type(node).__name__.startswith(_PLAIN_ARITHMETIC):
            return False
        nodes += [child for child, _ in node.next_functions if child is not None]
    if any(isinstance(leaf, torch.nn.Parameter) for leaf in backward.leaves()):
        return False
    is_zero = not any(root.detach().bool().any() for root in backward.roots)
    return is_zero or all(leaf.dim() == 0 for leaf in backward.leaves())
