"""Lets a patch take part when Lightning makes a rank's loader from the user's. That can be before a fit begins."""

from __future__ import annotations

import contextlib
import inspect
import os
from operator import attrgetter
from typing import Any, Callable, Iterator, NamedTuple

from torch.utils.data import DataLoader

from ..fit.fit import is_ordinary_ddp
from ..patching.wrapping import Wraps
from ..releases.lightning import Internals


class LoaderRequest(NamedTuple):
    trainer: Any
    package: str
    internals: Internals
    is_training: bool
    is_predicting: bool
    stock: Callable[[Any], Any]  # what Lightning makes of a loader

    @property
    def lightning_shards(self) -> bool:
        return bool(attrgetter(self.internals.data.shards)(self.trainer))

    def unsharded(self, loader: Any) -> Any:
        """Return what Lightning makes of the loader with `replace_sampler_ddp=False`."""
        with changed(self.trainer, self.internals.data.shards, False):
            return self.stock(loader)


@contextlib.contextmanager
def changed(root: Any, path: str, value: Any) -> Iterator[None]:
    before = attrgetter(path)(root)
    assign(root, path, value)
    try:
        yield
    finally:
        assign(root, path, before)


def assign(root: Any, path: str, value: Any) -> None:
    holder, _, name = path.rpartition(".")
    setattr(attrgetter(holder)(root) if holder else root, name, value)


def takes_part(trainer: Any, package: str, internals: Internals) -> bool:
    # Fault-tolerant training puts samplers of its own in, and checks their types.
    return os.environ.get("PL_FAULT_TOLERANT_TRAINING", "0") == "0" and is_ordinary_ddp(trainer, package, internals)


def on_each_loader(package: str, internals: Internals, wraps: Wraps, make: Callable[[LoaderRequest, Any], Any]) -> None:
    """Call `make` with each DataLoader that Lightning prepares. It returns this rank's loader."""

    def prepare(wrapped: Any, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        trainer = getattr(owner, "trainer", owner)
        is_cycling = bool(args) and type(args[0]).__name__ == "CycleIterator"
        loader = args[0].loader if is_cycling else args[0] if args else None
        if not isinstance(loader, DataLoader) or not takes_part(trainer, package, internals):
            return wrapped(*args, **kwargs)
        given = inspect.signature(wrapped).bind(*args, **kwargs).arguments
        mode = given.get("mode")
        # 1.3 and 1.4 give the trainer's stage as the mode, whichever loader it is.
        is_training = mode in (None, "train") and given.get("shuffle", given.get("train")) is not False
        request = LoaderRequest(
            trainer,
            package,
            internals,
            is_training,
            mode == "predict",
            lambda offered: wrapped(offered, *args[1:], **kwargs),
        )
        if not is_cycling:
            return make(request, loader)
        args[0].loader = make(request, loader)
        return args[0]

    wraps.wrap(internals.data.prepare.owner(package), internals.data.prepare.name, prepare)
