"""The pipeline's recovery from camera faults, which are injected through the `Source` protocol."""

import itertools
import threading
import time
from contextlib import closing, contextmanager
from fractions import Fraction
from functools import partial

import numpy as np
import pytest

from rtfuse.config.cameras import BaseCameraConfig
from rtfuse.errors import DeviceLost, FrameDropped, InputError
from rtfuse.formats.calibration import Calibration
from rtfuse.frame import Frame, StreamInfo
from rtfuse.pipeline import capture
from rtfuse.pipeline.cameras import CameraGroup
from rtfuse.pipeline.capture import CameraSpec
from rtfuse.pipeline.health import HealthTracker
from rtfuse.pipeline.loop import FusionLoop
from rtfuse.runtime.channels import Channels
from tests.support.alignment import make_processor
from tests.support.waiting import wait_until

RIG_TIMEOUT_S = 60


class ScriptedCamera:
    """Delivers uniform frames. `fault` is an exception, "silent", "frozen" or an event to block on."""

    def __init__(self, grey_level, fault=None):
        self.grey_level, self.fault, self.size = grey_level, fault, (160, 120)
        self.sequence = itertools.count()

    @property
    def info(self):
        return StreamInfo(self.size, "mono", 8, Fraction(50))

    def __enter__(self):
        if isinstance(self.fault, DeviceLost | InputError):
            raise self.fault
        return self

    def __exit__(self, *exc_info):
        pass

    def read(self, timeout_s):
        time.sleep(0.02)
        fault = self.fault
        if isinstance(fault, threading.Event | FrameDropped):
            self.fault = None
        if isinstance(fault, threading.Event):
            fault.wait(RIG_TIMEOUT_S)
        if isinstance(fault, Exception):
            raise fault
        pixels = np.full(self.size[::-1], self.grey_level, np.uint8)
        if fault == "frozen":
            pixels[0, 0], fault = 0, None
        return None if fault else Frame(pixels, self.info, next(self.sequence), time.monotonic_ns())


@contextmanager
def run_pipeline(thermal, config=None):
    """Yield the loop, the cameras and the health tracker. The loop stops after `RIG_TIMEOUT_S`."""
    health, sources = HealthTracker(), {"visible": ScriptedCamera(200), "thermal": thermal}
    calibration = Calibration.from_homographies(dict.fromkeys(sources, (160, 120)), {"thermal": np.eye(3)})
    processor = make_processor(calibration, sources, reporter=health, config={"drift": "off"}, mode="live")
    specs = [
        CameraSpec(
            role,
            config or BaseCameraConfig(),
            lambda source=source: source,
            partial(processor.make_preprocessor, role),
            frozen_after_s=0.2,
        )
        for role, source in sources.items()
    ]
    with (
        closing(processor),
        CameraGroup(specs, health) as cameras,
        FusionLoop(cameras, processor, Channels(), health) as loop,
    ):
        timer = threading.Timer(RIG_TIMEOUT_S, loop.stop)
        timer.start()
        try:
            yield loop, cameras, health
        finally:
            timer.cancel()


def wait_for_frame(loop, notice=""):
    """Return the next frame whose notice starts with `notice` or, by default, that has none."""
    for frame in loop:
        if frame.notice.startswith(notice) if notice else not frame.notice:
            return frame
    pytest.fail(f"no frame with the notice {notice!r} within {RIG_TIMEOUT_S} s")


def test_camera_absent_at_start_is_marked_and_joins_later():
    thermal = ScriptedCamera(100, DeviceLost("not found"))
    with run_pipeline(thermal) as (loop, _, health):
        frame = wait_for_frame(loop, "NO SIGNAL: thermal")
        assert frame.pixels[60, 80] == 200
        assert frame.pixels[:20].std() > 30  # the banner
        assert (frame.fused == 200).all()
        assert health.alarms == {"thermal": "not found"}
        thermal.fault = None
        assert wait_for_frame(loop).pixels[60, 80] == 150
        wait_until(lambda: not health.alarms)


@pytest.mark.parametrize("fault", ["silent", DeviceLost("unplugged"), InputError("another camera")])
def test_failed_camera_is_reopened(fault):
    thermal = ScriptedCamera(100)
    with run_pipeline(thermal) as (loop, cameras, health):
        wait_for_frame(loop)
        thermal.fault = fault
        wait_for_frame(loop, "NO SIGNAL: thermal")
        wait_until(lambda: "thermal" in health.alarms)
        thermal.fault = None
        wait_for_frame(loop)
        wait_until(lambda: cameras.get_status()["thermal"]["opened"] > 1)


