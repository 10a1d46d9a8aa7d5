"""Decides, before anything is changed, which patches apply to one Lightning package."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from .catalogue import PATCHES
from .fit.patch import Patch
from .patching.settings import ENABLE_VARIABLE, MODE_VARIABLE, ONLY_VARIABLE, SKIP_VARIABLE, Settings
from .patching.targets import Target
from .patching.versions import release_of
from .releases.lightning import SUPPORTED_LIGHTNING, SUPPORTED_TORCH, TESTED_LIGHTNING, Internals, internals_of

APPLIED, NOT_NEEDED, SWITCHED_OFF, UNABLE = "applied", "not needed", "switched off", "unable to apply"


class PatchState(NamedTuple):
    state: str
    reason: str


class Gate:
    def __init__(self, lightning: Any) -> None:
        self.package: str = lightning.__name__
        self.version = str(getattr(lightning, "__version__", "unknown"))
        self.release = release_of(self.version)
        self.unsupported = self._why_unsupported()
        self.internals: Internals | None = internals_of(self.release) if self.release and not self.unsupported else None

    def why_unusable(self, targets: list[Target]) -> str | None:
        return next(filter(None, (target.why_unusable(self.package) for target in targets)), None)

    def judge(self, settings: Settings) -> dict[str, PatchState]:
        states: dict[str, PatchState] = {}
        for patch in PATCHES:
            states[patch.name] = self._judge(patch, settings, states)
        obstacles = [patch_state.reason for patch_state in states.values() if patch_state.state == UNABLE]
        if obstacles and self.release and not TESTED_LIGHTNING.holds(self.release):
            # In a release that we never ran, one changed target casts doubt on the rest.
            refusal = PatchState(UNABLE, obstacles[0])
            return {
                name: refusal if patch_state.state == APPLIED else patch_state for name, patch_state in states.items()
            }
        return states

    def _judge(self, patch: type[Patch], settings: Settings, earlier: dict[str, PatchState]) -> PatchState:
        if not settings.repairs:
            return PatchState(SWITCHED_OFF, f"{MODE_VARIABLE}={settings.mode}")
        if patch.name in settings.skipped:
            return PatchState(SWITCHED_OFF, f"named in {SKIP_VARIABLE}")
        if settings.only and patch.name not in _with_needs(settings.only):
            return PatchState(SWITCHED_OFF, f"not named in {ONLY_VARIABLE}")
        if patch.is_opt_in and patch.name not in settings.enabled | settings.only:
            return PatchState(SWITCHED_OFF, f"not named in {ENABLE_VARIABLE}")
        if self.release and SUPPORTED_LIGHTNING.holds(self.release) and not patch.releases.holds(self.release):
            return PatchState(NOT_NEEDED, f"the fault is in releases {patch.releases}")
        obstacle = self.why_unusable(patch.targets(self.internals)) if self.internals else self.unsupported
        if obstacle:
            return PatchState(UNABLE, obstacle)
        needed = [earlier[name].state for name in patch.needs_one_of]
        if needed and APPLIED not in needed:
            return PatchState(
                UNABLE if UNABLE in needed else SWITCHED_OFF, f"it needs {' or '.join(patch.needs_one_of)}"
            )
        return PatchState(APPLIED, f"the fault is in releases {patch.releases}")

    def _why_unsupported(self) -> str | None:
        found = (("Lightning", self.version, SUPPORTED_LIGHTNING), ("torch", torch.__version__, SUPPORTED_TORCH))
        for name, version, supported in found:
            release = release_of(version)
            if release is None:
                return f"{name}'s version {version!r} does not start with a release number"
            if not supported.holds(release):
                return f"{name} {version} is older than {supported.first}"
        return None if torch.distributed.is_available() else "this build of torch has no torch.distributed"


def _with_needs(names: frozenset[str]) -> set[str]:
    """Return these patches and those that they need. If one needs one of several and none is named, it gets all."""
    chosen = set(names)
    for patch in reversed(PATCHES):
        if patch.name in chosen and chosen.isdisjoint(patch.needs_one_of):
            chosen.update(patch.needs_one_of)
    return chosen
