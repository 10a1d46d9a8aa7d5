"""Stands for DDP's side stream: autograd's thread does not wait for zeros that the current stream has yet to write."""

import threading

import torch

from . import timeline
from .memory import addresses, as_host, is_on_device, overlap


class LateFill:
    def __init__(self, tensor):
        self.memory, self._values = addresses(tensor), as_host(tensor).fill_(float("nan"))

    def is_ready(self):
        return True

    def finish(self):
        self._values.zero_()


def fill_zeros_late():
    """It cannot be undone, so only a rank may call it."""
    zeros_like, use = torch.zeros_like, timeline.use

    def is_on_current_stream():
        return threading.current_thread() is threading.main_thread()

    def late_zeros_like(*args, **kwargs):
        zeros = zeros_like(*args, **kwargs)
        if is_on_device(zeros) and zeros.is_floating_point() and is_on_current_stream():
            timeline._stream.append(LateFill(zeros))
        return zeros

    def use_in_stream_order(tensors):
        use(tensors)
        fills = [each for each in timeline._stream if isinstance(each, LateFill) and is_on_current_stream()]
        timeline._finish([fill for fill in fills if any(overlap(fill.memory, addresses(each)) for each in tensors)])

    torch.zeros_like, timeline.use = late_zeros_like, use_in_stream_order
