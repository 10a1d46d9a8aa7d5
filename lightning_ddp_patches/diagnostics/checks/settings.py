"""Hyperparameters, folders and starting points that differ between the ranks, other than by following the rank."""

from __future__ import annotations

import argparse
import inspect
import numbers
import os
import re
import zlib
from itertools import islice
from typing import Any, Hashable, Iterable, Iterator, Mapping

import torch

from ...fit.fit import Fit, is_lightnings
from ...fit.listener import override
from ...patching.messages import first_few, ranks_in_words
from ..verdict import Finding, Verdict
from .batches import fingerprints_of
from .check import Comparison, Holders, differing

_HYPERPARAMETER, _PREPARED, _FOLDER, _START = "hyperparameter", "attribute", "folder of", "first"
_CAUSES_AND_REMEDIES = {
    _HYPERPARAMETER: (
        "every rank runs the script, and draws or reads it for itself.",
        "pass it on the command line, or call `seed_everything` before it is drawn.",
    ),
    _PREPARED: ("`prepare_data` sets it, and runs on one rank of a node only.", "set it in `setup`."),
    _FOLDER: (
        "every rank makes the name for itself, as from the time.",
        "make the name once, and pass it on the command line or in an environment variable.",
    ),
    _START: ("the ranks resume from different checkpoints, or only some do.", "give every rank the same checkpoint."),
}
_OF_RANK = re.compile(r"(^|[._])(seed|rank|device|gpu|gpus|host|hostname|pid|node)($|[._])")
_NOT_SET = "not set"
_DEPTH, _MOST_ITEMS, _LONGEST_TEXT = 4, 200, 200


class SettingsDiffer(Comparison):
    code = "settings-differ"

    def __init__(self, fit: Fit, verdict: Verdict) -> None:
        super().__init__(fit, verdict)
        self._settings: list[Hashable] = []
        self.note_not_checked("the ranks' settings, because they never met after a step")

    @override
    def on_train_start(self) -> None:
        trainer = self.fit.trainer
        settings: list[Any] = [((_START, "epoch"), trainer.current_epoch), ((_START, "step"), trainer.global_step)]
        for owner in filter(None, [self.fit.module, getattr(trainer, "datamodule", None)]):
            hyperparameters = _flattened("", getattr(owner, "hparams", {}), _DEPTH)
            settings += [((_HYPERPARAMETER, name), value) for name, value in hyperparameters]
            settings += [((_PREPARED, name), value) for name, value in self._prepared_in(owner)]
        settings += [((_FOLDER, name), _shown(value)) for name, value in _folders_of(trainer)]
        self._settings = list(dict(settings).items())

    @override
    def facts(self) -> Iterable[Hashable]:
        settings, self._settings = self._settings, []
        return settings

    @override
    def judge(self, holders: Holders, when: str) -> Finding | None:
        if holders:
            self.note_checked("hyperparameters, folders and where the ranks start")
        found = {key: values for key, values in differing(holders).items() if not _follows_rank(key[0], key[1], values)}
        if not found:
            return None
        words = [
            f"the {kind} {name} is "
            + " and ".join(f"{value!r} on {ranks_in_words(ranks)}" for ranks, value in values[:2])
            for (kind, name), values in found.items()
        ]
        causes, remedies = zip(*(_CAUSES_AND_REMEDIES[kind] for kind in dict.fromkeys(kind for kind, _ in found)))
        return Finding(self.code, f"{first_few(words, 6)}.", " Or: ".join(causes), " Or: ".join(remedies))

    def _prepared_in(self, owner: Any) -> Iterator[tuple[str, Any]]:
        """Yield the attributes that the owner's `prepare_data` names, with their values."""
        hook = inspect.unwrap(type(owner).prepare_data)
        if not is_lightnings(hook, self.fit.package):
            for name in hook.__code__.co_names:
                default = inspect.getattr_static(type(owner), name, _NOT_SET)
                if not hasattr(default, "__get__"):  # a method or a property
                    yield name, _shown(vars(owner).get(name, default))


def _flattened(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    value = vars(value) if isinstance(value, argparse.Namespace) else value
    if depth and isinstance(value, Mapping):
        for key in islice(value, _MOST_ITEMS):
            yield from _flattened(f"{name}.{key}".lstrip("."), value[key], depth - 1)
    elif not isinstance(value, torch.device):
        yield name, _shown(value)


def _shown(value: Any) -> Any:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if value is None or type(value) in (bool, int, str):
        return value[:_LONGEST_TEXT] if isinstance(value, str) else value
    if isinstance(value, numbers.Real):
        return repr(float(value)) if value != value else float(value)
    if isinstance(value, (list, tuple, dict)) or torch.is_tensor(value) or type(value).__name__ == "ndarray":
        return f"<{type(value).__name__} {zlib.crc32(repr(fingerprints_of(value)).encode()):x}>"
    return f"<{type(value).__name__}>"


def _folders_of(trainer: Any) -> Iterator[tuple[str, Any]]:
    yield "the trainer", trainer.default_root_dir
    for number, callback in enumerate(trainer.callbacks):
        if getattr(callback, "dirpath", None):
            yield f"callback {number}", callback.dirpath
    # Only what was given to a logger, since asking for its name or version may start a run.
    for number, logger in enumerate(getattr(trainer, "loggers", None) or filter(None, [trainer.logger])):
        given = [vars(logger).get(name) for name in ("_root_dir", "_save_dir")]
        yield from [(f"logger {number}", folder) for folder in given if folder][:1]


def _follows_rank(kind: str, name: str, values: list[tuple[list[int], Any]]) -> bool:
    if kind == _START:
        return False
    by_rank = {rank: value for ranks, value in values for rank in ranks}
    is_flag = kind == _HYPERPARAMETER and all(isinstance(value, bool) for value in by_rank.values())
    if _OF_RANK.search(name.lower()) or is_flag:
        return True
    # Numbers in it go up by one with the rank, or with the rank on its node.
    texts = {rank: str(value) for rank, value in by_rank.items() if type(value) in (int, str)}
    if len(texts) < len(by_rank) or len({re.sub(r"\d+", "0", text) for text in texts.values()}) > 1:
        return False
    for column in zip(*(map(int, re.findall(r"\d+", text)) for text in texts.values())):
        numbers_of_ranks = dict(zip(texts, column))
        lowest, span = min(column), max(column) - min(column) + 1
        if lowest > 10**6 and span > 1:  # a time, which may be a second later on the next rank
            return False
        if any(number - lowest != rank % span for rank, number in numbers_of_ranks.items()):
            return False
    return True
