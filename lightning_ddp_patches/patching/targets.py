"""The functions of Lightning that we rely on, and the shape they must have."""

from __future__ import annotations

import importlib
import inspect
from typing import Any, NamedTuple


class Target(NamedTuple):
    module: str  # relative to the Lightning package
    path: str  # "function" or "Class.method"
    arity: int = 0  # how many leading positional arguments we read, `self` included

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    def owner(self, package: str) -> Any:
        module = importlib.import_module(f"{package}.{self.module}")
        class_name = self.path.rpartition(".")[0]
        return getattr(module, class_name) if class_name else module

    def why_unusable(self, package: str) -> str | None:
        """Return why this target cannot be wrapped, or None."""
        label = f"{package}.{self.module}.{self.path}"
        try:
            function = getattr(self.owner(package), self.name)
        except (ImportError, AttributeError):
            return f"{label} is missing"
        try:
            inspect.signature(function).bind_partial(*[None] * self.arity)
        except (TypeError, ValueError):
            return f"{label} is not a function that takes {self.arity} positional arguments"
        return None


class Method(NamedTuple):
    """A method of a live object. It is wrapped on that object's own class, so overrides are covered."""

    holder: str  # attribute path from the trainer, or empty for the trainer itself
    base: Target
