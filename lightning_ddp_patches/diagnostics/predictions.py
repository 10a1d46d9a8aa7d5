"""In an audit: whether `on` would change the job. Stock may be wrong in ways that leave the ranks alike."""

from __future__ import annotations

import zlib
from typing import Any

from ..data import loaders
from ..data.random_streams import RandomStreams
from ..fit.fit import Fit
from ..fit.listener import override
from ..metrics.logbook import arguments_of, batch_size_of
from ..patching.messages import first_few
from ..ranks.exchange import portable
from .checks.check import Holders, PostedCheck, differing
from .posts import Posts
from .verdict import Verdict

# The check whose finding tells of each patch. The others in `_FORESEEN` need no check, or have this one.
_CHECK_OF_PATCH = {
    **dict.fromkeys(["manual_backward", "automatic_backward", "rebuild_buckets", "static_graph"], "weights-differ"),
    "spawn_memory": "weights-differ",
    "set_epoch": "same-order",
    "monitored_values": "monitor-differs",
    "rank_seeds": "same-random-numbers",
    "exact_evaluation": "padded-evaluation",
}
_FORESEEN = ("logged_values", "uneven_inputs")


class Predictions(PostedCheck):
    code = "would-change"

    def __init__(self, fit: Fit, verdict: Verdict, posts: Posts) -> None:
        super().__init__(fit, verdict, posts)
        self._keys: dict[tuple[bool, str], None] = {}  # with sync_dist, in the order in which they first came
        self._sequence = self._weights = 0  # digests of the keys that are reduced at once, and of the batch sizes
        self._batch_size = 1

    @override
    def on_fit_start(self) -> None:
        self.fit.wrap_target(self.fit.internals.log.record, self._record)

    @override
    def on_batch(self, batch: Any, loader: int) -> None:
        if self.fit.internals.log.keeps_every_value:
            self._batch_size = batch_size_of(batch, self.fit)

    @override
    def on_epoch_start(self) -> None:
        trainer = self.fit.trainer
        leaves = loaders.loaders_in(trainer.train_dataloader)
        wrapped = [loaders.wrapped_sampler(sampler) for loader in leaves for sampler in loaders.samplers_in(loader)]
        is_sliced = any(loaders.is_torchs_random(sampler) and sampler.generator is None for sampler in wrapped)
        state = RandomStreams().digests()["torch"] if is_sliced else 0
        self.compare([("state", state), ("length", trainer.num_training_batches)], self._judge)

    @override
    def on_epoch_done(self) -> None:
        order = zlib.crc32(repr(list(self._keys)).encode(), self._sequence)
        self.compare([("order", order), ("weights", self._weights)], self._judge)
        self._sequence = self._weights = 0

    on_evaluation_end = on_epoch_done

    @override
    def on_fit_end(self, result: Any) -> None:
        checked = [patch for patch, code in _CHECK_OF_PATCH.items() if code in self.verdict.checked]
        self.verdict.foreseen.update(_FORESEEN, checked)

    def _judge(self, holders: Holders) -> None:
        found, note = differing(holders), self.fit.changes.note
        names = first_few(sorted({name for _, name in self._keys}))
        if "state" in found:
            note("samplers", "the ranks would share one draw, where each slices its own", "state")
        if "length" in found:
            note("uneven_inputs", "the ranks' loaders differ in length, and may be evened out")
        if "order" in found:
            note(
                "logged_values", f"the ranks log other keys, or in other orders, which stock mixes up: {names}", "order"
            )
        elif "weights" in found:
            note("logged_values", f"the ranks' unequal batches would be weighed in {names}", "sizes")

    def _record(self, wrapped: Any, holder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self.boundary:
            if self.fit.internals.log.keeps_every_value:
                given = arguments_of(wrapped, args, kwargs)
                if given["sync_dist"]:
                    self._note(given["name"], True, self._batch_size * given["on_epoch"])
            else:
                meta = holder.meta
                is_synced = meta.sync.should or (meta.on_epoch and self.fit.internals.log.forces_sync)
                if (is_synced or not holder.is_tensor) and not getattr(meta.sync, "rank_zero_only", False):
                    self._note(meta.name, meta.on_step and meta.sync.should, int(args[1]) * meta.on_epoch)
        return wrapped(*args, **kwargs)

    def _note(self, key: Any, is_reduced_at_once: bool, batch_size: int) -> None:
        self._keys[self.fit.is_evaluating, portable(key)] = None
        self._weights += batch_size
        if is_reduced_at_once:
            self._sequence = zlib.crc32(portable(key).encode(), self._sequence)
