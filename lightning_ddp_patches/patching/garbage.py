"""Holding the garbage collector off."""

import contextlib
import gc
from typing import Iterator


@contextlib.contextmanager
def collection_paused() -> Iterator[None]:
    was_collecting = gc.isenabled()
    if was_collecting:  # otherwise another thread may have paused it, and be about to resume it
        gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()
