"""DDP's broadcast of buffers assumes dense, plain tensors that have one shape on all ranks.

- On a transposed, sparse or complex buffer it raises. We then broadcast dense copies, and write them back.
- A cache, such as a rotary table that grows with the longest sequence, aborts it. A buffer that is not persistent, and
  that changes its shape or appears late, stays the rank's own. Its old tensor keeps its place in the broadcast, so
  the other ranks need not know.
- A second `forward` before a backward counts as changing the buffers that the first has saved: "one of the variables
  needed for gradient computation has been modified by an inplace operation". That one goes into aliases.
"""

from __future__ import annotations

import weakref
from typing import Any, Callable

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..fit.fit import note_change
from ..fit.listener import override
from ..fit.patch import Patch
from ..patching.versions import Releases
from ..patching.wrapping import SharedWraps, Wraps
from ..releases.lightning import Internals
from ..releases.pytorch import BROADCAST_KEEPS_VERSIONS, never_compiled

_served: weakref.WeakKeyDictionary[Any, BufferBroadcast] = weakref.WeakKeyDictionary()  # by wrapper
_refused: set[tuple[Any, ...]] = set()  # the kinds of tensor on which torch has raised


class Buffers(Patch):
    name = "buffers"
    repairs = "buffers that DDP cannot broadcast"
    releases = Releases("1.0")
    also_evaluates = True

    @staticmethod
    @override
    def install(package: str, internals: Internals, wraps: Wraps) -> None:
        wraps.hold(watching_broadcasts)

    @override
    def on_fit_start(self) -> None:
        wrapper = self.fit.wrapper
        if wrapper is None or next(wrapper.module.buffers(), None) is None:
            self.fit.stop_telling(self.on_batch)
        else:
            serve_buffers(wrapper)
            self.fit.cleanup.callback(_served.pop, wrapper, None)

    @override
    def on_batch(self, batch: Any, loader: int) -> None:
        note_backward(self.fit.wrapper)


class BufferBroadcast:
    def __init__(self, ddp: Any) -> None:
        named = getattr(ddp, "named_module_buffers", {})  # before torch 1.10 DDP keeps its first tensors anyway
        self._names = list(named)
        transient = _transient_names(ddp.module)
        self._transient = {name: named[name].detach() for name in named if name in transient}
        self.caches: set[str] = set()
        self._classified: set[str] = set()  # of the buffers that came later
        self.has_run = False  # since the last backward

    def tensors_for(self, ddp: Any, stock: list[torch.Tensor]) -> list[torch.Tensor]:
        named = getattr(ddp, "named_module_buffers", {})
        for name, earlier in self._transient.items():
            if name in self.caches:
                continue
            if name in named and named[name].shape == earlier.shape:
                self._transient[name] = named[name].detach()
            else:
                self._transient[name] = earlier.clone()
                self._note_cache(name)
        tensors = stock if not self.caches and list(named) == self._names else self._without_caches(ddp, named)
        has_run, self.has_run = self.has_run, True
        if not has_run or BROADCAST_KEEPS_VERSIONS:
            return tensors
        what = "DDP broadcast its buffers twice before a backward, on which stock can crash. They counted as unchanged"
        note_change("buffers", what, "twice")
        return [tensor.data if tensor.layout == torch.strided else tensor for tensor in tensors]

    def _without_caches(self, ddp: Any, named: dict[str, torch.Tensor]) -> list[torch.Tensor]:
        late = [name for name in named if name not in self._names]
        for name in [name for name in late if name not in self._classified]:
            self._classified.add(name)
            if name in _transient_names(ddp.module):
                self._note_cache(name)
        in_place = {**named, **{name: self._transient.get(name) for name in self.caches}}
        return [in_place[name] for name in (*self._names, *late) if in_place.get(name) is not None]

    def _note_cache(self, name: str) -> None:
        self.caches.add(name)
        what = f"the buffer {name} appeared or changed its shape on rank {dist.get_rank()}"
        note_change("buffers", f"{what}. Stock aborts if the ranks' shapes differ. It stayed that rank's own", "cache")


def serve_buffers(ddp: Any) -> None:
    """Repair this wrapper's broadcasts from now on. All ranks have to do so, or none."""
    _served[ddp] = BufferBroadcast(ddp)


