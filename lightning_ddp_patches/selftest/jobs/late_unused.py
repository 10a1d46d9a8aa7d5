"""Some batches start to leave a layer out late in the fit, while the GPU's stream lags behind the host."""

from __future__ import annotations

from typing import Any

import torch

from ..job import Job

_CLOCK_CYCLES = 100_000_000  # some hundredths of a second


class LateUnused(Job):
    steps = 12

    def loss(self, ids: Any, index: int) -> Any:
        stem, middle, head = self.net
        hidden = stem(self.features(ids))
        if hidden.is_cuda:  # so the zeros that stand for the missing gradients are written late
            hidden.register_hook(lambda _: torch.cuda._sleep(_CLOCK_CYCLES))
        is_left_out = index >= 8 and int(ids[0]) % 2 == 0
        return (head(hidden if is_left_out else middle(hidden)) - 1).pow(2).mean()
