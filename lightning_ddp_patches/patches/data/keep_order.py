"""Lightning shuffles a training loader that has `shuffle=False`, as it documents. This keeps the loader's order."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DistributedSampler, SequentialSampler

from ...fit.listener import override
from ...fit.loader_requests import LoaderRequest, on_each_loader
from ...fit.seams import Seams
from ...patching.targets import Target
from ...patching.versions import Releases
from ...patching.wrapping import Wraps
from ...sampling import loaders
from ..patch import Patch


class KeepOrder(Patch):
    name = "keep_order"
    repairs = "shuffle=False being shuffled"
    releases = Releases("1.0")
    is_opt_in = True

    @staticmethod
    @override
    def targets(seams: Seams) -> list[Target]:
        return [seams.data.prepare]

    @staticmethod
    @override
    def install(package: str, seams: Seams, wraps: Wraps) -> None:
        on_each_loader(package, seams, wraps, _in_order)


def _in_order(request: LoaderRequest, loader: Any) -> Any:
    result, order = request.stock(loader), loaders.order_of(loader)
    is_unshuffled_shard = isinstance(order, DistributedSampler) and not order.shuffle  # in a batch sampler
    if loaders.iterates_as(order, SequentialSampler) or is_unshuffled_shard:
        for sampler in loaders.samplers_in(result):
            if isinstance(sampler, DistributedSampler):
                sampler.shuffle = False
    return result
