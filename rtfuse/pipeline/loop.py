"""The fusion thread: processes each frame set, and publishes the result to channels and iterators."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator

from rtfuse.errors import InputError
from rtfuse.frame import FusedFrame
from rtfuse.pipeline.cameras import CameraGroup
from rtfuse.pipeline.fault_rates import FusionRateMonitor
from rtfuse.pipeline.health import HealthTracker, LatencyWindow, RateMeter
from rtfuse.processing.processor import FrameProcessor
from rtfuse.processing.rendering import render_frame
from rtfuse.runtime.channels import Channels
from rtfuse.runtime.memory import prefault_heap
from rtfuse.runtime.thread_budget import count_usable_cores, set_thread_budget

_READ_TIMEOUT_S = 0.1
_JOIN_TIMEOUT_S = 0.4
_FRAMES_IN_FLIGHT = 8  # about as many as the queues, the processor and the encoder hold together
_RESERVED_CORE_COUNT = 2  # for capture and encoding
_MAX_THREAD_COUNT = 4


def get_fusion_thread_count() -> int:
    return min(max(count_usable_cores() - _RESERVED_CORE_COUNT, 1), _MAX_THREAD_COUNT)


class FusionLoop:
    """Entering warms up the processor and then starts the cameras' streams."""

    def __init__(
        self, cameras: CameraGroup, processor: FrameProcessor, channels: Channels, health: HealthTracker
    ) -> None:
        self.rate_meter = RateMeter()
        self.latency = LatencyWindow()
        """From capture to a rendered image."""
        self.duration = LatencyWindow()
        self.iteration_count = 0
        """Increases unless the thread is hung, whether or not a camera delivers."""
        self.finished = threading.Event()
        self._cameras, self._processor, self._channels, self._health = cameras, processor, channels, health
        self._latest_frame: FusedFrame | None = None
        self._frame_condition = threading.Condition()
        self._warmed_up = threading.Event()
        self._is_stopping = False
        self._thread = threading.Thread(target=self._run_loop, name="rtfuse-fusion", daemon=True)
        rate_monitor = FusionRateMonitor(health, lambda: self.rate_meter.count)
        channels.camera_frames.subscribe(
            lambda item: rate_monitor.add_frame(item.role, item.frame, time.monotonic_ns())
        )

    def __enter__(self) -> FusionLoop:
        self._thread.start()
        try:
            self._warmed_up.wait()
            self._health.raise_failure()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()
        self._thread.join(_JOIN_TIMEOUT_S)

    def stop(self) -> None:
        """Wake all waiters immediately, even while a slow method is still fusing a frame."""
        self._is_stopping = True
        with self._frame_condition:
            self.finished.set()
            self._frame_condition.notify_all()

    def __iter__(self) -> Iterator[FusedFrame]:
        """Yield the newest frame each time, until the sources end. Skipped ones count as `reader.slow`."""
        previous: FusedFrame | None = None
        while True:
            with self._frame_condition:
                while self._latest_frame is previous and not self.finished.is_set():
                    self._frame_condition.wait()
                frame = self._latest_frame
            self._health.raise_failure()
            if frame is None or frame is previous:
                return
            if previous and (skipped_count := frame.sequence - previous.sequence - 1):
                self._health.count_drop("reader.slow", skipped_count)
            previous = frame
            yield frame

    def _run_loop(self) -> None:
        try:
            set_thread_budget(get_fusion_thread_count())
            self._warm_up()
            self._cameras.start_streaming()
            self._warmed_up.set()
            while not self._is_stopping and not self._health.failure and self._process_next_set():
                self.iteration_count += 1
        except BaseException as error:
            if not self._is_stopping:
                self._health.report_failure(error)
        finally:
            self._warmed_up.set()
            self.stop()

    def _warm_up(self) -> None:
        blank_frames = self._cameras.get_blank_frames()
        try:
            self._processor.warm_up(blank_frames)
        except InputError:
            # Hardware that does not match the calibration is an alarm, which its first frame raises.
            # An error that does not depend on hardware is raised again here.
            workers = self._cameras.workers
            self._processor.warm_up(
                {role: frame for role, frame in blank_frames.items() if not workers[role].spec.is_hardware}
            )
        prefault_heap(_FRAMES_IN_FLIGHT * sum(frame.raw.pixels.nbytes for frame in blank_frames.values()))

    def _process_next_set(self) -> bool:
        """Process a frame set if one arrives in time. Return False once the sources are exhausted."""
        has_ended = self._cameras.has_ended
        frames = self._cameras.read_frame_set(_READ_TIMEOUT_S)
        if frames is None or (has_ended and not frames.live):
            return not has_ended
        start_ns = time.monotonic_ns()
        frame = render_frame(self._processor.process_frames(frames), self._processor.settings.picture)
        self._channels.fused_frames.publish(frame)
        if frames.live:
            now_ns = time.monotonic_ns()
            self.rate_meter.record_event()
            self.duration.add_sample(now_ns - start_ns)
            self.latency.add_sample(now_ns - frames.captured_ns)
        with self._frame_condition:
            self._latest_frame = frame
            self._frame_condition.notify_all()
        return True
