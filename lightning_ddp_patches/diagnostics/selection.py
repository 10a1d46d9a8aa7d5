"""Which checks a run gets, in the order in which they hear each moment."""

from __future__ import annotations

from ..fit.fit import Fit
from ..fit.listener import FitListener
from .boundary import Boundary
from .checks.batches import SameBatches
from .checks.buffers import BuffersDiffer
from .checks.check import Comparison
from .checks.data_sets import DataDiffers
from .checks.evaluated_weights import EvaluatedWeights
from .checks.gathers import GatherDropsGradient, ShapesDiffer
from .checks.monitors import MonitorDiffers
from .checks.order import SameOrder
from .checks.padding import PaddedEvaluation
from .checks.random_numbers import SameRandomNumbers
from .checks.rates import RatesDiffer
from .checks.results import PartialResult
from .checks.settings import SettingsDiffer
from .checks.weights import WeightsDiffer
from .desync import DesyncDetector
from .guard import Guard
from .posted_guard import PostedGuard
from .predictions import Predictions
from .unused import UnusedParameters
from .verdict import Verdict


def checks_of(fit: Fit, verdict: Verdict) -> list[FitListener]:
    """For ranks that have met."""
    guard = Guard(fit, verdict, _comparisons(fit, verdict)) if fit.trains else None
    checks: list[FitListener] = []
    if fit.mode == "audit":
        of_stage = [SameOrder, MonitorDiffers] if fit.trains else [PartialResult]
        checks += [kind(fit, verdict) for kind in (*of_stage, PaddedEvaluation, ShapesDiffer, GatherDropsGradient)]
    if guard:
        if not fit.is_sharded:
            guard.comparisons.insert(-1, BuffersDiffer(fit, verdict, guard.looks_after_this_step))
        # First, since the guard would find ranks that are out of step only as absent.
        checks.append(Boundary("out-of-step", verdict).around(DesyncDetector(fit)))
        checks.append(Boundary("unused-parameters", verdict).around(UnusedParameters(fit)))
        checks += [guard, *guard.comparisons]
    if fit.mode == "audit" and not fit.is_sharded:
        checks += [EvaluatedWeights(fit, verdict, lambda: guard is None or guard.is_on), Predictions(fit, verdict)]
    return checks


def posted_checks_of(fit: Fit, verdict: Verdict) -> list[FitListener]:
    """For ranks that do not meet."""
    mailbox = fit.mailbox("guard")
    if mailbox is None or fit.group.size() != mailbox.size:
        return []
    guard = PostedGuard(fit, verdict, _comparisons(fit, verdict), mailbox)
    return [guard, *guard.comparisons]


def _comparisons(fit: Fit, verdict: Verdict) -> list[Comparison]:
    in_audit = [SettingsDiffer, SameRandomNumbers] if fit.mode == "audit" else []
    kinds = [DataDiffers, SameBatches, *in_audit, RatesDiffer, *([] if fit.is_sharded else [WeightsDiffer])]
    return [kind(fit, verdict) for kind in kinds]
