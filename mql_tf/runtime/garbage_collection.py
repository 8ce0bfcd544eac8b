"""Controls cyclic garbage collection around long-lived objects, such as a loaded model."""

import contextlib
import ctypes
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Collects nothing within the block, then excludes all live objects from later collections.

    Importing TensorFlow or loading a model creates many objects and little garbage, and each full
    collection traverses all of them.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(0)  # Not `gc.disable`, because loading a spaCy model calls `gc.enable`.
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(*thresholds)


def release_memory() -> None:
    """Frees unreachable models, which are in cycles, and freezes the remaining objects."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()
    if trim_heap := getattr(ctypes.CDLL(None), "malloc_trim", None):  # Only glibc has it.
        trim_heap(0)
