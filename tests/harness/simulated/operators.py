"""Every operator of the simulated device: the CPU's kernel, after the checks that a GPU would make."""

import functools

import torch

from . import timeline
from .memory import ON_THE_CPU, as_device, as_host, is_on_device, point_at

aten = torch.ops.aten

# They touch no values, so the CPU's kernels take the device's tensors as they are.
_VIEWS = (
    aten.as_strided.default,
    aten.view.default,
    aten._reshape_alias.default,
    aten.unfold.default,
    aten.view_as_real.default,
    aten.view_as_complex.default,
    aten.set_.source_Storage_storage_offset,
    aten.set_.source_Tensor,
)
# torch has kernels for any device that would come before ours. For convolutions they raise. For the others they
# allocate the result in one call and fill it in a second, which is slow here.
_TAKEN_WHOLE = (
    *(aten.convolution.default, aten.convolution_backward.default),
    *(aten.add.Tensor, aten.add_.Tensor, aten.mul.Tensor, aten.mul_.Tensor, aten.addmm.default, aten.mm.default),
    *(aten.tanh.default, aten.tanh_backward.default, aten.sum.dim_IntList, aten.clone.default),
)
# Their indices may be on the host.
_INDEXING = (aten.index, aten.index_put_, aten._index_put_impl_)

_libraries = []  # a library's kernels last as long as it does


def register():
    everything, special = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend([everything, special])
    everything.fallback(_run_on_the_host, "PrivateUse1")
    special.impl("_copy_from", _copy, "PrivateUse1")
    special.impl("resize_", _resize, "PrivateUse1")
    special.impl("_assert_async", _assert_async, "PrivateUse1")
    special.impl("_assert_async.msg", _assert_async, "PrivateUse1")
    # So that `module.to` keeps its parameters and swaps their data, as it does for a GPU.
    special.impl("_has_compatible_shallow_copy_type", lambda tensor, other: True, "PrivateUse1")
    for operator in _TAKEN_WHOLE:
        special.impl(operator, functools.partial(_run_on_the_host, operator), "PrivateUse1")
    for view in _VIEWS:
        special.impl(view, functools.partial(view.redispatch, ON_THE_CPU), "PrivateUse1")


def _run_on_the_host(operator, *args, **kwargs):
    originals = {}  # by the id of what stands in for each on the host

    def to_host(value):
        if is_on_device(value):
            stand_in = as_host(value)
            originals[id(stand_in)] = value, stand_in
            return stand_in
        if isinstance(value, torch.Tensor) and value.dim() > 0 and operator.overloadpacket not in _INDEXING:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got one on the CPU")
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def to_device(value):
        if id(value) in originals:
            return originals[id(value)][0]
        return as_device(value) if isinstance(value, torch.Tensor) else value

    host_args = _map(to_host, args)
    host_kwargs = {name: _map(to_host, value) for name, value in kwargs.items()}
    timeline.use([original for original, _ in originals.values()])
    if _host_needs_values(operator, args):
        timeline.synchronize()
    result = _overload_for(operator, args)(*host_args, **host_kwargs)
    for original, stand_in in originals.values():
        if stand_in.shape != original.shape:  # an `out=` that the kernel resized
            point_at(original, stand_in)
    return _map(to_device, result)


def _map(function, value):
    if isinstance(value, (list, tuple)):
        return type(value)([_map(function, each) for each in value])
    return function(value)


def _overload_for(operator, args):
    """A number that torch wrapped in a tensor reaches Python as a number again, and few overloads take it so."""
    numbers = [position for position, value in enumerate(args) if isinstance(value, (int, float))]
    if not numbers or torch._C._should_allow_numbers_as_tensors(operator._opname):
        return operator
    was_wrapped = any(isinstance(operator._schema.arguments[position].type, torch.TensorType) for position in numbers)
    return operator.overloadpacket if was_wrapped else operator  # a packet chooses by the arguments


def _host_needs_values(operator, args):
    """For a Python number, as in `item`, or for the shape of the result, as in `nonzero`."""
    if operator.overloadpacket is aten.index:
        return False  # only with a mask, and for that torch has called `nonzero` already
    return torch.Tag.data_dependent_output in operator.tags or torch.Tag.dynamic_output_shape in operator.tags


def _copy(source, target, non_blocking=False):
    if non_blocking and not is_on_device(target):
        timeline.HostRead(source, target.detach().copy_)
        return target
    timeline.use([each for each in (source, target) if is_on_device(each)])
    if not non_blocking and is_on_device(source) != is_on_device(target):
        timeline.synchronize()
    host_source, host_target = (as_host(each) if is_on_device(each) else each for each in (source, target))
    host_target.copy_(host_source)
    return target


def _resize(tensor, size, memory_format=None):
    if list(tensor.shape) != list(size):
        timeline.use([tensor])
        point_at(tensor, as_host(tensor).clone().resize_(size, memory_format=memory_format))
    return tensor


def _assert_async(tensor, message="device-side assert triggered"):
    timeline.HostRead(tensor, lambda values: torch._assert_async(values, message))
