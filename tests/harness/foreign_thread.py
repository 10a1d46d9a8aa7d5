"""Runs each outermost backward on one foreign thread while its caller blocks, as CUDA does. For any torch."""

import _thread
import functools
import queue

import torch


class ForeignEngine:
    """Stands in for autograd's engine. Another proxy can be laid over it."""

    def __init__(self, engine):
        self._engine = engine
        self._requests, self._answers = queue.SimpleQueue(), queue.SimpleQueue()
        self._is_running = False
        # Not `threading`, which must know as little of this thread as of those that autograd starts.
        _thread.start_new_thread(self._serve, ())

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def run_backward(self, *args, **kwargs):
        if self._is_running:  # a nested backward stays where it is
            return self._engine.run_backward(*args, **kwargs)
        self._is_running = True
        try:
            self._requests.put(functools.partial(self._engine.run_backward, *args, **kwargs))
            result, error = self._answers.get()
        finally:
            self._is_running = False
        if error is not None:
            raise error
        return result

    def _serve(self):
        while True:
            self._answers.put(_outcome(self._requests.get()))  # no variable here keeps a graph alive


def _outcome(function):
    try:
        return function(), None
    except BaseException as error:
        return None, error


def install():
    """Call it inside a rank, before the fit. It lasts as long as the rank."""
    torch.autograd.Variable._execution_engine = ForeignEngine(torch.autograd.Variable._execution_engine)
