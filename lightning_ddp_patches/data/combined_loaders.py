"""Lightning 1.2 to 1.5 can pass over the loaders inside a CombinedLoader, so that every rank reads all of them."""

from __future__ import annotations

import copy
from typing import Any

from torch.utils.data import DataLoader

from ..fit.fit import changes_of, is_a
from ..patching.wrapping import Wraps
from ..releases.lightning import Internals, module_of
from . import loaders
from .loader_requests import takes_part

_NOT_SHARDED = "stock would have given every rank all samples of a CombinedLoader. Its loaders were sharded"


def shard_combined_loaders(package: str, internals: Internals, wraps: Wraps) -> None:
    def request(wrapped: Any, trainer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = wrapped(*args, **kwargs)
        if not takes_part(trainer, package, internals):
            return result
        # The stage is told by its name, or in 1.2 by its hook.
        stages = ("train", module_of(trainer).train_dataloader)
        is_training = any(given in stages for given in (*args, *kwargs.values()))
        prepare = getattr(trainer, internals.data.prepare.name)

        def shard(loader: Any) -> Any:
            sharded = prepare(loader, is_training)
            if sharded is not loader:
                changes_of(trainer).note("samplers", _NOT_SHARDED, "combined")
            return sharded

        return _with_combined(result, package, shard, is_inside=False)

    wraps.wrap(internals.data.request.owner(package), internals.data.request.name, request)


def _with_combined(value: Any, package: str, prepare: Any, is_inside: bool) -> Any:
    """Return a copy of a nest of loaders, in which those inside a CombinedLoader are prepared."""
    if not loaders.loaders_in(value):
        return value
    if isinstance(value, DataLoader):
        return prepare(value) if is_inside else value
    if is_a(value, "CycleIterator", package):
        return _with_combined(value.loader, package, prepare, is_inside)
    if is_a(value, "CombinedLoader", package):
        combined = loaders.twin_of(value, loaders=_with_combined(value.loaders, package, prepare, is_inside=True))
        if combined.mode == "max_size_cycle":
            combined._wrap_loaders_max_size_cycle()
        return combined
    if isinstance(value, dict):
        nest = copy.copy(value)
        nest.update({key: _with_combined(part, package, prepare, is_inside) for key, part in value.items()})
        return nest
    if type(value) in (list, tuple):
        return type(value)(_with_combined(part, package, prepare, is_inside) for part in value)
    return value
