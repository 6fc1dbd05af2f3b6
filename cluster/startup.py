"""Shortens a process's start."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Importing torch and transformers makes a million lasting objects. The collector would walk them again and again
    while they load, and later stall every stream to walk them once more."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # Or Triton reports its objects as leaked.
        gc.enable()
