"""Compares the ranks without a collective. Each leaves its facts in the store, and rank 0 judges when all are there."""

from __future__ import annotations

import pickle
from typing import Any, Callable, Dict, Hashable, List, Mapping

from ..fit.listener import FitListener, override
from ..fit.run import Run
from ..ranks.collectives import digest_of
from ..ranks.mailbox import Mailbox, pauses
from .boundary import Boundary
from .verdict import Verdict

Facts = Mapping[str, List[Hashable]]  # by a check's code
Holders = Dict[Any, List[int]]  # each fact, with the ranks that gave it
Judge = Callable[[Dict[str, Holders]], None]

SECONDS_FOR_LAST_FACTS = 3.0  # then rank 0 says that it has not checked the end, which changes no result
_SECONDS_IF_FATAL = 300.0
_LONGEST_INLINE = 2000  # bytes. Longer facts are alike on most ranks, so only the first rank that has them posts them


class Posts(FitListener):
    def __init__(self, run: Run, verdict: Verdict, mailbox: Mailbox) -> None:
        self._run, self._verdict, self._mailbox = run, verdict, mailbox
        self.boundary = Boundary("guard", verdict)
        self._unread: dict[str, Judge] = {}  # on rank 0, by name, the oldest first

    def post(self, name: str, facts: Facts, judge: Judge) -> None:
        """Leave this rank's facts. Ranks that are at the same point have to give the same name."""
        mailbox, parts = self._mailbox, {}
        for code, of_code in facts.items():
            pickled = pickle.dumps(of_code)
            parts[code] = of_code if len(pickled) < _LONGEST_INLINE else f"{name}/{digest_of(pickled)}"
            if isinstance(parts[code], str) and mailbox.count(f"{parts[code]}/holders", 1) == 1:
                mailbox.put(str(parts[code]), of_code)
        mailbox.put(f"{name}/rank{mailbox.rank}", (parts, self._verdict.failures))
        mailbox.count(name, 1)
        if mailbox.rank == 0:
            self._unread[name] = judge
            self._read()

    @override
    def on_batch_end(self) -> None:
        if self._unread:
            self._read()

    on_evaluation_end = on_epoch_start = on_batch_end

    @override
    def on_fit_end(self, result: Any) -> None:
        for slept in pauses(0.05):
            self._read()
            if not self._unread or slept > (_SECONDS_IF_FATAL if self._run.may_raise else SECONDS_FOR_LAST_FACTS):
                break
        for name in self._unread:
            self._verdict.not_checked["the end"] = "the last step, because some rank did not report on it"
            self._collect(name)

    def _read(self) -> None:
        complete = [name for name in self._unread if self._mailbox.count(name) >= self._mailbox.size]
        # The ranks post in one order, so an earlier name that is incomplete is one that some rank has skipped.
        while complete and complete[-1] in self._unread:
            name = next(iter(self._unread))
            judge, is_complete = self._unread.pop(name), self._mailbox.count(name) >= self._mailbox.size
            holders = self._collect(name)
            if is_complete:
                judge(holders)

    def _collect(self, name: str) -> dict[str, Holders]:
        """Return what the ranks have posted under this name, and delete it."""
        mailbox, long_facts = self._mailbox, {}
        holders: dict[str, Holders] = {}
        for rank in range(mailbox.size):
            parts, failures = mailbox.peek(f"{name}/rank{rank}") or ({}, {})
            mailbox.delete(f"{name}/rank{rank}")
            self._verdict.failures.update(failures)
            for code, facts in parts.items():
                if isinstance(facts, str) and facts not in long_facts:
                    long_facts[facts] = mailbox.peek(facts)
                of_code = holders.setdefault(code, {})
                for fact in long_facts[facts] or () if isinstance(facts, str) else facts:
                    of_code.setdefault(fact, []).append(rank)
        for key in (name, *long_facts, *(f"{key}/holders" for key in long_facts)):
            mailbox.delete(key)
        return holders
