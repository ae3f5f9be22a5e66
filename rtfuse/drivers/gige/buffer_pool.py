"""A per-thread pool of arrays for unpacked frames.

The allocator may return a freed frame to the kernel, and the page faults to get it back cost as much as
unpacking.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque

import numpy as np
from numpy.typing import NDArray

_POOL_SIZE = 3
_thread_state = threading.local()


def acquire_pooled_array(shape: tuple[int, int]) -> NDArray[np.uint16]:
    """Return an uninitialized array. Its memory returns to the pool when it and all its views are freed."""
    pool: deque[NDArray[np.uint16]] = vars(_thread_state).setdefault("pool", deque(maxlen=_POOL_SIZE))
    memory = pool.pop() if pool else None
    if memory is None or memory.shape != shape:
        memory = np.empty(shape, np.uint16)
    borrowed = np.frombuffer(
        memory.data, np.uint16
    )  # through a memoryview, so that views keep `borrowed` alive
    weakref.finalize(borrowed, pool.append, memory)
    return borrowed.reshape(shape)
