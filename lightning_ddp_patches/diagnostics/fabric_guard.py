"""The guard's check of weights for one wrapper under Fabric. It looks as a backward starts, between two steps."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any

from ..fit.run import Run
from ..gradients.autograd import Backward
from ..gradients.buffers import note_backward
from ..gradients.parameters import ignored_by, unignored_parameters
from ..patching.messages import first_few
from ..ranks.checksum import checksum, has_checksum
from ..releases.pytorch import collectives_issued
from .boundary import Boundary
from .checks.check import differing, who_differs
from .checks.weights import WeightsDiffer
from .guard import next_check
from .posts import Holders, Posts
from .verdict import Finding, Verdict

_CODE = WeightsDiffer.code


class FabricGuard:
    def __init__(self, run: Run, verdict: Verdict, posts: Posts, ddp: Any, number: int) -> None:
        self._run, self._verdict, self._posts = run, verdict, posts
        self._ddp, self._number = weakref.ref(ddp), number
        self._parameter_ids = set(map(id, ddp.module.parameters()))
        self._backwards, self._due = 0, 1  # that are not under `no_sync`

    def on_backward(self, backward: Backward) -> bool:
        """Return True if it has looked."""
        ddp = self._ddp()
        if ddp is None or not backward.reaches(self._parameter_ids):
            return False
        note_backward(ddp)
        is_due = ddp.require_backward_grad_sync and self._backwards >= self._due and not self._verdict.has(_CODE)
        with Boundary(_CODE, self._verdict):
            self._posts.on_batch_end()
            if is_due:
                self._look(ddp)
        self._backwards += ddp.require_backward_grad_sync
        self._verdict.steps = max(self._verdict.steps, self._backwards)
        return bool(is_due)

    def _look(self, ddp: Any) -> None:
        self._due = self._backwards + 1 if self._run.mode == "audit" else next_check(self._backwards)
        trained = {name: one for name, one in unignored_parameters(ddp.module, ignored_by(ddp)) if one.requires_grad}
        facts: list[Any] = [
            (name, checksum(parameter)) for name, parameter in trained.items() if has_checksum(parameter)
        ]
        # A rank that runs backwards of its own is at another point of the job, which its count of collectives shows.
        name = f"{self._number}-{self._backwards}-{collectives_issued(ddp.process_group)}"
        self._posts.post(name, {_CODE: facts}, partial(self._judge, self._backwards))

    def _judge(self, backwards: int, holders: dict[str, Holders]) -> None:
        self._verdict.checked[_CODE] = "the weights"
        found = differing(holders[_CODE])
        if found:
            finding = Finding(
                _CODE,
                f"the ranks have diverged after {backwards} backwards: {who_differs(found.values())} in "
                f"{first_few(list(found))}.",
                "gradients that DDP did not average, as from a second backward after one forward, or from a call that "
                "goes around the model's forward. Or your code changes them on each rank by itself.",
                "pass the module that `fabric.setup` returns to `lightning_ddp_patches.patch_ddp`, which averages "
                "every backward. If your code changes them, broadcast them afterwards.",
            )
            self._verdict.add(finding, is_fatal=self._run.may_raise)
