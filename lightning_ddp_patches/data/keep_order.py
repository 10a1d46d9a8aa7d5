"""Lightning shuffles a training loader that has `shuffle=False`, as it documents. This keeps the loader's order."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DistributedSampler, SequentialSampler

from ..fit.fit import changes_of
from ..fit.listener import override
from ..fit.patch import Patch
from ..patching.targets import Target
from ..patching.versions import Releases
from ..patching.wrapping import Wraps
from ..releases.lightning import Internals
from . import loaders
from .loader_requests import LoaderRequest, on_each_loader

_KEPT = "stock would have shuffled a loader that has shuffle=False. It kept its order"


class KeepOrder(Patch):
    name = "keep_order"
    repairs = "shuffle=False being shuffled"
    releases = Releases("1.0")
    is_opt_in = True

    @staticmethod
    @override
    def targets(internals: Internals) -> list[Target]:
        return [internals.data.prepare]

    @staticmethod
    @override
    def install(package: str, internals: Internals, wraps: Wraps) -> None:
        on_each_loader(package, internals, wraps, _in_order)


def _in_order(request: LoaderRequest, loader: Any) -> Any:
    result, order = request.stock(loader), loaders.order_of(loader)
    is_unshuffled_shard = isinstance(order, DistributedSampler) and not order.shuffle  # in a batch sampler
    if loaders.iterates_as(order, SequentialSampler) or is_unshuffled_shard:
        for sampler in loaders.samplers_in(result):
            if isinstance(sampler, DistributedSampler) and sampler.shuffle:
                changes_of(request.trainer).note("keep_order", _KEPT)
                sampler.shuffle = False
    return result
