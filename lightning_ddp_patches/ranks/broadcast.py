"""Sends one rank's Python value to the others, with its tensors going over the job's process group."""

from __future__ import annotations

import io
import pickle
from collections import deque
from typing import Any, NamedTuple

import torch

from .coordinator import Coordinator
from .traffic import unwatched


class _Description(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    dimensions: tuple[int, ...]  # the outermost in memory first, which keeps a format such as channels-last
    is_on_cpu: bool

    @staticmethod
    def of(tensor: torch.Tensor) -> _Description:
        dimensions = tuple(sorted(range(tensor.dim()), key=lambda each: -tensor.stride(each)))
        return _Description(tuple(tensor.shape), str(tensor.dtype)[6:], dimensions, tensor.device.type == "cpu")

    def allocate(self, device: torch.device) -> torch.Tensor:
        memory = torch.empty(
            [self.shape[each] for each in self.dimensions], dtype=getattr(torch, self.dtype), device=device
        )
        return memory.permute([self.dimensions.index(each) for each in range(len(self.shape))])


def broadcast(
    value: Any,
    source: int,
    coordinator: Coordinator,
    places: dict[Any, torch.Tensor] | None = None,
    is_wanted: bool = True,
) -> Any:
    """Collectives. A tensor arrives on the CPU if it left from there, and otherwise on the group's device.

    One that the source has in `places` is written into this rank's tensor of that place, if they are alike. So no rank
    holds more than one tensor twice. A rank on which the value is not wanted keeps nothing of it.
    """
    device, own = coordinator.device, places or {}
    place_of = {id(tensor): place for place, tensor in own.items()}
    tensors: list[torch.Tensor] = []
    carried: deque[torch.Tensor] = deque(maxlen=1)  # `Collectives` says why the last is kept

    class Packer(pickle.Pickler):
        def persistent_id(self, part: Any) -> Any:
            if not torch.is_tensor(part) or part.layout != torch.strided:
                return None
            tensors.append(part.detach())
            return _Description.of(part), place_of.get(id(part))

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, identity: Any) -> torch.Tensor | None:
            description, place = identity
            is_alike = is_wanted and place in own and _Description.of(own[place]) == description
            tensor = own[place] if is_alike else description.allocate("cpu" if description.is_on_cpu else device)
            carry(tensor.detach())
            return tensor if is_wanted else None

    def carry(tensor: torch.Tensor) -> None:
        in_memory_order = tensor.permute(_Description.of(tensor).dimensions)
        # Old back ends take neither booleans nor complex numbers.
        plain = in_memory_order.to(device, torch.uint8 if tensor.dtype == torch.bool else tensor.dtype).contiguous()
        if plain.numel():
            carried.append(torch.view_as_real(plain) if plain.is_complex() else plain)
            unwatched(coordinator.group, "broadcast")(carried[-1], source).wait()
        if plain is not in_memory_order and coordinator.rank != source:
            in_memory_order.copy_(plain)

    outline = io.BytesIO()
    if coordinator.rank == source:
        Packer(outline).dump(value)
    packed = coordinator.from_rank(source, outline.getvalue())
    value = value if coordinator.rank == source else Unpacker(io.BytesIO(packed)).load()
    for tensor in tensors:
        carry(tensor)
    coordinator.barrier()  # so that gloo's thread lets go of `carried` first
    return value
