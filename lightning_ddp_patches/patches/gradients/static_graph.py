"""With `static_graph=True` DDP holds back the first backward's gradients, and sends them from a node in its graph.

Under manual optimization backward never passes that node, so nothing is averaged, and under accumulation the
first backward is local, which crashes. With this patch our reducer drives such a wrapper like any other.
"""

from ...fit.listener import override
from ...patching.versions import Releases
from ..patch import Patch


class StaticGraph(Patch):
    name = "static_graph"
    repairs = "static_graph with manual steps or accumulation"
    releases = Releases("1.0")
    needs_one_of = ("rebuild_buckets",)

    @override
    def drives_static_graph(self) -> bool:
        return True
