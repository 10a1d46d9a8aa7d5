"""Which checks a run gets, in the order in which they hear each moment."""

from __future__ import annotations

from ..fit.fit import Fit
from ..fit.listener import FitListener
from .boundary import Boundary
from .checks.batches import SameBatches
from .checks.buffers import BuffersDiffer
from .checks.check import Check, PostedCheck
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
from .guard import Guard
from .posts import Posts
from .predictions import Predictions
from .unused import UnusedParameters
from .verdict import Verdict


def checks_of(fit: Fit, verdict: Verdict) -> list[FitListener]:
    is_audit, is_repairing = fit.mode == "audit", bool(fit.patches and not fit.left_stock)
    kinds: list[type[Check]] = [PaddedEvaluation] if is_audit or is_repairing else []
    if is_audit:
        kinds += [ShapesDiffer, GatherDropsGradient, *([SameOrder] if fit.trains else [])]
    checks: list[FitListener] = [kind(fit, verdict) for kind in kinds]
    if fit.trains and is_repairing:
        checks.append(Boundary("unused-parameters", verdict).around(UnusedParameters(fit)))

    mailbox = fit.mailbox("guard") if fit.trains or is_audit else None
    if mailbox is None or mailbox.size == 1 or fit.group.size() != mailbox.size:
        return checks
    posts = Posts(fit, verdict, mailbox)
    guard = _guard(fit, verdict, posts, gives_advice=is_audit or is_repairing) if fit.trains else None
    if guard:
        checks += [guard, *guard.comparisons]
    if is_audit:
        posted: list[type[PostedCheck]] = [MonitorDiffers if fit.trains else PartialResult]
        checks += [kind(fit, verdict, posts) for kind in posted + ([] if fit.is_sharded else [Predictions])]
    if is_audit and not fit.is_sharded:
        checks.append(EvaluatedWeights(fit, verdict, posts, lambda: guard is None or guard.is_on))
    return [*checks, posts]


def _guard(fit: Fit, verdict: Verdict, posts: Posts, gives_advice: bool) -> Guard:
    guard = Guard(fit, verdict, posts)
    guard.comparisons += [DataDiffers(fit, verdict), SameBatches(fit, verdict)]
    if fit.mode == "audit":
        guard.comparisons.append(SettingsDiffer(fit, verdict))
    if gives_advice:
        guard.comparisons.append(SameRandomNumbers(fit, verdict))
    guard.comparisons.append(RatesDiffer(fit, verdict))
    if not fit.is_sharded:
        guard.comparisons += [BuffersDiffer(fit, verdict, guard.looks_after_this_step), WeightsDiffer(fit, verdict)]
    return guard