def note_backward(ddp: Any) -> None:
    if ddp in _served:
        _served[ddp].has_run = False


def is_cache(ddp: Any, buffer: torch.Tensor) -> bool:
    names = _served[ddp].caches if ddp in _served else ()
    return any(ddp.named_module_buffers.get(name) is buffer for name in names)


def _transient_names(module: torch.nn.Module) -> set[str]:
    """Return the full names of the buffers that a `state_dict` leaves out."""
    return {
        f"{prefix}.{name}".lstrip(".")
        for prefix, holder in module.named_modules()
        for name in getattr(holder, "_non_persistent_buffers_set", ())
    }


def _broadcast_of_wrapper(wrapped: Any, ddp: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if args and ddp in _served:
        args = (_served[ddp].tensors_for(ddp, args[0]), *args[1:])
    return wrapped(*args, **kwargs)


# Tensors that are not dense and plain.


def _broadcast_coalesced(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if len(args) < 2:
        return wrapped(*args, **kwargs)
    group, tensors, *rest = args
    if not (_refused and _odd_kinds(tensors) in _refused):
        try:
            return wrapped(*args, **kwargs)
        except RuntimeError:  # on every rank, if it is for these
            if not _odd_kinds(tensors):
                raise
            _refused.add(_odd_kinds(tensors))
    what = "a buffer is transposed, sparse or complex. Stock would have crashed. It was broadcast through a dense copy"
    note_change("buffers", what, "odd")
    return _broadcast_copies(tensors, lambda copies: wrapped(group, copies, *rest, **kwargs))


def _odd_kinds(tensors: list[torch.Tensor]) -> tuple[Any, ...]:
    return tuple((tensor.layout, tensor.dtype, tensor.dim()) for tensor in tensors if _is_odd(tensor))


def _is_odd(tensor: torch.Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.is_complex():
        return True
    return bool(tensor.stride() != torch.empty_like(tensor, memory_format=torch.contiguous_format).stride())


def _broadcast_copies(tensors: list[torch.Tensor], broadcast: Callable[[list[torch.Tensor]], None]) -> None:
    dense = [tensor for tensor in tensors if tensor.layout == torch.strided]
    real = [torch.view_as_real(tensor.data) if tensor.is_complex() else tensor for tensor in dense]
    copies = [tensor.clone(memory_format=torch.contiguous_format) if _is_odd(tensor) else tensor for tensor in real]
    if copies:
        broadcast(copies)
    for tensor, copy in zip(real, copies):
        if copy is not tensor and not torch.equal(tensor, copy):
            tensor.data.copy_(copy)
    for tensor in tensors:
        if tensor.layout != torch.strided:
            _broadcast_sparse(tensor, broadcast)


def _broadcast_sparse(tensor: torch.Tensor, broadcast: Callable[[list[torch.Tensor]], None]) -> None:
    is_coo = tensor.is_sparse
    own = (
        [tensor._indices(), tensor._values()]
        if is_coo
        else [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    )
    shapes = [torch.tensor(part.shape, device=part.device) for part in own]
    broadcast(shapes)
    parts = [part.new_zeros(shape.tolist()) for part, shape in zip(own, shapes)]
    is_same_size = all(part.shape == mine.shape for part, mine in zip(parts, own))
    for part, mine in zip(parts, own if is_same_size else ()):
        part.copy_(mine)
    _broadcast_copies(parts, broadcast)
    if is_same_size:
        for part, mine in zip(parts, own):
            mine.data.copy_(part)
    # While DDP is being built these change only an alias. The first `forward` then gives us the buffer itself.
    elif is_coo:
        tensor.data = torch.sparse_coo_tensor(*parts, tensor.shape)
    else:
        received = torch.sparse_csr_tensor(*parts, tensor.shape)
        tensor.resize_as_sparse_(received).copy_(received)


def _watch_broadcasts(wraps: Wraps) -> None:
    wraps.wrap(dist, "_broadcast_coalesced", never_compiled(_broadcast_coalesced))
    wraps.wrap(DistributedDataParallel, "_distributed_broadcast_coalesced", never_compiled(_broadcast_of_wrapper))


watching_broadcasts = SharedWraps(_watch_broadcasts)
