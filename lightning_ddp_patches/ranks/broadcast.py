"""Sends one rank's Python value to the others, with its tensors going over the job's process group."""

from __future__ import annotations

import io
import pickle
from typing import Any

import torch

from .coordinator import Coordinator
from .traffic import unwatched


def broadcast(value: Any, source: int, coordinator: Coordinator) -> Any:
    """Collectives. A tensor arrives on the CPU if it left from there, and otherwise on the group's device."""
    device = coordinator.device
    tensors: list[torch.Tensor] = []
    carried: list[torch.Tensor] = []

    class Packer(pickle.Pickler):
        def persistent_id(self, part: Any) -> Any:
            if not torch.is_tensor(part) or part.layout != torch.strided:
                return None
            tensors.append(part.detach())
            return tuple(part.shape), str(part.dtype).partition(".")[2], part.device.type == "cpu"

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, description: Any) -> torch.Tensor:
            shape, dtype, is_on_cpu = description
            tensor = carry(torch.empty(shape, dtype=getattr(torch, dtype), device=device))
            return tensor.cpu() if is_on_cpu else tensor

    def carry(tensor: torch.Tensor) -> torch.Tensor:
        # Old back ends take neither booleans nor complex numbers.
        plain = tensor.to(torch.uint8) if tensor.dtype == torch.bool else tensor
        if plain.numel():
            carried.append(torch.view_as_real(plain) if plain.is_complex() else plain)
            unwatched(coordinator.group, "broadcast")(carried[-1], source).wait()
        return plain.to(tensor.dtype)

    outline = io.BytesIO()
    if coordinator.rank == source:
        Packer(outline).dump(value)
    packed = coordinator.from_rank(source, outline.getvalue())
    value = value if coordinator.rank == source else Unpacker(io.BytesIO(packed)).load()
    for tensor in tensors:
        carry(tensor.to(device).contiguous())
    coordinator.barrier()  # so that gloo's thread lets go of `carried` first. `Collectives` says why
    return value
