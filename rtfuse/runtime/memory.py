"""Keeping a rig's resident memory constant.

glibc gives each thread a malloc arena, which stays at its high-water mark. Any burst, such as a reopened
camera or a backlog, may raise one of those marks, so resident memory grows for hours without any leak.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_MMAP_THRESHOLD_BYTES = 32 << 20  # the most that glibc allows
_RESERVE_BYTES = 96 << 20
_BLOCK_BYTES = 4 << 20  # from this size NumPy asks for huge pages
_TRIM_PERIOD_S = 5.0

_libc = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_libc, "malloc_trim")


def use_single_arena() -> None:
    """Make threads share one arena. It affects only those that have not allocated yet, so call it early."""
    if _IS_GLIBC and "MALLOC_ARENA_MAX" not in os.environ:
        _libc.mallopt(_M_ARENA_MAX, 1)
        # Keep freed frame buffers in the heap for reuse, until `trim_heap_periodically` releases them.
        _libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
        _libc.mallopt(_M_TRIM_THRESHOLD, _RESERVE_BYTES + _MMAP_THRESHOLD_BYTES)


def prefault_heap(requested_bytes: int) -> None:
    """Map free heap pages in advance: page faults make a frame several times slower."""
    import numpy as np  # imported late, because `use_single_arena` runs before the slow imports

    blocks = [
        np.ones(_BLOCK_BYTES, np.uint8) for _ in range(min(requested_bytes, _RESERVE_BYTES) // _BLOCK_BYTES)
    ]
    blocks.clear()


@contextmanager
def trim_heap_periodically() -> Iterator[None]:
    """Use one arena, and release its free pages from a separate thread: each pass takes milliseconds."""
    stop_event = threading.Event()

    def trim_until_stopped() -> None:
        while _IS_GLIBC and not stop_event.wait(_TRIM_PERIOD_S):
            _libc.malloc_trim(ctypes.c_size_t(0))

    use_single_arena()
    thread = threading.Thread(target=trim_until_stopped, name="rtfuse-memory", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
