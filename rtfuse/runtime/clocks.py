"""The wall clock's relation to the monotonic clock, and the evidence that it is correct."""

from __future__ import annotations

import ctypes
import time
from dataclasses import dataclass
from pathlib import Path

_STEP_THRESHOLD_NS = 1_000_000_000
_UNSYNCHRONIZED_ERROR_US = 16_000_000  # the kernel's `maxerror` until a time daemon lowers it

_libc = ctypes.CDLL(None)


def get_utc_offset_ns() -> int:
    """Return the current offset from the monotonic clock, which capture times use, to UTC."""
    return time.time_ns() - time.monotonic_ns()


def is_clock_step(offset_change_ns: float) -> bool:
    """Return whether a change in the UTC offset means that the wall clock was set."""
    return abs(offset_change_ns) > _STEP_THRESHOLD_NS


@dataclass(frozen=True, slots=True)
class ClockReading:
    utc_s: float
    monotonic_s: float
    is_synchronized: bool
    """Whether the kernel reports that NTP, PTP or GPS disciplines `utc_s`."""
    boot_id: str
    uptime_s: float
    """The time since boot. It and `boot_id` are 0 and empty where /proc does not give them."""


def read_clocks() -> ClockReading:
    try:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        uptime_s = float(Path("/proc/uptime").read_text().split()[0])
    except OSError:
        boot_id, uptime_s = "", 0.0
    utc_s, monotonic_s = time.time(), time.monotonic()
    return ClockReading(utc_s, monotonic_s, _is_synchronized(utc_s), boot_id, uptime_s)


def _is_synchronized(utc_s: float) -> bool:
    ntp_time = (ctypes.c_long * 9)()  # struct ntptimeval
    if not hasattr(_libc, "ntp_gettime") or _libc.ntp_gettime(ntp_time) < 0:
        return False
    kernel_utc_s, _, max_error_us = ntp_time[:3]
    # The error bound says nothing about a `utc_s` that was read before a step.
    return bool(0 < max_error_us < _UNSYNCHRONIZED_ERROR_US and abs(kernel_utc_s - utc_s) < 2)
