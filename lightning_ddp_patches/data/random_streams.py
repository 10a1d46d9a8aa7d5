"""The states of the global random number generators."""

from __future__ import annotations

import contextlib
import ctypes
import pickle
import random
import sys
from typing import Any, Dict, Iterable, Iterator

import torch

from ..ranks.collectives import digest_of
from .loaders import fields_of

GLOBAL_STREAMS = ("torch", "random", "numpy")
States = Dict[str, Any]  # by the generator's name


class RandomStreams:
    def __init__(self, holders: Iterable[Any] = (), with_cuda: bool = False) -> None:
        """Take the global generators, and those among the attributes of `holders`."""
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

    def digests(self) -> dict[str, int]:
        return digests_of(self.get())

    @contextlib.contextmanager
    def swapped(self, states: States) -> Iterator[None]:
        """Draw from `states`, which move on, and leave their generators as they were."""
        own = {name: _get_state(self.generators[name]) for name in states}
        self.set(states)
        try:
            yield
        finally:
            states.update({name: _get_state(self.generators[name]) for name in states})
            self.set(own)


def digests_of(states: States) -> dict[str, int]:
    return {name: digest_of(_bytes_of(state)) for name, state in states.items()}


def seeded_states(seed: int) -> States:
    """Return the states that the global generators would have after being given this seed."""
    states = {"torch": torch.Generator().manual_seed(seed).get_state(), "random": random.Random(seed).getstate()}
    numpy = sys.modules.get("numpy.random")
    return {**states, "numpy": numpy.RandomState(seed % 2**32).get_state()} if numpy else states


def draw_from_each_global() -> list[float]:
    """Return a number from each of torch, `random` and numpy."""
    numpy = sys.modules.get("numpy.random")
    return [torch.rand((), dtype=torch.float64, device="cpu").item(), random.random(), numpy.rand() if numpy else 0.0]


def _bytes_of(state: Any) -> bytes:
    return ctypes.string_at(state.data_ptr(), state.numel()) if torch.is_tensor(state) else pickle.dumps(state)


def _get_state(generator: Any) -> Any:
    if hasattr(type(generator), "bit_generator"):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if hasattr(type(generator), "bit_generator"):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state)
