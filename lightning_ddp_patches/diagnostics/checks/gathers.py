"""Calls of `self.all_gather` that are about to abort, or that cut a loss off from its gradient."""

from __future__ import annotations

import re
import sys
from typing import Any

import torch

from ...data.nests import shapes_in, tensors_in
from ...fit.listener import override
from ...metrics.logbook import arguments_of
from ...patching.messages import ranks_in_words
from ...ranks.collectives import digest_of
from ..hangs.stacks import Site, site_of, stack_of
from ..verdict import Finding
from .check import Check

_CANNOT_FEED_A_LOSS = re.compile(r"self\.log(_dict)?\(|\.(detach|item|tolist|numpy|argmax)\(")


class GatherCheck(Check):
    @override
    def on_fit_start(self) -> None:
        if hasattr(self.fit.module, "all_gather"):
            self.fit.wrap_callback(self.fit.module, "all_gather", self._all_gather)

    def look_at(self, tensors: list[torch.Tensor], given: dict[str, Any], site: Site) -> None:
        raise NotImplementedError

    def _all_gather(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self.boundary:
            given = arguments_of(wrapped, args, kwargs)
            self.look_at(list(tensors_in(next(iter(given.values())))), given, site_of(stack_of(sys._getframe())))
        return wrapped(*args, **kwargs)


class ShapesDiffer(GatherCheck):
    code = "shapes-differ"

    @override
    def look_at(self, tensors: list[torch.Tensor], given: dict[str, Any], site: Site) -> None:
        if not (given.get("group") in (None, torch.distributed.group.WORLD) and self.fit.can_talk):
            return
        # A gather, as the user's is, so that a rank that is alone here fails just as on stock.
        own = torch.tensor([digest_of(shapes_in(tensors).encode())], device=self.fit.ranks.device)
        digests = [torch.empty_like(own) for _ in range(self.fit.ranks.size)]
        torch.distributed.all_gather(digests, own)
        self.note_checked("the shapes in all_gather")
        if all(torch.equal(digest, own) for digest in digests):
            return
        holders: dict[str, list[int]] = {}
        for rank, shapes in enumerate(self.fit.ranks.gather(shapes_in(tensors))):
            holders.setdefault(shapes, []).append(rank)
        words = [f"{shapes} on {ranks_in_words(ranks)}" for shapes, ranks in list(holders.items())[:3]]
        try:
            self.verdict.add(
                Finding(
                    self.code,
                    f"all_gather at {site.line}, in {site.hook}, gets {', but '.join(words)}.",
                    "the ranks have kept different numbers of outputs. gloo aborts on that, and NCCL may hang.",
                    "pad them to one shape, or use `torch.distributed.all_gather_object`.",
                ),
                subject=site.line,
            )
        finally:
            self.fit.ranks.barrier()  # so that rank 0 has spoken before another aborts


class GatherDropsGradient(GatherCheck):
    code = "gather-drops-gradient"

    @override
    def look_at(self, tensors: list[torch.Tensor], given: dict[str, Any], site: Site) -> None:
        if not (self.fit.trains and site.hook.startswith("training_step")):
            return
        self.note_checked("gradients through all_gather")
        # A single number is most likely a loss that is gathered to be logged.
        has_gradient = torch.is_grad_enabled() and any(
            tensor.requires_grad and tensor.numel() > 1 for tensor in tensors
        )
        if has_gradient and not given.get("sync_grads") and not _CANNOT_FEED_A_LOSS.search(site.source):
            self.verdict.add(
                Finding(
                    self.code,
                    f"all_gather at {site.line} gets a tensor that needs a gradient, and passes none back.",
                    "its sync_grads is False by default. A loss that uses the result does not train through it.",
                    "pass sync_grads=True. If no gradient is meant to flow, gather `tensor.detach()`.",
                ),
                subject=site.line,
            )
