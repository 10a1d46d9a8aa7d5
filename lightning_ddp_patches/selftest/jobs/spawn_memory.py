"""Two CPU ranks whose weights lie in the same shared memory, as `ddp_spawn` hands them over."""

from __future__ import annotations

import torch

from ..job import Job


class SharedWeights(Job):
    stays_on_one_host = True

    def run(self) -> None:
        for name, parameter in self.net.named_parameters():
            # Both ranks map one file, in the folder that they share.
            shared = torch.FloatTensor(torch.FloatStorage.from_file(name, True, parameter.numel()))
            parameter.data = shared.view_as(parameter).copy_(parameter.data)
        super().run()
