"""Converts a camera's clock and frame counter to host time and a monotonic sequence number."""

from __future__ import annotations

import dataclasses
import statistics
import time
from collections import deque
from fractions import Fraction

from rtfuse.frame import Frame, Pixels, StreamInfo, get_size_wh

_WINDOW_NS = 5_000_000_000  # a clock that drifts by 100 ppm moves 0.5 ms in this time
_MAX_DELAY_NS = 2_000_000_000  # a longer apparent delay means that the clock was set back
_MAX_COUNTER_GAP = 1000  # a counter that jumps further has been reset
_RATE_WINDOW_FRAMES = 15
_RATE_TOLERANCE = 0.2
_MIN_FAST_SPAN_NS = 500_000_000  # a shorter run of early frames is a backlog, not a higher rate


class ClockMap:
    """Maps a device's clock onto the host's.

    Transport delay is never negative, so the minimum of `host_ns - device_ns` is the best estimate of the
    clock offset. Taking the minimum over a sliding window of `_WINDOW_NS` tracks drift.
    """

    def __init__(self) -> None:
        # (device_ns, offset_ns), offsets increasing.
        self._offsets: deque[tuple[int, int]] = deque()
        self._last_device_ns = 0

    def add_sample(self, device_ns: int, host_ns: int) -> None:
        """Record that the device's clock read `device_ns` at or shortly before `host_ns`."""
        offset_ns = host_ns - device_ns
        while self._offsets and self._offsets[-1][1] >= offset_ns:
            self._offsets.pop()
        self._offsets.append((device_ns, offset_ns))
        while self._offsets[0][0] < device_ns - _WINDOW_NS:
            self._offsets.popleft()

    def to_host(self, device_ns: int, arrived_ns: int) -> int:
        """Convert `device_ns` to host time. A clock that wraps, restarts or stops resets the estimate."""
        if self._offsets and (
            device_ns <= self._last_device_ns or arrived_ns - device_ns - self._offsets[0][1] > _MAX_DELAY_NS
        ):
            self._offsets.clear()
        self._last_device_ns = device_ns
        self.add_sample(device_ns, arrived_ns)
        return device_ns + self._offsets[0][1]


class Timeline:
    """Builds one camera's frames, and updates `info` to the size and rate that it delivers."""

    def __init__(self, info: StreamInfo, counter_period: int = 1 << 32) -> None:
        """`counter_period` is the number of distinct values of the camera's frame counter."""
        self.info = info
        self.clock = ClockMap()
        self._counter_period = counter_period
        self._counter: int | None = None
        self._sequence = -1
        self._captured_ns = 0
        self._periods_ns: list[float] = []
        self._fast_span_ns = 0.0  # the sum of the consecutive periods that were shorter than `info`'s

    def frame(
        self,
        pixels: Pixels,
        counter: int | None = None,
        device_ns: int | None = None,
        arrived_ns: int | None = None,
    ) -> Frame:
        """Build a frame.

        `counter` and `device_ns` come from the camera, if any; `arrived_ns` defaults to now.
        """
        captured_ns = time.monotonic_ns() if arrived_ns is None else arrived_ns
        if device_ns is not None:
            captured_ns = self.clock.to_host(device_ns, captured_ns)
        captured_ns = max(captured_ns, self._captured_ns + 1)
        step = self._advance_counter(counter)
        if self._sequence >= 0:
            self._update_rate((captured_ns - self._captured_ns) / step)
        self._sequence += step
        self._captured_ns = captured_ns
        if get_size_wh(pixels) != self.info.size_wh:
            self.info = dataclasses.replace(self.info, size_wh=get_size_wh(pixels))
        return Frame(pixels, self.info, self._sequence, captured_ns, device_ns)

    def _advance_counter(self, counter: int | None) -> int:
        previous, self._counter = self._counter, counter
        if counter is None or previous is None:
            return 1
        step = (counter - previous) % self._counter_period
        return step if 0 < step <= _MAX_COUNTER_GAP else 1

    def _update_rate(self, period_ns: float) -> None:
        """Measure the frame rate: webcams slow down in dim light, 9 Hz cores report 60, and triggers vary."""
        self._periods_ns.append(period_ns)
        self._fast_span_ns = self._fast_span_ns + period_ns if period_ns < 1e9 / self.info.rate_hz else 0.0
        if len(self._periods_ns) == _RATE_WINDOW_FRAMES:
            # The trimmed mean ignores bursts and shutter pauses.
            rate_hz = 1e9 / statistics.fmean(sorted(self._periods_ns)[3:-3])
            self._periods_ns.clear()
            if rate_hz > self.info.rate_hz and self._fast_span_ns < _MIN_FAST_SPAN_NS:
                return
            # Timeouts grow with the period, so below 1 Hz a stale frame would count as live for too long.
            if abs(rate_hz / self.info.rate_hz - 1) > _RATE_TOLERANCE and 1 <= rate_hz <= 1000:
                self.info = dataclasses.replace(self.info, rate_hz=to_rate_fraction(rate_hz))


def to_rate_fraction(rate_hz: float) -> Fraction:
    return Fraction(rate_hz).limit_denominator(1001)
