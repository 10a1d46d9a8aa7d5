"""Decides which backwards are *held*: they run with the reducer unarmed, and it is fed afterwards.

torch's reducer takes one gradient for each parameter, and cannot take back a bucket that has left. A re-entrant
`Function`, such as a checkpoint, runs a backward of its own that the graph does not show, and so may give a parameter
a second one. A backward with such a `Function` is held, until a held one of the same shape has shown that each
parameter gets exactly one.

Holding changes when the buckets leave, and not what they hold. So each rank decides for itself, unless backward has
collectives of its own, as SyncBatchNorm has. Then a rank that sent its buckets at other moments would mispair them.
"""

from __future__ import annotations

import weakref
from collections import Counter
from typing import Any, Collection, Hashable

import torch

from ..ranks.collectives import Ranks
from .autograd import Backward

_STARTS_A_BACKWARD = {"backward", "run_backward"}


class Holding:
    def __init__(self, ranks: Ranks, holds_all: bool) -> None:
        self.holds_all = holds_all
        self.live_suspects: set[weakref.ref[Any]] = set()  # nodes that may re-enter, in any graph
        self._ranks = ranks
        self._is_suspect = {"MarkerBackward": False, "_DDPSinkBackward": False}  # by the name of a node's class
        self._reentrant: set[str] = set()
        self._safe_shapes: set[Hashable] = set()
        self._has_seen_backward = False
        self.has_collectives = False  # in backward

    def note_node(self, node: Any) -> None:
        """Suspect any Python `Function` in the first backward, and later a new one that names `backward` in its own."""
        name = type(node).__name__
        if name not in self._is_suspect:
            code = getattr(node._forward_cls.backward, "__code__", None)
            names_backward = not _STARTS_A_BACKWARD.isdisjoint(code.co_names if code else ())
            self._is_suspect[name] = names_backward or not self._has_seen_backward
        if self._is_suspect[name]:
            self.live_suspects.add(weakref.ref(node, self.live_suspects.discard))

    def suspects_in(self, backward: Backward) -> Counter[str]:
        """Count the graph's nodes that may re-enter, by name."""
        names = (type(node).__name__ for node in backward.function_nodes())
        return Counter(name for name in names if self._is_suspect.get(name))

    def must_hold(self, backward: Backward, suspects: Counter[str] | None) -> bool:
        # torch's search knows nothing of `inputs`, and its hooks cannot pack a gradient that has a graph.
        if self.holds_all or backward.inputs is not None or backward.creates_graph:
            return True
        return bool(suspects and not self.has_collectives and _shape(backward, suspects) not in self._safe_shapes)

    def learn_from_held(self, backward: Backward, suspects: Counter[str], is_safe: bool, had_collectives: bool) -> None:
        """Note what a held backward has shown. `is_safe` is True if each parameter got exactly one gradient."""
        if backward.has_reentered:
            self._reentrant.update(suspects)
            if is_safe:
                self._safe_shapes.add(_shape(backward, suspects))
        self._is_suspect.update(dict.fromkeys(suspects.keys() - self._reentrant, False))
        if had_collectives and not (self.has_collectives or self.holds_all):
            # All ranks have held this backward, or it would have mispaired. From now on all hold, or none does.
            self.has_collectives = True
            self.holds_all = bool(self._ranks.highest([backward.has_reentered and not is_safe])[0])

    def learn_from_surprise(self, backward: Backward) -> None:
        """Hold the next such backward, after one that overlapped has re-entered where we did not expect it."""
        names = {type(node).__name__ for node in backward.function_nodes()} - {"_DDPSinkBackward"}
        self._reentrant.update(names)
        self._is_suspect.update(dict.fromkeys(names, True))
        self._safe_shapes.clear()

    def end_first_backward(self) -> None:
        """Forget the suspicion of `Function`s that it did not contain."""
        self._has_seen_backward = True
        for name in [name for name, is_suspect in self._is_suspect.items() if is_suspect]:
            if name not in self._reentrant:
                del self._is_suspect[name]


def each_got_one(parameter_ids: Collection[int], arrivals: list[torch.Tensor]) -> bool:
    """Return True if `arrivals` has each of these parameters exactly once."""
    counts = Counter(map(id, arrivals))
    return all(counts[key] == 1 for key in parameter_ids)


def graph_shows_all(backward: Backward, arrivals: list[torch.Tensor]) -> bool:
    """Return True if torch's search would have foreseen each of these gradients, and none has come twice."""
    arrived = set(map(id, arrivals))
    return len(arrived) == len(arrivals) and arrived.issubset(map(id, backward.leaves()))


def _shape(backward: Backward, suspects: Counter[str]) -> Hashable:
    shown = frozenset(id(leaf) for leaf in backward.leaves() if isinstance(leaf, torch.nn.Parameter))
    return frozenset(suspects.items()), shown
