"""Notices that Lightning is imported. Runs in every Python process, so it imports only `sys`."""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .fabric_runs import FabricInstallation
    from .installation import Installation

PACKAGES = ("pytorch_lightning", "lightning.pytorch")
_FABRICS = ("lightning_fabric", "lightning.fabric")
started_by_pth = False
installations: "dict[str, Installation]" = {}  # by package name
fabric_installations: "dict[str, FabricInstallation]" = {}


def on_import(lightning: "Any") -> None:
    """Patch a Lightning or a Fabric that has been imported. It is also the entry point for wrapt's import hooks."""
    if lightning.__name__ in _FABRICS:
        from .fabric_runs import FabricInstallation

        if lightning.__name__ not in fabric_installations:
            fabric_installations[lightning.__name__] = FabricInstallation(lightning)
        return
    from .installation import Installation

    known = installations.get(lightning.__name__)
    if known and known.lightning is lightning:
        return
    if known:
        known.undo()
    installation = installations[lightning.__name__] = Installation(lightning)
    installation.apply()


def callbacks_factory() -> "list[Any]":
    """Return no callbacks. Loading this entry point of Lightning's imports the package, which is all that it is for."""
    import logging

    logging.getLogger(sys._getframe(1).f_globals.get("__name__")).addFilter(_is_not_about_us)
    return []


def _is_not_about_us(record: "Any") -> bool:
    """Return False for "Adding 0 callbacks from entry point", which Lightning 1.7 to 2.0 log for every Trainer."""
    return "Adding 0 callbacks from entry point 'lightning_ddp_patches'" not in str(record.msg)


class _Loader:
    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        on_import(module)


class _Finder:
    def __init__(self) -> None:
        self._asking: set[str] = set()

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in PACKAGES + _FABRICS or name in self._asking:
            return None
        from importlib.util import find_spec

        self._asking.add(name)
        try:
            spec: Any = None if name in sys.modules else find_spec(name)
        finally:
            self._asking.discard(name)
        # A bare folder of that name is a namespace package, and no Lightning.
        if spec is not None and spec.origin and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader)
        return spec

    def invalidate_caches(self) -> None:
        pass


_finder = _Finder()


def watch() -> None:
    for name in PACKAGES + _FABRICS:
        if getattr(sys.modules.get(name), "__file__", None):
            on_import(sys.modules[name])
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def stop_watching() -> None:
    if _finder in sys.meta_path:
        sys.meta_path.remove(_finder)
