"""Rates, latency, drops and alarms, gathered from every thread."""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Callable

import numpy as np

from rtfuse.runtime.alarms import AlarmTracker

_LATENCY_WINDOW_LENGTH = 4096
_RATE_WINDOW_NS = 2_000_000_000


class LatencyWindow:
    """Percentiles over a sliding window of durations."""

    def __init__(self) -> None:
        self._durations_ns: deque[int] = deque(maxlen=_LATENCY_WINDOW_LENGTH)

    def add_sample(self, duration_ns: int) -> None:
        self._durations_ns.append(duration_ns)

    def get_percentiles_ms(self) -> dict[str, float | None]:
        durations_ns = self._durations_ns.copy()
        if not durations_ns:
            return {"p50": None, "p99": None}
        p50, p99 = np.percentile(durations_ns, (50, 99)) / 1e6
        return {"p50": round(float(p50), 2), "p99": round(float(p99), 2)}


class RateMeter:
    """Counts the events of one thread, and computes their rate."""

    def __init__(self, clock: Callable[[], int] = time.monotonic_ns) -> None:
        self.count = 0
        self._clock = clock
        self._first_ns = 0
        self._times_ns: deque[int] = deque(maxlen=256)

    def record_event(self) -> None:
        now_ns = self._clock()
        if not self.count:
            self._first_ns = now_ns
        self._times_ns.append(now_ns)
        self.count += 1

    def get_recent_rate_hz(self) -> float:
        start_ns = self._clock() - _RATE_WINDOW_NS
        times_ns = [time_ns for time_ns in self._times_ns.copy() if time_ns >= start_ns]
        return _compute_rate_hz(len(times_ns), times_ns[-1] - times_ns[0]) if times_ns else 0.0

    def get_mean_rate_hz(self) -> float:
        return _compute_rate_hz(self.count, self._times_ns[-1] - self._first_ns) if self.count else 0.0


def _compute_rate_hz(event_count: int, span_ns: int) -> float:
    return round((event_count - 1) * 1e9 / span_ns, 2) if span_ns else 0.0


class HealthTracker(AlarmTracker):
    """Implements `Reporter`."""

    def __init__(self) -> None:
        super().__init__()
        self.latency = LatencyWindow()
        """From capture to an encoded packet."""
        self.encoded = RateMeter()
        self._drops: Counter[str] = Counter()

    def count_drop(self, reason: str, count: int = 1) -> None:
        with self._lock:
            self._drops[reason] += count

    def count_output(self, captured_ns: int) -> None:
        self.latency.add_sample(time.monotonic_ns() - captured_ns)
        self.encoded.record_event()

    @property
    def dropped(self) -> dict[str, int]:
        with self._lock:
            return dict(self._drops)
