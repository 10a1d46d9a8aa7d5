"""The jobs. Each but `healthy` and those for CUDA has the name of the patch without which it goes wrong."""

from __future__ import annotations

from ..job import Job
from .amp import MixedPrecision
from .automatic_backward import SharedCheckpoint
from .buffers import OddBuffers
from .cpu_tensors import GathersOnTheCpu
from .exact_evaluation import OddValidationSet
from .fabric import UnderFabric
from .healthy import Healthy
from .keep_order import Unshuffled
from .late_unused import LateUnused
from .logged_values import KeyForEachClass
from .manual_backward import TwoUpdates
from .model_to_device import EarlyLength
from .monitored_values import Plateau
from .progress_bar import BarAndMetric
from .rank_seeds import Noise
from .rebuild_buckets import UnusedAndUnfrozen
from .samplers import Weighted
from .set_epoch import Reshuffled
from .skipped_batch import NoneOnOneRank
from .spawn_memory import SharedWeights
from .static_graph import StaticGraph
from .stop_together import OneRankStops
from .sync_batch_norm import SyncBatchNorm
from .uneven_inputs import UnevenShards

JOBS: dict[str, type[Job]] = {
    "manual_backward": TwoUpdates,
    "automatic_backward": SharedCheckpoint,
    "rebuild_buckets": UnusedAndUnfrozen,
    "skipped_batch": NoneOnOneRank,
    "model_to_device": EarlyLength,
    "spawn_memory": SharedWeights,
    "static_graph": StaticGraph,
    "buffers": OddBuffers,
    "fabric": UnderFabric,
    "samplers": Weighted,
    "set_epoch": Reshuffled,
    "uneven_inputs": UnevenShards,
    "logged_values": KeyForEachClass,
    "monitored_values": Plateau,
    "stop_together": OneRankStops,
    "progress_bar": BarAndMetric,
    "cpu_tensors": GathersOnTheCpu,
    "rank_seeds": Noise,
    "keep_order": Unshuffled,
    "exact_evaluation": OddValidationSet,
    "healthy": Healthy,
}
CUDA_JOBS: dict[str, type[Job]] = {"amp": MixedPrecision, "sync_batch_norm": SyncBatchNorm, "late_unused": LateUnused}
