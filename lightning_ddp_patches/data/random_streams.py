"""The states of the random number generators that a process, or a sampler, draws from."""

from __future__ import annotations

import contextlib
import pickle
import random
import sys
from typing import Any, Dict, Iterable, Iterator

import torch

from .loaders import fields_of

States = Dict[str, bytes]


class RandomStreams:
    def __init__(self, holders: Iterable[Any] = (), with_cuda: bool = False) -> None:
        """The global generators, and those among the attributes of `holders`."""
        self.generators: dict[str, Any] = {"torch": torch.default_generator, "random": random}
        kinds: tuple[type, ...] = (torch.Generator, random.Random)
        numpy = sys.modules.get("numpy.random")
        if numpy:
            self.generators["numpy"] = numpy
            kinds += (numpy.RandomState, numpy.Generator)
        if with_cuda and torch.cuda.is_initialized():
            self.generators["cuda"] = torch.cuda.default_generators[torch.cuda.current_device()]
        for depth, holder in enumerate(holders):
            for name, value in fields_of(holder).items():
                if isinstance(value, kinds) and not isinstance(value, random.SystemRandom):
                    self.generators[f"{depth}.{name}"] = value

    def get(self) -> States:
        return {name: _get_state(generator) for name, generator in self.generators.items()}

    def set(self, states: States) -> None:
        for name in states.keys() & self.generators.keys():
            _set_state(self.generators[name], states[name])

    @contextlib.contextmanager
    def swapped(self, states: States) -> Iterator[None]:
        """Draw from `states`, which move on, and leave the generators as they were."""
        own = self.get()
        self.set(states)
        try:
            yield
        finally:
            states.update(self.get())
            self.set(own)


def _get_state(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return bytes(generator.get_state().tolist())
    if type(generator).__name__ == "Generator":
        return pickle.dumps(generator.bit_generator.state)
    return pickle.dumps(generator.getstate() if hasattr(generator, "getstate") else generator.get_state())


def _set_state(generator: Any, state: bytes) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.tensor(list(state), dtype=torch.uint8, device="cpu"))
    elif type(generator).__name__ == "Generator":
        generator.bit_generator.state = pickle.loads(state)
    else:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(pickle.loads(state))


def draw_from_each_global() -> list[float]:
    """Of torch, `random` and numpy."""
    numpy = sys.modules.get("numpy.random")
    return [torch.rand((), dtype=torch.float64, device="cpu").item(), random.random(), numpy.rand() if numpy else 0.0]


def seed_globals(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed(seed)
