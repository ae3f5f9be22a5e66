"""The thread budget: how many cores the work started on one thread may use.

Kernels, ONNX Runtime and the encoders read it. The live pipeline divides the cores among its threads.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

MAX_THREADS = 8
"""The largest default budget. With more threads the kernels are limited by memory bandwidth."""

_thread_local = threading.local()


def count_usable_cores() -> int:
    """Return the number of cores in this process's CPU affinity mask."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def get_thread_budget() -> int:
    """Return the calling thread's budget: by default all usable cores, up to `MAX_THREADS`."""
    return getattr(_thread_local, "thread_count", 0) or min(count_usable_cores(), MAX_THREADS)


def set_thread_budget(thread_count: int) -> None:
    """Set the calling thread's budget. A `thread_count` of 0 restores the default."""
    _thread_local.thread_count = thread_count


@contextmanager
def override_thread_budget(thread_count: int) -> Iterator[None]:
    """Set the calling thread's budget for the duration of a `with` block."""
    previous_count = getattr(_thread_local, "thread_count", 0)
    set_thread_budget(thread_count)
    try:
        yield
    finally:
        set_thread_budget(previous_count)
