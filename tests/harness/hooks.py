"""Communication hooks that watch the buckets, on any torch."""

import torch
import torch.distributed as dist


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
