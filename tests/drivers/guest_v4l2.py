"""The V4L2 driver against the kernel's vivid driver. test_v4l2.py runs this file inside a guest."""

import os
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from rtfuse.drivers.host.inventory import find_attached_cameras
from rtfuse.drivers.v4l2 import abi, source
from rtfuse.drivers.v4l2.device import CaptureMode, V4l2Device
from rtfuse.errors import DeviceLost, FrameDropped, InputError
from tests.drivers.contract import CHECKS
from tests.drivers.peers import create_source, read_next_frame
from tests.support.waiting import wait_until

NODE = Path("/dev/video0")
WEBCAM_INPUT, HDMI_INPUT = 0, 3  # the HDMI input has a scaler, so it accepts any core's size
STRIPES, BLACK, RED = 3, 5, 7
NO_TEXT = 2
SMALL_SIZE_WH = (320, 180)
SCALING_CONTROLS = ("enable_capture_scaler", "enable_capture_cropping", "enable_capture_composing")


def set_controls(**values):
    with closing(V4l2Device(NODE)) as device:
        controls = device.list_controls()
        for name, value in values.items():
            device.set_control(controls[name].id, value)


def select_input(index):
    with NODE.open("rb+", buffering=0) as node:
        abi.IoctlRequest(39, abi._make_struct("index"))(node.fileno(), index=index)


@pytest.fixture(autouse=True)
def _default_device_state():
    select_input(WEBCAM_INPUT)
    set_controls(test_pattern=STRIPES, osd_text_mode=NO_TEXT, percentage_of_dropped_buffers=0)
    set_controls(**dict.fromkeys(SCALING_CONTROLS, 1))


def create_camera(role="visible", **keys):
    return create_source(role, **{"kind": "v4l2", "device": NODE, **keys})


def read_raw_rows(fourcc, size_wh):
    with closing(V4l2Device(NODE)) as device:
        device.set_format(CaptureMode(fourcc, size_wh))
        device.start()
        with device.borrow_latest_buffer(20) as buffer:
            return buffer.data.view("<u2").reshape(size_wh[::-1]).copy()


@pytest.mark.parametrize("check", CHECKS)
def test_contract(check):
    set_controls(osd_text_mode=0)
    check(lambda: create_camera("thermal", size=SMALL_SIZE_WH))


@pytest.mark.parametrize("fourcc", ["BGR3", "YUYV", "UYVY", "NV12", "YU12", "RGB3"])
def test_colour_formats_decode_to_bgr(fourcc):
    with create_camera(
        device=0, size=SMALL_SIZE_WH, pixel_format=fourcc, rate_hz=15, controls={"test_pattern": RED}
    ) as camera:
        frame = read_next_frame(camera)
    assert (frame.stream.rate_hz, frame.pixels.shape) == (15, (180, 320, 3))
    assert np.abs(frame.pixels.astype(int) - [0, 0, 255]).max() < 8


@pytest.mark.parametrize(
    ("keys", "fourcc", "sent_wh", "rows", "kelvin_per_count"),
    [
        ({"profile": "boson"}, "Y16", (640, 512), slice(None), None),
        (
            {"profile": "boson", "telemetry": "top", "size": (320, 256)},
            "Y16",
            (320, 258),
            slice(2, None),
            None,
        ),
        ({"profile": "lepton", "telemetry": "bottom"}, "Y16", (160, 122), slice(120), None),
        ({"profile": "infiray"}, "YUYV", (256, 384), slice(192, None), 1 / 64),
    ],
)
def test_each_profile_delivers_exactly_its_image_rows(keys, fourcc, sent_wh, rows, kelvin_per_count):
    select_input(HDMI_INPUT)
    with create_camera("thermal", **keys, controls={"test_pattern": RED}) as camera:
        set_controls(test_pattern=STRIPES)  # or every frame would be a repeat
        frame = read_next_frame(camera)
    assert np.array_equal(frame.pixels, read_raw_rows(fourcc, sent_wh)[rows])
    assert len(np.unique(frame.pixels)) > 3
    assert (frame.stream.bit_depth, frame.stream.kelvin_per_count) == (16, kelvin_per_count)


def test_frozen_core_delivers_no_frames_until_the_image_changes():
    select_input(HDMI_INPUT)
    with create_camera("thermal", profile="lepton") as camera:
        assert camera.read(0.5) is None
        set_controls(osd_text_mode=0)
        assert read_next_frame(camera)


def test_silent_format_fallback_is_an_error():
    select_input(HDMI_INPUT)
    set_controls(**dict.fromkeys(SCALING_CONTROLS, 0))
    with (
        pytest.raises(InputError, match="fell back from Y16 640x512"),
        create_camera("thermal", profile="boson"),
    ):
        pass


@pytest.mark.parametrize(
    ("keys", "error", "message"),
    [
        ({"device": "/dev/video1"}, DeviceLost, "gives no video"),
        ({"size": (321, 180)}, InputError, "one of 320x180, 640x360"),
        ({"rate_hz": 500}, InputError, "runs at .* Hz in this mode, not 500"),
        ({"controls": {"brightnes": 1}}, InputError, "no control brightnes; use .*brightness"),
        ({"controls": {"brightness": 999}}, InputError, "from 0 to 255"),
        (
            {"pixel_format": "Y10", "controls": {"test_pattern": BLACK}},
            DeviceLost,
            "8-bit values as 16-bit data",
        ),
        ({"controls": {"percentage_of_dropped_buffers": 100}}, DeviceLost, "open but silent"),
    ],
)
def test_faults_give_specific_errors(monkeypatch, keys, error, message):
    monkeypatch.setattr(source, "FIRST_FRAME_TIMEOUT_S", 2)
    with pytest.raises(error, match=message), create_camera("thermal", **{"size": SMALL_SIZE_WH, **keys}):
        pass


def test_busy_or_forbidden_device_gives_a_specific_error():
    with (
        create_camera(size=SMALL_SIZE_WH),
        pytest.raises(DeviceLost, match="another program"),
        create_camera(size=SMALL_SIZE_WH),
    ):
        pass
    forbidden = create_camera()
    os.seteuid(65534)
    try:
        with pytest.raises(DeviceLost, match="usermod -aG video"), forbidden:
            pass
    finally:
        os.seteuid(0)


def test_a_corrupt_buffer_is_dropped():
    with create_camera(size=SMALL_SIZE_WH, rate_hz=5) as camera:
        with pytest.raises(FrameDropped, match="incomplete"):
            wait_until(lambda: set_controls(inject_v4l2_buf_flag_error=0) or (camera.read(1) and False))
        assert read_next_frame(camera)


def test_device_is_listed_by_persistent_path_and_reopens_after_unplugging():
    link = Path("/dev/v4l/by-id/usb-vivid-video-index0")
    link.parent.mkdir(parents=True)
    link.symlink_to("../../video0")
    (attached,) = find_attached_cameras()
    assert (attached.model, attached.keys["device"]) == ("vivid", str(link))
    with (
        pytest.raises(DeviceLost, match="unplugged"),
        create_camera(**attached.keys, size=SMALL_SIZE_WH) as camera,
    ):
        set_controls(disconnect=0)
        wait_until(lambda: camera.read(0.1) and False)
    with create_camera(
        **attached.keys, size=SMALL_SIZE_WH
    ) as camera:  # vivid plugs itself in again once it is closed
        assert read_next_frame(camera)
