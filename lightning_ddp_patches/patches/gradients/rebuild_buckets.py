"""DDP fixes its buckets when it is built, and rebuilds them in the next `forward` or `manual_backward`.

With `find_unused_parameters=False` an unused parameter makes that rebuild raise, and a parameter that
is unfrozen later is never in a bucket. With this patch buckets follow the gradients, and change only
between backwards, by a vote. Without it the backward patches keep to the parameters that were
trainable at the start, and leave `find_unused_parameters=False` to torch.
"""

from ...fit.listener import override
from ...patching.versions import Releases
from ..patch import Patch


class RebuildBuckets(Patch):
    name = "rebuild_buckets"
    repairs = "unused, unfrozen and added parameters"
    releases = Releases("1.0")
    needs_one_of = ("manual_backward", "automatic_backward")

    @override
    def lets_parameters_change(self) -> bool:
        return True
