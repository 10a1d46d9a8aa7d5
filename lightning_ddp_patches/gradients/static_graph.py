"""With `static_graph=True` DDP holds back the first backward's gradients, and sends them from a node in its graph.

Under manual optimization backward never passes that node, so nothing is averaged. Under accumulation the first
backward is local, which crashes, and with several optimizers the graph is not static. Such a job gets a reducer that
is not static. Any other is left wholly to torch.
"""

from __future__ import annotations

from ..fit.fit import Fit
from ..fit.listener import override
from ..fit.patch import Patch
from ..patching.versions import Releases
from ..releases.pytorch import is_static
from .averager import Averager


class StaticGraph(Patch):
    name = "static_graph"
    repairs = "static_graph with manual steps or accumulation"
    releases = Releases("1.0")
    needs_one_of = ("rebuild_buckets",)

    @override
    def on_averager_installed(self, averager: Averager) -> None:
        if is_static(self.fit.wrapper) and averager.rebuilder:
            averager.rebuilder.rebuild(averager.parameters)
        reason = why_static_graph_fails(self.fit) if averager.was_static else None
        if reason:
            self.note_change(f"static_graph=True was switched off. With {reason}, stock crashes or averages nothing")


def why_static_graph_fails(fit: Fit) -> str | None:
    if not fit.is_automatic:
        return "manual optimization"
    if fit.trainer.accumulate_grad_batches != 1:
        return "accumulation"
    return "several optimizers" if len(fit.trainer.optimizers) > 1 else None
