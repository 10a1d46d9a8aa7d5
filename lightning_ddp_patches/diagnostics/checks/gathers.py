"""Calls of `self.all_gather` that are about to abort, or that cut a loss off from its gradient."""

from __future__ import annotations

import re
import sys
from typing import Any, Iterator, Mapping

import torch

from ...fit.listener import override
from ...metrics.logbook import arguments_of
from ...patching.messages import ranks_in_words
from ...ranks.masks import members_of
from ...ranks.positions import Topic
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
            self.look_at(list(_tensors_in(next(iter(given.values())))), given, site_of(stack_of(sys._getframe())))
        return wrapped(*args, **kwargs)


class ShapesDiffer(GatherCheck):
    code = "shapes-differ"

    @override
    def look_at(self, tensors: list[torch.Tensor], given: dict[str, Any], site: Site) -> None:
        coordinator = self.fit.coordinator
        is_of_all = given.get("group") in (None, torch.distributed.group.WORLD)
        mine = " and ".join(f"{list(each.shape)} of {str(each.dtype)[6:]}" for each in tensors[:8]) or "no tensor"
        if not (is_of_all and self.fit.can_talk and coordinator.ask(Topic.GATHER).all_came):
            return
        self.note_checked("the shapes in all_gather")
        shapes = coordinator.group_ranks(mine)
        if len(shapes) == 1:
            return
        words = [f"{each} on {ranks_in_words(members_of(ranks))}" for each, ranks in list(shapes.items())[:3]]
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
            coordinator.barrier()  # so that rank 0 has spoken before another aborts


class GatherDropsGradient(GatherCheck):
    code = "gather-drops-gradient"

    @override
    def look_at(self, tensors: list[torch.Tensor], given: dict[str, Any], site: Site) -> None:
        if not (self.fit.trains and site.hook.startswith("training_step")):
            return
        self.note_checked("gradients through all_gather")
        # A single number is most likely a loss that is gathered to be logged.
        has_gradient = torch.is_grad_enabled() and any(each.requires_grad and each.numel() > 1 for each in tensors)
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


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if torch.is_tensor(value):
        yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(each)
