"""Interleaved timing of several calls, and a description of the machine for benchmark reports."""

from __future__ import annotations

import ctypes
import os
import platform
import re
import time
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path

import numpy as np

from rtfuse.runtime.thread_budget import count_usable_cores

_ROUNDS = 5
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # parameters of glibc's mallopt
_PACKAGES = ("rtfuse", "numpy", "numba", "opencv-python-headless", "onnxruntime", "av", "torch", "tensorrt")


def keep_allocator_warm() -> None:
    """Make glibc retain all freed memory for the rest of the process.

    By default it unmaps large arrays, so NumPy code pays page faults for every temporary. That can triple a
    baseline's time and inflate the speed-up of kernels that reuse their buffers.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def time_interleaved(
    calls: Mapping[str, Callable[[], object]], seconds: float = 1.0
) -> dict[str, dict[str, float]]:
    """Return `p50_ms` and `p99_ms` of each of `calls`, timed for about `seconds` each after a warm-up.

    The calls alternate in rounds, so that a drift in the machine's speed affects them all equally.
    """
    durations: dict[str, list[float]] = {name: [] for name in calls}
    for call in calls.values():
        call()
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            now = time.perf_counter()
            deadline = now + seconds / _ROUNDS
            while now < deadline:
                call()
                started, now = now, time.perf_counter()
                durations[name].append(now - started)
    return {
        name: {
            f"p{percentile}_ms": round(float(np.percentile(times, percentile)) * 1e3, 3)
            for percentile in (50, 99)
        }
        for name, times in durations.items()
    }


def measure_medians_ms(calls: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, float]:
    """Return the `p50_ms` of each of `calls`, from `time_interleaved`."""
    return {name: times["p50_ms"] for name, times in time_interleaved(calls, seconds).items()}


def describe_machine() -> dict[str, object]:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    installed = {package.name.lower(): package.version for package in metadata.distributions()}
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": count_usable_cores(),
        "load": round(os.getloadavg()[0], 2),
        "system": platform.platform(),
        "python": platform.python_version(),
        "packages": {name: installed[name] for name in _PACKAGES if name in installed},
    }
