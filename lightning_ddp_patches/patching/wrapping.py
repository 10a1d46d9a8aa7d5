"""Wrapping that can be undone."""

from __future__ import annotations

import copy
import operator
import sys
from types import ModuleType
from typing import Any, Callable, Dict, Tuple

import wrapt

# wrapt's convention: (wrapped, instance, args, kwargs).
Wrapper = Callable[[Any, Any, Tuple[Any, ...], Dict[str, Any]], Any]

_INHERITED = object()


class _BoundWrapper(wrapt.BoundFunctionWrapper):  # type: ignore[misc, type-arg, unused-ignore]
    """Pickles and copies as a bound method does. A trainer may hold one, and `ddp_spawn` pickles the trainer."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__wrapped__.__reduce_ex__(protocol) if hasattr(self, "__self__") else self.__qualname__

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return getattr(copy.deepcopy(self.__self__, memo), self.__name__) if hasattr(self, "__self__") else self


class _FunctionWrapper(wrapt.FunctionWrapper):  # type: ignore[misc, type-arg, unused-ignore]
    """Pickles and copies as what it wraps, so an object that holds one is saved without us."""

    __bound_function_wrapper__ = _BoundWrapper
    _self_is_on_object: bool
    _self_active: list[bool]
    _self_replaced: Any

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._self_is_on_object:
            return operator.getitem, ([self.__wrapped__], 0)
        return self.__qualname__

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.__wrapped__, memo)


class Wraps:
    """A set of wrapped attributes of modules, classes or instances, undone together."""

    def __init__(self) -> None:
        self._replaced: list[tuple[Any, str, Any, Any]] = []
        self._held: list[SharedWraps] = []
        self._active: Any = [True]  # wrapt tests its truth in each call, which for a list runs no Python

    def __enter__(self) -> Wraps:
        return self

    def __exit__(self, *_: Any) -> None:
        self.undo()

    def wrap(self, owner: Any, name: str, wrapper: Wrapper) -> Any:
        # On a class, take the raw attribute: `getattr` would bind a classmethod.
        holders = owner.__mro__ if isinstance(owner, type) else ()
        inherited = [vars(holder)[name] for holder in holders if name in vars(holder)]
        original = inherited[0] if inherited else getattr(owner, name)
        replacement = _FunctionWrapper(original, wrapper, enabled=self._active)
        replacement._self_is_on_object = not isinstance(owner, (type, ModuleType))
        replacement._self_active, replacement._self_replaced = self._active, vars(owner).get(name, _INHERITED)
        self.replace(owner, name, replacement)
        return replacement

    def wrap_everywhere(self, owner: Any, name: str, wrapper: Wrapper, package: str) -> None:
        """Wrap a function, and the aliases that the modules of `package` imported by name."""
        original = getattr(owner, name)
        replacement = self.wrap(owner, name, wrapper)
        if isinstance(owner, type):  # a method has no aliases
            return
        prefix = package + "."
        modules = [sys.modules.get(module_name) for module_name in list(sys.modules) if module_name.startswith(prefix)]
        for module in modules:
            if getattr(module, "__dict__", {}).get(name) is original:
                self.replace(module, name, replacement)

    def wrap_stateful(self, instance: Any, name: str, wrapper: Wrapper) -> None:
        """Wrap a method of an object whose `state_dict` may be its `__dict__`, as a scheduler's is."""
        self.wrap(instance, name, wrapper)
        if hasattr(instance, "state_dict"):
            self.wrap(instance, "state_dict", _without_wrappers)

    def wrap_in_class(self, instance: Any, name: str, wrapper: Wrapper) -> None:
        """Wrap one object's method on the class that defines it. `wrap` would show in the object's `__dict__`."""

        def for_instance(wrapped: Any, caller: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return wrapper(wrapped, caller, args, kwargs) if caller is instance else wrapped(*args, **kwargs)

        self.wrap(next(base for base in type(instance).__mro__ if name in vars(base)), name, for_instance)

    def hold(self, shared: SharedWraps) -> None:
        """Keep these in place too, until this set is undone."""
        shared.hold()
        self._held.append(shared)

    def undo(self) -> None:
        while self._held:
            self._held.pop().release()
        # A wrapper that someone else has wrapped or copied since cannot be removed, so it goes inert.
        self._active.clear()
        while self._replaced:
            owner, name, original, replacement = self._replaced.pop()
            if vars(owner).get(name) is not replacement:
                continue
            while isinstance(original, _FunctionWrapper) and not original._self_active:
                original = original._self_replaced
            if original is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

    def replace(self, owner: Any, name: str, replacement: Any) -> None:
        """Set an attribute that wrapt cannot wrap. The replacement has to be harmless if it stays."""
        self._replaced.append((owner, name, vars(owner).get(name, _INHERITED), replacement))
        setattr(owner, name, replacement)


def _without_wrappers(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    state = wrapped(*args, **kwargs)
    if type(state) is not dict:
        return state
    return {key: value for key, value in state.items() if not isinstance(value, _FunctionWrapper)}


class SharedWraps:
    """Wraps that are in place while at least one holder needs them."""

    def __init__(self, install: Callable[[Wraps], None]) -> None:
        self._install = install
        self._holders = 0
        self._wraps = Wraps()

    def hold(self) -> None:
        if not self._holders:
            self._wraps = Wraps()
            self._install(self._wraps)
        self._holders += 1

    def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            self._wraps.undo()

    def __enter__(self) -> None:
        self.hold()

    def __exit__(self, *_: Any) -> None:
        self.release()
