"""Give a job on N ranks the gradients, samples, metrics and decisions of one device, on Lightning 1.0 to 2.6."""

# The .pth file imports this module in every Python process, so it imports nothing until it must.
from . import _startup

__version__ = "0.4.0"
__all__ = ["ParameterReport", "patch_ddp", "status", "undo"]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, TypeVar

    from .diagnostics.report import ParameterReport

    _Wrapper = TypeVar("_Wrapper")


def patch_ddp(ddp: "_Wrapper") -> "_Wrapper":
    """Make each backward that reaches this DistributedDataParallel's parameters average them.

    Call it on every rank. Returns `ddp`, which may also be what `fabric.setup` has returned. Raises TypeError for
    anything else, and RuntimeError for one that depends on torch's own reducer.
    """
    from .gradients import plain

    plain.patch(ddp, __version__)
    return ddp


def status() -> "dict[str, Any]":
    """Return the Lightning and torch found, and the state of each patch. It imports Lightning if nothing has."""
    from .diagnostics.status import collect

    return collect()


def undo() -> None:
    """Restore Lightning in this process. A `fit` under way, and wrappers given to `patch_ddp`, stay repaired."""
    _startup.stop_watching()
    for installation in _startup.installations.values():
        installation.undo()
    while _startup.fabric_installations:
        _startup.fabric_installations.popitem()[1].undo()


def __getattr__(name: str) -> "Any":
    if name != "ParameterReport":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .diagnostics.report import ParameterReport

    return ParameterReport


_startup.watch()
