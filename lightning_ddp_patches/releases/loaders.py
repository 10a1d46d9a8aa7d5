"""Where each release shards a loader."""

from __future__ import annotations

from typing import NamedTuple

from ..patching.targets import Target


class LoaderInternals(NamedTuple):
    prepare: Target  # (self, loader, shuffle, mode) gives the loader of this rank. `self` is the trainer, or has it
    make_sampler: Target  # gives the sampler that `prepare` puts in
    shards: str  # attribute path from the trainer to the option that lets it
    request: Target  # calls the user's hook for a loader
    index_recorder: Target | None = None  # wraps a batch sampler for `predict`
    wraps_samplers: bool = False  # it takes any sampler that has a length
    misses_combined: bool = False  # it can pass over the loaders inside a CombinedLoader
    fetches_before_epoch: bool = False  # the first iterator is made before any sampler is told


def _on_trainer(name: str, arity: int) -> Target:
    return Target("trainer.trainer", f"Trainer.{name}", arity)


_CONNECTOR = "trainer.connectors.data_connector"
_V1_0 = LoaderInternals(
    prepare=_on_trainer("auto_add_sampler", 3),
    make_sampler=_on_trainer("_get_distributed_sampler", 2),
    shards="replace_sampler_ddp",
    request=_on_trainer("request_dataloader", 2),
)
_V1_2 = _V1_0._replace(shards="accelerator_connector.replace_sampler_ddp", misses_combined=True)
_V1_3 = _V1_2._replace(index_recorder=Target("overrides.distributed", "IndexBatchSamplerWrapper", 1))
_V1_5 = _V1_3._replace(
    prepare=_on_trainer("prepare_dataloader", 3), shards="_accelerator_connector.replace_sampler_ddp"
)
_V1_6 = _V1_5._replace(
    prepare=Target(_CONNECTOR, "DataConnector._prepare_dataloader", 2),
    make_sampler=Target(_CONNECTOR, "DataConnector._get_distributed_sampler", 1),
    request=Target(_CONNECTOR, "DataConnector._request_dataloader", 2),
    misses_combined=False,
)
_V1_7 = _V1_6._replace(wraps_samplers=True)
_V2_0 = _V1_7._replace(
    prepare=Target(_CONNECTOR, "_DataConnector._prepare_dataloader", 2),
    request=Target(_CONNECTOR, "_request_dataloader", 1),
    make_sampler=Target(_CONNECTOR, "_get_distributed_sampler", 1),
    shards="_accelerator_connector.use_distributed_sampler",
    index_recorder=Target("overrides.distributed", "_IndexBatchSamplerWrapper", 1),
)
_V2_1 = _V2_0._replace(fetches_before_epoch=True)

LOADER_INTERNALS = {
    "1.0": _V1_0,
    "1.2": _V1_2,
    "1.3": _V1_3,
    "1.5": _V1_5,
    "1.6": _V1_6,
    "1.7": _V1_7,
    "2.0": _V2_0,
    "2.1": _V2_1,
}