def test_thread_blocked_in_read_is_replaced_and_does_not_block_shutdown(monkeypatch):
    monkeypatch.setattr(capture, "_READ_HANG_TIMEOUT_S", 0.8)

    def list_capture_threads():
        return [thread for thread in threading.enumerate() if thread.name == "rtfuse-thermal"]

    thermal, unblock = ScriptedCamera(100), threading.Event()
    with run_pipeline(thermal) as (loop, _, _):
        wait_for_frame(loop)
        thermal.fault = unblock
        wait_for_frame(loop, "NO SIGNAL: thermal")
        wait_for_frame(loop)
        thermal.fault = unblock
        wait_until(lambda: thermal.fault is None)
    assert len(list_capture_threads()) >= 2
    unblock.set()
    wait_until(lambda: not list_capture_threads())


def test_output_continues_with_a_notice_when_every_camera_is_lost():
    thermal = ScriptedCamera(100)
    with run_pipeline(thermal) as (loop, cameras, _):
        wait_for_frame(loop)
        thermal.fault = cameras.workers["visible"].spec.make_source().fault = "silent"
        frame = wait_for_frame(loop, "NO SIGNAL: thermal, visible")
        assert frame.pixels.shape == (120, 160, 3) and not frame.pixels[40:].any()
        assert (frame.geometry, frame.celsius) == (None, None)


def test_frozen_camera_is_marked_and_raises_an_alarm():
    thermal = ScriptedCamera(100, "frozen")
    with run_pipeline(thermal) as (loop, _, health):
        wait_for_frame(loop, "FROZEN: thermal")
        wait_until(lambda: list(health.alarms) == ["thermal"])
        thermal.fault = None
        wait_for_frame(loop)


def test_incomplete_and_lost_frames_are_counted_by_reason():
    thermal = ScriptedCamera(100)
    with run_pipeline(thermal) as (loop, _, health):
        wait_for_frame(loop)
        thermal.fault = FrameDropped("incomplete")
        wait_until(lambda: health.dropped.get("thermal.incomplete") == 1)
        skipped_sequence = next(thermal.sequence)
        wait_until(lambda: wait_for_frame(loop).sources.frames["thermal"].raw.sequence > skipped_sequence)
        lost_count = health.dropped.get("thermal.lost", 0)
        for _ in range(3):
            next(thermal.sequence)
        wait_until(lambda: health.dropped.get("thermal.lost", 0) == lost_count + 3)


def test_frames_that_no_longer_match_the_calibration_are_tiled():
    thermal = ScriptedCamera(100)
    with run_pipeline(thermal) as (loop, _, health):
        wait_for_frame(loop)
        thermal.size = (100, 100)
        frame = wait_for_frame(loop, "NOT REGISTERED")
        assert (frame.pixels[60, 40, 0], frame.pixels[60, 120, 0]) == (200, 100)
        assert "100x100" in health.alarms["calibration"]
        thermal.size = (160, 120)
        wait_for_frame(loop)


def test_camera_that_starts_at_another_size_than_its_calibration_joins_later():
    thermal = ScriptedCamera(100)
    thermal.size = (100, 100)
    with run_pipeline(thermal) as (loop, _, health):
        wait_until(lambda: "100x100" in health.alarms.get("calibration", ""))
        thermal.size = (160, 120)
        assert wait_for_frame(loop).pixels[60, 80] == 150


def test_invalid_camera_settings_fail_at_start():
    thermal = ScriptedCamera(0, InputError("no such format"))
    with pytest.raises(InputError, match="no such format"), run_pipeline(thermal):
        pass


def test_capture_thread_exception_reaches_the_iterator():
    thermal = ScriptedCamera(100)
    with run_pipeline(thermal) as (loop, _, _), pytest.raises(ZeroDivisionError):
        for _ in loop:
            thermal.fault = ZeroDivisionError()


def test_rig_file_overrides_the_stream_info_and_shifts_timestamps(monkeypatch):
    thermal, captured_ns_by_sequence = ScriptedCamera(100), {}
    read_frame = thermal.read

    def read_and_record(timeout_s):
        frame = read_frame(timeout_s)
        captured_ns_by_sequence[frame.sequence] = frame.captured_ns
        return frame

    monkeypatch.setattr(thermal, "read", read_and_record)
    with run_pipeline(thermal, BaseCameraConfig(latency_ms=300, kelvin_per_count=0.01)) as (loop, _, _):
        frame = wait_for_frame(loop).sources.frames["thermal"].raw
    assert frame.stream.kelvin_per_count == 0.01
    assert frame.captured_ns == captured_ns_by_sequence[frame.sequence] - 300_000_000
