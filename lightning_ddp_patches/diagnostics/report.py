"""The ParameterReport callback."""

from __future__ import annotations

import functools
import json
import os
import shutil
import sys
import tempfile
import weakref
from pathlib import Path
from typing import Any

from .._startup import PACKAGES
from .tally import Tally, table


class ParameterReport:
    """A callback that says, when training ends, which parameters were optimized.

    Rank 0 prints a table by module. `rows` has the same as data, one dict for each parameter.
    """

    def __new__(cls, *_: Any, **__: Any) -> ParameterReport:
        # Which `Callback` to derive from is known only once the user has imported a Lightning.
        loaded = tuple(sys.modules[name].Callback for name in PACKAGES if name in sys.modules)
        bases: Any = (cls, *(base for base in loaded if not issubclass(cls, base)))
        derived: type[ParameterReport] = _derive(bases)
        return object.__new__(derived)

    def __init__(self) -> None:
        self._rows: list[dict[str, Any]] = []
        self._tally: Tally | None = None
        # Under `ddp_spawn` the ranks have copies of this object, and a file brings the rows home.
        folder, self._home = tempfile.mkdtemp(prefix="parameter-report-"), os.getpid()
        self._handover = Path(folder, "rows.json")
        weakref.finalize(self, _remove, folder, self._home)

    def __reduce__(self) -> Any:
        declared = vars(type(self)).get("_declared", type(self))
        return _blank, (declared,), {**vars(self), "_tally": None}

    @property
    def rows(self) -> list[dict[str, Any]]:
        if os.getpid() == self._home and self._handover.exists():
            self._rows = json.loads(self._handover.read_text())
            self._handover.unlink()
        return self._rows

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._tally = Tally(trainer, pl_module)

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        if self._tally:
            self._tally.end_step()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if not self._tally:
            return
        self._rows, self._tally = self._tally.close(), None
        if trainer.is_global_zero:
            print(table(self._rows))
            if os.getpid() != self._home and self._handover.parent.exists():
                self._handover.write_text(json.dumps(self._rows))


@functools.lru_cache(maxsize=None)
def _derive(bases: tuple[type, ...]) -> Any:
    cls = bases[0]
    return type(cls.__name__, bases, {"_declared": cls, "__module__": cls.__module__}) if bases[1:] else cls


def _remove(folder: str, home: int) -> None:
    if os.getpid() == home:  # not in a forked rank
        shutil.rmtree(folder, ignore_errors=True)


def _blank(cls: Any) -> Any:
    return cls.__new__(cls)
