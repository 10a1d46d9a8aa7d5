"""Every patch. They hear a fit in this order, and a patch comes after those that it needs."""

from __future__ import annotations

from .data.exact_evaluation import ExactEvaluation
from .data.keep_order import KeepOrder
from .data.rank_seeds import RankSeeds
from .data.samplers import Samplers
from .data.set_epoch import SetEpoch
from .data.uneven_inputs import UnevenInputs
from .fit.patch import Patch
from .gradients.automatic_backward import AutomaticBackward
from .gradients.buffers import Buffers
from .gradients.fabric import Fabric
from .gradients.manual_backward import ManualBackward
from .gradients.model_to_device import ModelToDevice
from .gradients.rebuild_buckets import RebuildBuckets
from .gradients.skipped_batch import SkippedBatch
from .gradients.spawn_memory import SpawnMemory
from .gradients.static_graph import StaticGraph
from .metrics.cpu_tensors import CpuTensors
from .metrics.logged_values import LoggedValues
from .metrics.monitored_values import MonitoredValues
from .metrics.progress_bar import ProgressBar
from .metrics.stop_together import StopTogether

PATCHES: list[type[Patch]] = [
    ManualBackward,
    AutomaticBackward,
    RebuildBuckets,
    SkippedBatch,
    ModelToDevice,
    SpawnMemory,
    StaticGraph,
    Buffers,
    Fabric,
    Samplers,
    SetEpoch,
    UnevenInputs,
    LoggedValues,
    MonitoredValues,
    StopTogether,
    ProgressBar,
    CpuTensors,
    RankSeeds,
    KeepOrder,
    ExactEvaluation,
]
