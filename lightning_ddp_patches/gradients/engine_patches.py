"""The patches that an engine carries out. `engine_setup.py` asks which of them are applied."""

from ..fit.patch import Patch
from ..patching.versions import Releases


class AutomaticBackward(Patch):
    """Under automatic optimization DDP guesses the gradients from what `training_step` returns.

    The guess misses parameters inside re-entrant checkpoints, gradients accumulated earlier, and a loss
    that reaches no parameter. We average what backward really touched.
    """

    name = "automatic_backward"
    repairs = "gradients that DDP does not foresee"
    releases = Releases("1.0")


class RebuildBuckets(Patch):
    """DDP fixes its buckets when it is built, and rebuilds them in the next `forward` or `manual_backward`.

    With `find_unused_parameters=False` an unused parameter makes that rebuild raise, and a parameter that
    is unfrozen later is never in a bucket. With this patch any parameter may be unused, unfrozen or added.
    """

    name = "rebuild_buckets"
    repairs = "unused, unfrozen and added parameters"
    releases = Releases("1.0")
    needs_one_of = ("manual_backward", "automatic_backward")


class StaticGraph(Patch):
    """With `static_graph=True` DDP holds back the first backward's gradients, and sends them from a node in its graph.

    Under manual optimization backward never passes that node, so nothing is averaged, and under accumulation the
    first backward is local, which crashes. With this patch an engine drives such a wrapper like any other.
    """

    name = "static_graph"
    repairs = "static_graph with manual steps or accumulation"
    releases = Releases("1.0")
    needs_one_of = ("rebuild_buckets",)
