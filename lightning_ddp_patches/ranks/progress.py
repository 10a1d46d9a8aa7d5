"""Keeps this rank's position. It costs a healthy step no message."""

from __future__ import annotations

import threading
import weakref
from functools import partial
from typing import Any, Callable

from ..patching.wrapping import Wraps
from ..releases.pytorch import ranks_of
from .positions import Channel, Place, Position, Report, Segment, StepId
from .traffic import Watcher, note_collective

_NOT_THE_USERS = ("buffers", "backward", "agreement")


class Progress(Watcher):
    def __init__(self, group: Any) -> None:
        self.place = Place()  # replaced whole, because another thread reads it
        self.step = StepId()
        self.is_among_batches = self.is_before_step = self.is_in_step = False
        self._talked_before = StepId(-1)
        self.owes_buckets = False  # others wait in torch's reducer, from where they cannot say so
        self.users_collectives = 0  # on any group
        self.has_ended = self.has_left = False
        self.data_reach: Any = None
        # Both are set by the coordinator.
        self.before_leaving: Callable[[bool], None] | None = None  # the segment. It hears if that is for a channel
        self.on_move: Callable[[], None] | None = None
        self.before_users_collective: Callable[[str, tuple[Any, ...]], None] | None = None  # of all ranks
        self._group, self._ranks = group, ranks_of(group) or []
        self._backward_began_at, self._sits_out = Place(), False
        self._thread_of_backward = self._collectives_in_steps = 0
        self._channels: weakref.WeakKeyDictionary[Any, Channel | None] = weakref.WeakKeyDictionary()  # by group
        self._issued: dict[Channel, int] = {}
        self._awaited: dict[Channel, int] = {}
        self._unawaited: weakref.WeakKeyDictionary[Any, tuple[Channel, int]] = weakref.WeakKeyDictionary()  # by work
        self._kinds_of_work: set[type] = set()
        self._wraps = Wraps()

    def report(self) -> Report:
        position = Position(
            place=self.place,  # first, so that the rest is no older
            step=self.step,
            backward_began_at=self._backward_began_at,
            sits_out=self._sits_out,
            is_in_step=self.is_in_step,
            collectives_in_steps=self._collectives_in_steps,
            talked_before=self._talked_before,
            has_ended=self.has_ended,
            has_left=self.has_left,
            data_reach=self.data_reach,
        )
        return Report(position, dict(self._issued), dict(self._awaited), {})

    def next_point(self) -> None:
        segment, stage, point = self.place
        self.place = Place(segment, stage, point + 1)

    def next_stage(self, is_among_batches: bool) -> None:
        self.is_before_step = False
        self.is_among_batches, self.place = is_among_batches, Place(self.place.segment, self.place.stage + 1)
        if self.on_move:
            self.on_move()

    def next_segment(self) -> None:
        if self.before_leaving:
            self.before_leaving(False)
        backwards, collectives = self.place.segment
        self.place = Place(Segment(backwards, collectives + 1))
        if self.on_move:
            self.on_move()

    def prepare_for_backward(self) -> None:
        """Of one that may synchronise. Its collectives are not counted."""
        if self.before_leaving:
            self.before_leaving(False)
        self.is_in_backward, self._thread_of_backward = True, threading.get_ident()

    def commit_backward(self, sits_out: bool = False) -> None:
        """From here on the other ranks' gradients are awaited."""
        self._backward_began_at, self._sits_out = self.place, sits_out
        self.count_backward()
        note_collective(self._group, "backward", thread=self._thread_of_backward)  # for other wrappers' progress

    def count_backward(self) -> None:
        self.place = Place(Segment(self.place.segment.backwards + 1))
        if self.on_move:
            self.on_move()

    def before_collective(self, group: Any, name: str, args: tuple[Any, ...]) -> Callable[[Any], None] | None:
        if self.is_in_backward:
            return None
        self.users_collectives += name not in _NOT_THE_USERS
        is_message = name in ("send", "recv", "recv_anysource")
        channel = self._message_channel(group, name, args) if is_message else self._group_channel(group)
        if channel is None and not is_message:
            if name not in _NOT_THE_USERS:
                self._note_users_collective(name, args)
            self.next_segment()
        if channel is None or not channel.ranks:
            return None
        if self.before_leaving:
            self.before_leaving(True)
        number = self._issued[channel] = self._issued.get(channel, 0) + 1
        if name in _NOT_THE_USERS:
            self._await(channel, number)
        return partial(self._note_work, channel, number)

    def stop_watching(self) -> None:
        super().stop_watching()
        self._wraps.undo()
        self.before_leaving = self.on_move = self.before_users_collective = None

    def _note_users_collective(self, name: str, args: tuple[Any, ...]) -> None:
        if self.before_users_collective:
            self.before_users_collective(name, args)
        self._collectives_in_steps += self.is_in_step
        if self.is_before_step:
            self._talked_before = self.step

    def _group_channel(self, group: Any) -> Channel | None:
        """None for a group that has all of our ranks."""
        if group is self._group:
            return None
        if group not in self._channels:
            theirs = ranks_of(group) or []
            ranks = tuple(number for number, rank in enumerate(self._ranks) if rank in theirs)
            self._channels[group] = None if 0 < len(ranks) == len(self._ranks) else Channel("group", ranks)
        return self._channels[group]

    def _message_channel(self, group: Any, name: str, args: tuple[Any, ...]) -> Channel | None:
        theirs, me = ranks_of(group), self._group.rank()
        if name == "recv_anysource":
            return Channel.from_anyone_to(me)
        if not theirs or len(args) < 2 or theirs[args[1]] not in self._ranks:
            return None
        peer = self._ranks.index(theirs[args[1]])
        return Channel("messages", (me, peer) if name == "send" else (peer, me))

    def _note_work(self, channel: Channel, number: int, work: Any) -> None:
        if work is None:  # the back end has waited by itself
            self._await(channel, number)
            return
        self._unawaited[work] = (channel, number)
        if type(work) not in self._kinds_of_work:
            self._kinds_of_work.add(type(work))
            self._wraps.wrap(type(work), "wait", self._wait)

    def _wait(self, wrapped: Any, work: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if work in self._unawaited:
            self._await(*self._unawaited.pop(work))
        return wrapped(*args, **kwargs)

    def _await(self, channel: Channel, number: int) -> None:
        self._awaited[channel] = number
        if self.on_move:
            self.on_move()
