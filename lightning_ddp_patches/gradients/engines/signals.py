"""Python runs a signal's handler in the first Python code that it reaches. On stock that is after the reduction."""

from __future__ import annotations

import _signal  # `signal` without its enums, which would cost more than all else here
import contextlib
import ctypes
import os
import threading
from typing import Any

_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP", "SIGQUIT", "SIGALRM", "SIGXCPU")
_SIGNALS = [getattr(_signal, name) for name in _NAMES if hasattr(_signal, name)]
_sigaction = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *_: None
_Action = ctypes.c_char * 512  # room for a `struct sigaction`


def _set_handler(number: int, handler: Any, action: Any) -> None:
    """Python's only. `signal` also replaces one that C code has put in front of it, as `faulthandler` does."""
    _signal.signal(number, handler)
    _sigaction(number, action, None)


class SignalsDeferred:
    """A handler that raised or saved a checkpoint half way through our collectives would part the ranks."""

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._actions: dict[int, Any] = {}
        self._arrived: dict[int, Any] = {}  # frames, by signal
        self._is_deferring = True

    def __enter__(self) -> None:
        if threading.get_ident() == threading.main_thread().ident:
            for number in _SIGNALS:
                handler = _signal.getsignal(number)
                if callable(handler):
                    self._handlers[number] = handler
                    action = self._actions[number] = _Action()
                    _sigaction(number, None, action)
                    _set_handler(number, self, action)

    def __call__(self, number: int, frame: Any) -> None:
        if self._is_deferring:
            self._arrived[number] = frame
        else:  # another handler raised while we were putting them back
            self._handlers[number](number, frame)

    def __exit__(self, *_: Any) -> None:
        self._is_deferring = False
        for number, handler in self._handlers.items():
            if _signal.getsignal(number) is self:
                _set_handler(number, handler, self._actions[number])
        if self._arrived:
            with contextlib.ExitStack() as handlers:  # which runs all of them, last first, even if one raises
                while self._arrived:
                    number, frame = self._arrived.popitem()
                    handlers.callback(self._handlers[number], number, frame)
