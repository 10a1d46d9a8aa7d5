"""The moments of a fit. A patch or a check overrides those that it hears."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any, Callable, Collection, ContextManager, Sequence, cast

from ..patching.overriding import override as override

if TYPE_CHECKING:
    from ..gradients.engines.engine import Averaged, Engine


_NO_BOUNDARY = contextlib.nullcontext()


class FitListener:
    """Lightning's own hooks are heard before any callback hears them. Only `on_fit_start` finds the ranks together."""

    boundary: ContextManager[None] = _NO_BOUNDARY  # what its moments raise goes through this

    def __init_subclass__(cls) -> None:
        unknown = [name for name in vars(cls) if name.startswith("on_") and name not in MOMENTS]
        if unknown:
            raise TypeError(f"{cls.__name__} listens for {', '.join(unknown)}, but a fit has no such moment.")

    def on_fit_start(self) -> None:
        """Every rank has the package, and they have just met."""

    def on_engine_installed(self, engine: Engine) -> None:
        """At the first batch of each wrapper whose gradients are ours."""

    def on_train_start(self) -> None: ...

    def on_epoch_start(self) -> None: ...

    def on_first_batch_due(self) -> None:
        """An epoch is about to fetch it. Only `uneven_inputs` tells us."""

    def on_batch(self, batch: Any, loader: int) -> None:
        """Before a step of training or evaluation, and before `on_batch_start`."""

    def on_batch_start(self, index: int) -> None: ...

    def on_training_step(self) -> None:
        """Before the loop's call of it. Only while an engine is installed, like the next three."""

    def on_gradients_averaged(self, averaged: Averaged) -> None: ...

    def on_empty_backward(self) -> None:
        """One of Lightning's would have synchronised, but reached no parameter on this rank."""

    def on_bare_backward(self, slots: list[int], is_local: bool) -> None:
        """Under manual optimization, after one that Lightning did not run. `is_local` under `no_sync`."""

    def on_backward_start(self, is_local: bool) -> None:
        """Before one of Lightning's own, with the hooks around it."""

    def on_loss(self, loss: Any) -> None:
        """Of that backward."""

    def on_before_backward(self) -> None:
        """Lightning's hook of that name."""

    def on_gradients_due(self, optimizer: Any, closure_to_come: bool) -> None:
        """Under manual optimization, an optimizer or a GradScaler is about to use them. It may come several times."""

    def on_optimizer_stepped(self, optimizer: Any) -> None:
        """Under manual optimization. Also when a GradScaler has skipped the step."""

    def on_batch_end(self) -> None: ...

    def on_epoch_end(self) -> None:
        """Lightning 1.3 and 1.4 do not tell us."""

    def on_epoch_done(self) -> None:
        """After the epoch's hooks, validation and schedulers."""

    def on_evaluation_start(self) -> None:
        """Of a validation, a test or a prediction."""

    def on_evaluation_end(self) -> None: ...

    def on_train_end(self) -> None:
        """Not on a rank that is leaving by an exception."""

    def on_fit_end(self, result: Any) -> None:
        """After all of Lightning's hooks, unless the run has raised."""


MOMENTS = [name for name in vars(FitListener) if name.startswith("on_")]


def all_of(listeners: Sequence[FitListener], done: Collection[Callable[..., None]] = ()) -> FitListener:
    """A listener that passes each moment on, in order, to the methods that hear it and are not `done`."""

    def passing_on(name: str) -> Callable[..., None]:
        hearing = [each for each in listeners if getattr(type(each), name) is not vars(FitListener)[name]]
        methods: list[Any] = [getattr(each, name) for each in hearing if getattr(each, name) not in done]

        def moment(*args: Any) -> None:
            for method in methods:
                try:
                    method(*args)
                except Exception:
                    with method.__self__.boundary:
                        raise

        is_direct = len(methods) == 1 and methods[0].__self__.boundary is _NO_BOUNDARY
        return cast("Callable[..., None]", methods[0]) if is_direct else moment

    everyone = FitListener()
    vars(everyone).update({name: passing_on(name) for name in MOMENTS})
    return everyone
