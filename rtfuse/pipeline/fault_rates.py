"""Alarms for faults that show only over many frames: blank images, corrupt frames and slow fusion."""

from __future__ import annotations

import threading
from collections import Counter, deque
from collections.abc import Callable

from rtfuse.frame import Frame, Pixels, Role
from rtfuse.pipeline.blank_image import is_blank_image
from rtfuse.protocols import Reporter

_BUCKET_NS = 1_000_000_000
_BUCKET_COUNT = 10  # several times the longest thermal shutter pause
_BLANK_SAMPLE_PERIOD_NS = 250_000_000


class _FaultRateAlarm:
    """An alarm on the fraction of faulty frames in the last `_BUCKET_COUNT` seconds that had any frame.

    It is raised at `raise_fraction`, and cleared below `clear_fraction`.
    """

    def __init__(
        self, reporter: Reporter, name: str, message: str, raise_fraction: float, clear_fraction: float
    ) -> None:
        self._reporter, self._name, self._message = reporter, name, message
        self._raise_fraction, self._clear_fraction = raise_fraction, clear_fraction
        self._buckets: deque[tuple[int, int]] = deque(maxlen=_BUCKET_COUNT)
        self._bucket_index = 0
        self._fault_count = self._frame_count = 0

    def add_counts(self, fault_count: int, frame_count: int, now_ns: int) -> None:
        if self._frame_count and now_ns // _BUCKET_NS != self._bucket_index:
            self._buckets.append((self._fault_count, self._frame_count))
            self._fault_count = self._frame_count = 0
            self._update_alarm()
        self._bucket_index = now_ns // _BUCKET_NS
        self._fault_count += fault_count
        self._frame_count += frame_count

    def _update_alarm(self) -> None:
        if len(self._buckets) < _BUCKET_COUNT:
            return
        fault_count, frame_count = map(sum, zip(*self._buckets, strict=True))
        if fault_count >= self._raise_fraction * frame_count:
            self._reporter.raise_alarm(self._name, self._message)
        elif fault_count < self._clear_fraction * frame_count:
            self._reporter.clear_alarm(self._name)


class FrameQualityMonitor:
    """Raises `ROLE.blank` and `ROLE.corrupt` for one camera. Its capture thread calls it."""

    def __init__(self, role: Role, reporter: Reporter) -> None:
        self._blank_alarm = _FaultRateAlarm(
            reporter,
            f"{role}.blank",
            "its image is uniform, with neither detail nor noise; check its lens cover, exposure and power",
            raise_fraction=0.8,
            clear_fraction=0.7,
        )
        self._corrupt_alarm = _FaultRateAlarm(
            reporter,
            f"{role}.corrupt",
            "many of its frames are corrupt or incomplete; check its cable, network and bandwidth",
            raise_fraction=0.2,
            clear_fraction=0.1,
        )
        self._next_sample_ns = 0

    def add_frame(self, pixels: Pixels, now_ns: int) -> None:
        self._corrupt_alarm.add_counts(0, 1, now_ns)
        if now_ns >= self._next_sample_ns:
            self._next_sample_ns = now_ns + _BLANK_SAMPLE_PERIOD_NS
            self._blank_alarm.add_counts(is_blank_image(pixels), 1, now_ns)

    def add_corrupt_frame(self, now_ns: int) -> None:
        self._corrupt_alarm.add_counts(1, 1, now_ns)


class FusionRateMonitor:
    """Raises `fusion.slow` when few of the fastest camera's frames are fused.

    The capture threads call it, so it also detects a fusion thread that has hung.
    """

    def __init__(self, reporter: Reporter, get_fused_count: Callable[[], int]) -> None:
        self._alarm = _FaultRateAlarm(
            reporter,
            "fusion.slow",
            "under a fifth of the cameras' frames are fused; use a faster method or back end, "
            "or a lower size or rate_hz",
            raise_fraction=0.85,
            clear_fraction=0.8,
        )
        self._get_fused_count = get_fused_count
        self._lock = threading.Lock()
        self._sequences: dict[Role, int] = {}
        self._exposure_counts: Counter[Role] = Counter()  # in the current bucket
        self._fused_count = 0
        self._bucket_index = 0

    def add_frame(self, role: Role, frame: Frame, now_ns: int) -> None:
        with self._lock:
            if self._exposure_counts and now_ns // _BUCKET_NS != self._bucket_index:
                fused_count, exposure_count = self._get_fused_count(), max(self._exposure_counts.values())
                unfused_count = exposure_count - (fused_count - self._fused_count)
                self._alarm.add_counts(unfused_count, exposure_count, now_ns)
                self._fused_count = fused_count
                self._exposure_counts.clear()
            self._bucket_index = now_ns // _BUCKET_NS
            # A gap counts, since an overloaded machine loses frames at capture too. It is limited to one
            # second's frames, so that one outage does not outweigh the whole window.
            step = frame.sequence - self._sequences.get(role, frame.sequence)
            self._exposure_counts[role] += max(min(step, round(frame.stream.rate_hz)), 1)
            self._sequences[role] = frame.sequence
