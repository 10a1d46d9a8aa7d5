"""Communication hooks that watch the buckets, on any torch."""

import torch
import torch.distributed as dist

from .program import train


def buffer_of(bucket):
    return (
        bucket.buffer()
        if hasattr(bucket, "buffer")
        else (bucket.get_tensor() if hasattr(bucket, "get_tensor") else bucket.get_tensors()[0])
    )


def register(wrapper, state, hook):
    (getattr(wrapper, "register_comm_hook", None) or wrapper._register_comm_hook)(state, hook)


def logging_hook(log, bucket):
    """Averages, and appends the bucket's size to `log`."""
    flat = buffer_of(bucket)
    log.append(flat.numel())
    dist.all_reduce(flat.div_(dist.get_world_size()))
    return finished(bucket, flat)


def rounding_hook(_, bucket):
    """Leaves a mark in the result, and returns it in a new tensor."""
    flat = (buffer_of(bucket) * 64).round() / 128
    dist.all_reduce(flat)
    return finished(bucket, flat)


def finished(bucket, flat):
    future = torch.futures.Future()
    future.set_result(flat if hasattr(bucket, "buffer") else [flat])
    return future


def buckets_before_the_first_layer(program):
    """Return how many buckets left in the last step before the first layer's gradient, which is among the last."""

    class Watched(program):
        def prepare(self, wrapper):
            self.log = []
            register(wrapper, self.log, logging_hook)
            self.stem[0].bias.register_hook(lambda _: self.log.append("first layer"))

        def loss(self, x, run):
            self.log.clear()
            return super().loss(x, run)

    return train(Watched).log.index("first layer")
