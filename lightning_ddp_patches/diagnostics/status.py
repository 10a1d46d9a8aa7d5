"""What is installed, and what is patched."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import sys
from typing import Any

from .. import __version__, _startup
from ..patching.settings import read_mode


def collect() -> dict[str, Any]:
    mode = read_mode()
    failures = {} if any(name in sys.modules for name in _startup.PACKAGES) else _import_lightning()
    with contextlib.suppress(ImportError):
        importlib.import_module("torch")
    found = [
        _describe(name, failures.get(name)) for name in _startup.PACKAGES if name in sys.modules or name in failures
    ]
    return {
        "version": __version__,
        "mode": mode,
        "auto_apply": _startup.started_by_pth,
        "torch": str(sys.modules["torch"].__version__) if "torch" in sys.modules else None,
        "lightning": found,
    }


def render(status: dict[str, Any]) -> str:
    auto_apply = "working" if status["auto_apply"] else "NOT working, so import the package at the top of your script"
    lines = [
        f"lightning-ddp-patches {status['version']}, mode {status['mode']}",
        f"auto-apply: {auto_apply}",
        f"torch {status['torch'] or 'is not installed'}",
    ]
    for found in status["lightning"]:
        lines.append(f"{found['package']} {found['version'] or ''}".strip())
        lines += [f"  cannot be imported: {found['error']}"] if found["error"] else []
        for name, patch_state in found["patches"].items():
            why = "" if patch_state["state"] == "applied" else f" ({patch_state['reason']})"
            lines.append(f"  {name:20}{patch_state['state']:17}repairs {found['repairs'][name]}{why}")
    return "\n".join(lines if status["lightning"] else [*lines, "Lightning is not installed"])


def obstacles(status: dict[str, Any]) -> list[str]:
    """Return one line for each patch that is unable to apply. One that is switched off or not needed gets none."""
    found = status["lightning"]
    if all(package["error"] for package in found):
        failures = [f"{package['package']} cannot be imported: {package['error']}" for package in found]
        return failures or ["Lightning is not installed"]
    from ..gate import UNABLE  # which needs torch

    return [
        f"{name} is unable to apply to {package['package']}: {patch['reason']}"
        for package in found
        for name, patch in package["patches"].items()
        if patch["state"] == UNABLE
    ]


def _import_lightning() -> dict[str, str]:
    failures = {}
    for name in _startup.PACKAGES:
        top = importlib.util.find_spec(name.partition(".")[0])
        if top is None or top.origin is None:
            continue
        try:
            importlib.import_module(name)
        except (ImportError, RuntimeError, AttributeError, TypeError) as error:
            failures[name] = str(error)
    return failures


def _describe(package: str, error: str | None) -> dict[str, Any]:
    installation = _startup.installations.get(package)
    return {
        "package": package,
        "version": installation.gate.version
        if installation
        else getattr(sys.modules.get(package), "__version__", None),
        "error": error,
        "patches": {name: patch_state._asdict() for name, patch_state in installation.states.items()}
        if installation
        else {},
        "repairs": installation.repairs if installation else {},
    }
