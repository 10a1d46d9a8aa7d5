"""A tensor on the simulated device is host memory under another label."""

import torch

NAME = "simulated"
ON_THE_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def is_on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def as_device(host_tensor):
    """The same memory, as a tensor on the device."""
    tensor = torch._C._acc.create_empty_tensor((0,), host_tensor.dtype)
    point_at(tensor, host_tensor)
    return tensor


def point_at(tensor, host_tensor):
    """Give a tensor on the device the memory and the shape of one on the host."""
    host = host_tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), torch.device(NAME, 0), host.nbytes())
    storage.host = host_tensor  # which owns the memory
    layout = host_tensor.storage_offset(), host_tensor.shape, host_tensor.stride()
    torch.ops.aten.set_.source_Storage_storage_offset.redispatch(ON_THE_CPU, tensor, storage, *layout)


def as_host(tensor):
    """The same memory, as a tensor on the host. No detector sees what is done with it."""
    host = tensor.untyped_storage().host
    if host.dtype != tensor.dtype:  # it is a view as another type
        host = torch.empty(0, dtype=tensor.dtype).set_(host.untyped_storage())
    return host.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def addresses(tensor):
    """From its first byte to its last."""
    if tensor.numel() == 0:
        return range(0)
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())


def overlap(first, second):
    """Whether two ranges of addresses share one."""
    return max(first.start, second.start) < min(first.stop, second.stop)
