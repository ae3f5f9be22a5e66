"""Synchronizing cameras that run at different rates, by capture time.

The fastest live camera is the pacing camera: each of its frames yields one set, with the nearest frame of
every other camera. Nothing here blocks or reads a clock; the caller passes `now_ns`.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from rtfuse.frame import FrameSet, PreprocessedFrame, Role
from rtfuse.protocols import Reporter

_MAX_QUEUE_LENGTH = 32
_MAX_DELAY_NS = 400_000_000  # the longest wait for a late camera's frame
_MAX_BACKLOG_NS = 120_000_000  # a longer backlog is dropped in favour of the newest frame
_MAX_INTERVAL_RATIO = 1.15  # of mean set interval to frame period; a slower consumer gets the newest frame
_PAUSE_TIMEOUT_NS = 60_000_000  # a pacing camera this overdue, as during a shutter event, is replaced
_STALE_TIMEOUT_FRACTION = 0.85  # so that the NO SIGNAL notice is output before `stale_after_s` ends
_STARTUP_NS = 500_000_000
"""How long the first set waits for every camera. No frame is skipped meanwhile: the first ones are slow."""
_IDLE_PERIOD_NS = 200_000_000  # between sets while every camera is stale


@dataclass(slots=True)
class _QueuedFrame:
    frame: PreprocessedFrame
    captured_ns: int
    is_counted: bool = False
    """Already counted, either as used or as dropped."""


@dataclass(slots=True)
class _CameraQueue:
    role: Role
    queue: deque[_QueuedFrame] = field(default_factory=deque)
    period_ns: int = 0
    timeout_ns: int = 0
    arrived_ns: int = 0
    delay_ns: int = 0
    """The moving average of the time from capture to `add_frame`."""
    used_count: int = 0
    has_ended: bool = False

    def is_stale(self, now_ns: int) -> bool:
        return not self.queue or now_ns - self.arrived_ns > self.timeout_ns

    def is_paused(self, now_ns: int) -> bool:
        return now_ns - self.arrived_ns > 2 * self.period_ns + _PAUSE_TIMEOUT_NS


class FrameSynchronizer:
    def __init__(self, roles: Iterable[Role], reporter: Reporter, start_ns: int) -> None:
        """Among cameras of equal rate, the first in `roles` is the pacing camera."""
        self._cameras = {role: _CameraQueue(role) for role in roles}
        self._reporter = reporter
        self._start_ns = self._last_set_ns = start_ns
        self._interval_ratio = 1.0
        self._last_captured_ns = -(1 << 62)

    def get_used_count(self, role: Role) -> int:
        return self._cameras[role].used_count

    def mark_ended(self, role: Role) -> None:
        """Stop waiting for frames from `role`."""
        self._cameras[role].has_ended = True

    def add_frame(self, role: Role, frame: PreprocessedFrame, now_ns: int) -> None:
        camera, raw = self._cameras[role], frame.raw
        delay_ns = min(max(now_ns - raw.captured_ns, 0), _MAX_DELAY_NS)
        camera.delay_ns += (delay_ns - camera.delay_ns) // (8 if camera.queue else 1)
        camera.period_ns = round(10**9 / raw.stream.rate_hz)
        camera.timeout_ns = max(
            round(_STALE_TIMEOUT_FRACTION * raw.stream.stale_after_s * 1e9), camera.period_ns * 5 // 2
        )
        camera.arrived_ns = now_ns
        camera.queue.append(_QueuedFrame(frame, raw.captured_ns))
        # However slow the consumer is, retain only the frames that can still be paired.
        retention_ns = _MAX_BACKLOG_NS + 2 * max(
            other.delay_ns + other.period_ns for other in self._cameras.values()
        )
        if self._is_starting(now_ns):
            retention_ns += _STARTUP_NS
        while (
            len(camera.queue) > _MAX_QUEUE_LENGTH
            or raw.captured_ns - camera.queue[0].captured_ns > retention_ns
        ):
            self._discard_oldest(camera, "overtaken")

    def pop_frame_set(self, now_ns: int) -> FrameSet | None:
        """Return the next set, or None if none is ready."""
        live = [camera for camera in self._cameras.values() if not camera.is_stale(now_ns)]
        if self._is_starting(now_ns) and not all(camera.queue for camera in self._cameras.values()):
            return None
        if not live:
            is_due = now_ns - self._last_set_ns >= _IDLE_PERIOD_NS
            return (
                self._build_frame_set(max(now_ns, self._last_captured_ns + 1), None, now_ns)
                if is_due
                else None
            )
        pacing_camera = min(live, key=lambda camera: (camera.is_paused(now_ns), camera.period_ns))
        ready_times_ns = [
            entry.captured_ns
            for entry in pacing_camera.queue
            if entry.captured_ns > self._last_captured_ns
            and not entry.is_counted
            and not any(
                _expects_closer_frame(camera, entry, pacing_camera, now_ns)
                for camera in live
                if camera is not pacing_camera
            )
        ]
        if not ready_times_ns:
            return None
        self._interval_ratio += (
            min((now_ns - self._last_set_ns) / pacing_camera.period_ns, 4) - self._interval_ratio
        ) / 32
        is_lagging = (
            self._interval_ratio > _MAX_INTERVAL_RATIO
            or ready_times_ns[-1] - ready_times_ns[0] > _MAX_BACKLOG_NS
        )
        return self._build_frame_set(
            ready_times_ns[-1] if is_lagging and not self._is_starting(now_ns) else ready_times_ns[0],
            pacing_camera,
            now_ns,
        )

    def _is_starting(self, now_ns: int) -> bool:
        return now_ns - self._start_ns < _STARTUP_NS

    def _build_frame_set(self, captured_ns: int, pacing_camera: _CameraQueue | None, now_ns: int) -> FrameSet:
        frames = {}
        for camera in self._cameras.values():
            if camera.queue:
                nearest = min(camera.queue, key=lambda entry: abs(entry.captured_ns - captured_ns))
                while camera.queue[0] is not nearest:
                    self._discard_oldest(camera, "overtaken" if camera is pacing_camera else "unpaired")
                if not nearest.is_counted and camera.is_stale(now_ns):
                    self._reporter.count_drop(f"{camera.role}.overtaken")
                else:
                    camera.used_count += not nearest.is_counted
                nearest.is_counted = True
                frames[camera.role] = nearest.frame
        self._last_captured_ns, self._last_set_ns = captured_ns, now_ns
        stale = frozenset(camera.role for camera in self._cameras.values() if camera.is_stale(now_ns))
        return FrameSet(frames, captured_ns, stale)

    def _discard_oldest(self, camera: _CameraQueue, cause: str) -> None:
        if not camera.queue.popleft().is_counted:
            self._reporter.count_drop(f"{camera.role}.{cause}")


def _expects_closer_frame(
    camera: _CameraQueue, entry: _QueuedFrame, pacing_camera: _CameraQueue, now_ns: int
) -> bool:
    """Return whether `camera` should soon deliver a frame captured with `entry`, or before it."""
    expected_ns = camera.queue[-1].captured_ns + camera.period_ns
    if (
        camera.has_ended
        or expected_ns - entry.captured_ns >= min(camera.period_ns, pacing_camera.period_ns) // 2
    ):
        return False
    deadline_ns = (
        min(expected_ns + camera.delay_ns, entry.captured_ns + _MAX_DELAY_NS) + pacing_camera.period_ns
    )
    return now_ns < deadline_ns
