"""The memory that this process holds, without the heap's free pages, and its trend over time."""

import ctypes
import gc
import re
import time
from pathlib import Path

import numpy as np

MAX_GROWTH_MB = 4
"""Below the 5 MB that must be detected, by more than the error of `compute_growth_mb`."""

_MAPPING_PATTERN = re.compile(
    rb"^[0-9a-f]+-[0-9a-f]+ ([^\n]*)\n.*?^Rss: +(\d+).*?^Anonymous: +(\d+).*?^Swap: +(\d+)", re.M | re.S
)


class Mallinfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


_get_mallinfo = ctypes.CFUNCTYPE(Mallinfo)(("mallinfo2", ctypes.CDLL(None)))


def measure_mapped_mb():
    """Return the memory outside malloc's heap: Python's arenas, stacks, large blocks and shared memory."""
    total_kib = 0
    for header, rss_kib, anonymous_kib, swap_kib in _MAPPING_PATTERN.findall(
        Path("/proc/self/smaps").read_bytes()
    ):
        if not header.endswith(b"[heap]"):
            is_shared = header[3:4] == b"s"
            total_kib += int(rss_kib if is_shared else anonymous_kib) + int(swap_kib)
    return total_kib * 1024 / 1e6


def measure_live_mb(duration_s):
    """Return the heap's allocated megabytes plus `measure_mapped_mb`. It needs `use_single_arena`.

    Frames in flight only ever add to the heap, so its minimum over `duration_s` is taken.
    """
    gc.collect()
    deadline_s, heap_bytes = time.monotonic() + duration_s, float("inf")
    while True:
        heap_bytes = min(heap_bytes, _get_mallinfo().counts[7])  # uordblks
        if time.monotonic() >= deadline_s:
            return heap_bytes / 1e6 + measure_mapped_mb()
        time.sleep(0.02)


def compute_growth_mb(times_s, sizes_mb):
    """Return the growth from the first sample to the last, by the Theil-Sen slope, which ignores outliers."""
    times_s, sizes_mb = np.asarray(times_s), np.asarray(sizes_mb)
    first, second = np.triu_indices(len(times_s), 1)
    slopes = (sizes_mb[second] - sizes_mb[first]) / (times_s[second] - times_s[first])
    return round(float(np.median(slopes) * (times_s[-1] - times_s[0])), 2)
