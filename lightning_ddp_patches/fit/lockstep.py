"""Tells the votes where this rank is, so that ranks out of step raise and do not hang."""

from __future__ import annotations

import sys
from typing import Any

from ..gradients.ballot import Place, Topic
from ..gradients.council import Council
from ..patching.messages import PREFIX
from .driver import LightningDriver
from .fit import Fit


class Lockstep:
    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._council: Council | None = None
        self._place = Place()
        self._lengths: list[int] = []  # of this epoch, by rank
        self._saw_local_backward = False
        fit.on("takeover", self._on_takeover)
        fit.on("on_train_epoch_start", self._on_epoch_start)
        fit.on("on_train_batch_start", self._on_batch_start)
        fit.on("training_step", self._check_lengths)
        fit.on("local_backward", self._on_local_backward)
        fit.on("on_train_batch_end", lambda *_: self._move(batch_ended=1))
        fit.on("on_train_end", self._on_end)

    @property
    def _is_sized(self) -> bool:
        return bool(self._fit.trainer.num_training_batches < sys.maxsize)

    def _on_takeover(self, driver: LightningDriver) -> None:
        self._council = driver.averager.council
        self._council.watch_for_stalls()
        driver.takeover.when_retired(lambda: setattr(self, "_council", None))

    def _on_epoch_start(self, *_: Any) -> None:
        self._lengths = []
        if self._is_sized:
            self._move(lap=self._place.lap + 1, batch=-1, batch_ended=0)

    def _on_batch_start(self, _batch: Any = None, index: Any = None, *_: Any) -> None:
        # Streams may end their epochs, or their accumulations, at a different batch on each rank.
        # That is right on stock, so there we compare only plain manual steps, counted across epochs.
        sized = self._is_sized
        self._move(
            batch=index if sized and isinstance(index, int) else self._place.batch + 1,
            batch_ended=0,
            epoch=self._fit.trainer.current_epoch,
            comparable=int(sized or not (self._fit.is_automatic or self._saw_local_backward)),
        )

    def _on_local_backward(self) -> None:
        self._saw_local_backward = True
        self._move(comparable=int(self._is_sized))

    def _check_lengths(self) -> None:
        """Before `forward`, whose buffer broadcast would meet some other collective of a shorter rank."""
        if not self._council or not self._is_sized:
            return
        if not self._lengths:
            self._lengths = self._council.vote(Topic.EPOCH_LENGTH, int(self._fit.trainer.num_training_batches))
        place = self._place
        if min(self._lengths) <= place.batch < max(self._lengths):
            counts = ", ".join(f"rank {rank} has {length}" for rank, length in enumerate(self._lengths))
            raise RuntimeError(
                f"{PREFIX}the ranks are out of step: their training loaders differ in length ({counts} batches), "
                f"so step {place.batch} of epoch {place.epoch} does not exist on every rank. Give each rank the "
                "same number of batches, for example with a DistributedSampler or limit_train_batches."
            )

    def _on_end(self, *_: Any) -> None:
        if self._council and not self._fit.is_interrupted:
            self._council.convene()  # silences the watchdog, whose notes nobody would answer
            self._council.vote(Topic.END, None)

    def _move(self, **changes: int) -> None:
        self._place = self._place._replace(**changes)
        if self._council:
            self._council.place = self._place
