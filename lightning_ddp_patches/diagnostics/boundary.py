"""What only watches cannot fail a job. A check that raises is listed as not checked."""

from __future__ import annotations

from typing import Any, TypeVar

from ..fit.listener import FitListener
from ..patching.messages import log
from .verdict import FatalFinding, Verdict

_Listener = TypeVar("_Listener", bound=FitListener)


class Boundary:
    def __init__(self, code: str, verdict: Verdict) -> None:
        self._code, self._verdict = code, verdict

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: Any, trace: Any) -> bool:
        # A warning raises only if the user has asked for that.
        if not isinstance(error, Exception) or isinstance(error, (FatalFinding, Warning)):
            return False
        log.debug("the check %s has failed", self._code, exc_info=error)
        self._verdict.note_failure(self._code, repr(error)[:200])
        return True

    def around(self, listener: _Listener) -> _Listener:
        listener.boundary = self
        return listener
