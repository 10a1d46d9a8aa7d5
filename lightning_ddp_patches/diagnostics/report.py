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
from ..patching.messages import first_few
from .parameter_counts import ParameterCounts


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
        self._counts: ParameterCounts | None = None
        # Under `ddp_spawn` the ranks have copies of this object, and a file brings the rows home.
        folder, self._home = tempfile.mkdtemp(prefix="parameter-report-"), os.getpid()
        self._handover = Path(folder, "rows.json")
        weakref.finalize(self, _remove, folder, self._home)

    def __reduce__(self) -> Any:
        declared = vars(type(self)).get("_declared", type(self))
        return _blank, (declared,), {**vars(self), "_counts": None}

    @property
    def rows(self) -> list[dict[str, Any]]:
        if os.getpid() == self._home and self._handover.exists():
            self._rows = json.loads(self._handover.read_text())
            self._handover.unlink()
        return self._rows

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._counts = ParameterCounts(trainer, pl_module)
        self._counts.start()

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        if self._counts:
            self._counts.end_step()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if not self._counts:
            return
        self._rows, self._counts = self._counts.close(), None
        if trainer.is_global_zero:
            frozen = {name for name, parameter in pl_module.named_parameters() if not parameter.requires_grad}
            print(f"{_headline(self._rows, frozen)}\n{_table(self._rows)}")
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


def _headline(rows: list[dict[str, Any]], frozen: set[str]) -> str:
    optimized = [row for row in rows if row["optimizers"]]
    faults = {
        "differ between the ranks": [row for row in rows if row["ranks_agree"] is False],
        "got gradients but are in no optimizer": [r for r in rows if r["steps_with_gradient"] and not r["optimizers"]],
        "are in an optimizer but never got a gradient": [
            r for r in optimized if r["name"] not in frozen and not r["steps_with_gradient"]
        ],
        "got gradients but never moved": [row for row in optimized if row["steps_with_gradient"] and not row["moved"]],
    }
    found = [
        f"{len(those)} of {len(rows)} parameters {fault} ({first_few([row['name'] for row in those], 3)})"
        for fault, those in faults.items()
        if those
    ]
    moved = sum(row["moved"] for row in rows)
    return f"ParameterReport: {'; '.join(found) or f'nothing is wrong, and {moved} of {len(rows)} parameters moved'}."


def _table(rows: list[dict[str, Any]]) -> str:
    modules: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        modules.setdefault(row["module"] or "(top level)", []).append(row)
    lines = [("module", "optimizer", "steps with gradient", "moved", "ranks agree")]
    for module, members in modules.items():
        optimizers = sorted({name for row in members for name in row["optimizers"] or ["none"]})
        counts = sorted({row["steps_with_gradient"] for row in members})
        steps = f"{counts[0]}" + (f" to {counts[-1]}" if counts[1:] else "") + f" of {members[0]['steps']}"
        lines.append((module, ", ".join(optimizers), steps, _answer(members, "moved"), _answer(members, "ranks_agree")))
    widths = [max(map(len, column)) for column in zip(*lines)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _answer(rows: list[dict[str, Any]], key: str) -> str:
    values = {row[key] for row in rows}
    return "partly" if len(values) > 1 else {True: "yes", False: "no", None: "-"}[values.pop()]
