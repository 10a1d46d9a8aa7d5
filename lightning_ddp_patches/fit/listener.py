"""The moments of a fit. A patch or a check overrides those that it hears."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any, Callable, ContextManager

from ..patching.overriding import override as override

if TYPE_CHECKING:
    from ..gradients.autograd import Backward
    from ..gradients.averager import Averager
    from .notice import Notice


_NO_BOUNDARY = contextlib.nullcontext()


class FitListener:
    """A moment that has the name of one of Lightning's hooks is heard before any callback hears that hook."""

    boundary: ContextManager[None] = _NO_BOUNDARY  # what its moments raise goes through this

    def __init_subclass__(cls) -> None:
        unknown = [name for name in vars(cls) if name.startswith("on_") and name not in MOMENTS]
        if unknown:
            raise TypeError(f"{cls.__name__} listens for {', '.join(unknown)}, but a fit has no such moment.")

    def on_fit_start(self) -> None:
        """Every rank has the package, and they have just met."""

    def on_train_start(self) -> None: ...

    def on_epoch_start(self) -> None: ...

    def on_batches_due(self) -> None:
        """An epoch's hooks have run, and it is about to iterate its loader. This is a meeting point."""

    def on_averager_installed(self, averager: Averager) -> None:
        """This comes before the first batch of each wrapper whose gradients we see to."""

    def on_batch(self, batch: Any, loader: int) -> None:
        """This comes before a step of training or evaluation, and before `on_batch_start`."""

    def on_evaluation_batch(self, loader: int) -> None: ...

    def on_batch_start(self, index: int) -> None: ...

    def on_backward_start(self, is_local: bool) -> None:
        """One of Lightning's own backwards is about to run, with the hooks around it."""

    def on_loss(self, loss: Any) -> None:
        """That backward has this loss."""

    def on_reduction_due(self) -> None:
        """All ranks are about to average gradients. Only an averager tells of this and of the next three."""

    def on_gradients_averaged(self) -> None: ...

    def on_local_backward(self) -> None:
        """A backward that does not synchronise has given gradients to some parameters."""

    def on_empty_backward(self, backward: Backward) -> None:
        """A backward has reached no parameter."""

    def on_gradients_due(self, optimizer: Any) -> None:
        """An optimizer or a GradScaler is about to use the gradients.

        This may come several times, if `watches_steps`.
        """

    def on_optimizer_stepped(self, optimizer: Any) -> None:
        """An optimizer has stepped, or a GradScaler has skipped its step. This comes if `Fit.watches_steps`."""

    def on_batch_end(self) -> None: ...

    def on_notice_due(self, notice: Notice) -> None:
        """Fill in what this rank has to say, after a batch or at a meeting point."""

    def on_notice(self, highest: Notice, lowest: Notice) -> None:
        """Every rank hears each notice once, and at the same point. If `lowest.waits`, it has only just been sent."""

    def on_notice_unheard(self) -> None:
        """This rank has waited for its notice, but some others will hear it only after their next batch."""

    def on_epoch_notice_due(self, notice: Notice) -> None:
        """Fill in what belongs only to the notice of `on_batches_due`."""

    def on_epoch_notice(self, highest: Notice, lowest: Notice) -> None: ...

    def on_batches_done(self) -> None:
        """The batches of an epoch, an evaluation or one of its loaders have ended. This is a meeting point."""

    def on_validation_due(self) -> None:
        """A validation in a fit is about to begin. If `Fit.evaluates_in_lockstep`, this is a meeting point."""

    def on_decision_due(self) -> None:
        """Lightning is about to have a callback or a scheduler follow a logged value. This is a meeting point."""

    def on_epoch_end(self) -> None:
        """The hooks at an epoch's end are about to run. Lightning 1.3 and 1.4 do not tell us."""

    def on_epoch_done(self) -> None:
        """The epoch's hooks, validation and schedulers have all run."""

    def on_evaluation_start(self) -> None:
        """A validation, a test or a prediction begins."""

    def on_evaluation_end(self) -> None: ...

    def on_train_end(self) -> None:
        """Training has ended. A rank that is leaving by an exception does not hear this."""

    def on_fit_end(self, result: Any) -> None:
        """All of Lightning's hooks have run, and the run has not raised."""


MOMENTS = [name for name in vars(FitListener) if name.startswith("on_")]


class Listeners(FitListener):
    """Passes each moment on to the listeners that override it, in the order in which they were added."""

    def __init__(self) -> None:
        self._methods: dict[str, list[Any]] = {name: [] for name in MOMENTS}

    def add(self, listener: FitListener) -> None:
        for name in MOMENTS:
            if getattr(type(listener), name) is not vars(FitListener)[name]:
                self._set_methods(name, [*self._methods[name], getattr(listener, name)])

    def remove(self, method: Callable[..., None]) -> None:
        for name, methods in self._methods.items():
            if method in methods:
                self._set_methods(name, [other for other in methods if other != method])

    def _set_methods(self, name: str, methods: list[Any]) -> None:
        """Have a moment call these. A call that is under way keeps its old list."""

        def moment(*args: Any) -> None:
            for method in methods:
                try:
                    method(*args)
                except Exception:
                    # A check's boundary swallows the error. Entering it only now keeps a step cheap.
                    with method.__self__.boundary:
                        raise

        self._methods[name] = methods
        is_direct = len(methods) == 1 and methods[0].__self__.boundary is _NO_BOUNDARY
        setattr(self, name, methods[0] if is_direct else moment)
