import cv2
import numpy as np
import pytest
import tomlkit

from rtfuse.drivers import gstreamer
from rtfuse.errors import DeviceLost, EndOfStream, FrameDropped, InputError
from tests.drivers.peers import RTSP_URL, RtspCamera, create_source, read_next_frame
from tests.support.requirements import require_program
from tests.support.waiting import wait_until

RED_SOURCE = "videotestsrc is-live=true pattern=red"


def create_pipeline_source(text, role="visible", **keys):
    require_program("gst-launch-1.0")
    return create_source(role, kind="gstreamer", pipeline=text, **keys)


@pytest.mark.parametrize(
    "suffix", ["", " ! appsink", " ! videoconvert ! video/x-raw,format=BGR ! appsink drop=1\n"]
)
def test_opencv_style_pipeline_works_at_a_padded_width(suffix):
    with create_pipeline_source(
        f"{RED_SOURCE} ! video/x-raw,format=BGRx,width=161,height=90,framerate=50/1{suffix}"
    ) as camera:
        frame = read_next_frame(camera)
    assert (frame.pixels.shape, frame.stream.rate_hz) == ((90, 161, 3), 50)
    assert (frame.pixels == [0, 0, 255]).all()


@pytest.mark.parametrize("order", ["le", "be"])
def test_16_bit_frames_arrive_bit_exact_with_their_timestamps(tmp_path, order):
    counts = np.random.default_rng(0).integers(65536, size=(24, 32))
    np.tile(counts, (200, 1)).astype("<u2" if order == "le" else ">u2").tofile(tmp_path / "raw")
    parser_element = f"rawvideoparse format=gray16-{order} width=32 height=24 framerate=20/1"
    with create_pipeline_source(f"filesrc location={tmp_path}/raw ! {parser_element}", "thermal") as camera:
        first, second = read_next_frame(camera), read_next_frame(camera)
    assert np.array_equal(first.pixels, counts)
    assert second.device_ns - first.device_ns >= 50_000_000
    assert first.stream.bit_depth == 16


@pytest.mark.parametrize(("live", "error"), [("false", EndOfStream), ("true", DeviceLost)])
def test_end_of_stream_is_device_loss_only_for_a_live_pipeline(live, error):
    with (
        pytest.raises(error, match="ended"),
        create_pipeline_source(f"videotestsrc is-live={live} num-buffers=3") as camera,
    ):
        wait_until(lambda: camera.read(0.1) and False)


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("nvnothing ! queue", InputError, 'no element "nvnothing"'),
        ("videotestsrc ! autovideosink", InputError, "without a sink"),
        ("v4l2src device=/dev/no-camera", DeviceLost, "no-camera"),
        (f"{RED_SOURCE} ! identity error-after=3", DeviceLost, "failed"),
        (f"{RED_SOURCE} ! valve drop=true", DeviceLost, "open but silent"),
    ],
)
def test_faults_give_distinct_errors(monkeypatch, text, error, message):
    monkeypatch.setattr(gstreamer, "FIRST_FRAME_TIMEOUT_S", 0.2 if "valve" in text else 15)
    with pytest.raises(error, match=message), create_pipeline_source(text) as camera:
        wait_until(lambda: camera.read(0.1) and False)


@pytest.mark.parametrize(
    ("decoder", "cut_bytes", "expected_drop"),
    [("jpegdec", 5000, True), ("decodebin", 5000, True), ("jpegdec", 2, False)],
)
def test_truncated_jpegs_are_dropped_but_a_missing_end_marker_is_not(
    tmp_path, decoder, cut_bytes, expected_drop
):
    jpeg = cv2.imencode(".jpg", np.random.default_rng(0).integers(0, 256, (96, 128), np.uint8))[1].tobytes()
    (tmp_path / "0.jpg").write_bytes(jpeg)
    (tmp_path / "1.jpg").write_bytes(jpeg[:-cut_bytes])
    source = f"multifilesrc location={tmp_path}/%d.jpg loop=true caps=image/jpeg,parsed=true,framerate=100/1"
    is_whole, drop_count = [], 0
    with create_pipeline_source(f"{source} ! {decoder}") as camera:
        while len(is_whole) < 20:
            try:
                is_whole.append(wait_until(lambda: camera.read(0.2)).pixels[-8:].std() > 10)
            except FrameDropped:
                drop_count += 1
    assert all(is_whole[10:]) and bool(drop_count) == expected_drop


def test_a_password_works_in_a_url_and_as_a_property(network, cli, tmp_path, clips, password):
    """Uses a child process, since GStreamer's pooled threads may predate the network namespace."""
    sources = {
        "visible": f"location={RTSP_URL}",
        "thermal": "location=rtsp://127.0.0.1:8554/camera user-id=viewer user-pw={password}",
    }
    decoder_elements = "latency=0 ! rtph264depay ! avdec_h264"
    cameras = {
        role: {"kind": "gstreamer", "pipeline": f"rtspsrc {source} {decoder_elements}", **password}
        for role, source in sources.items()
    }
    (tmp_path / "rig.toml").write_text(tomlkit.dumps({"cameras": cameras}))
    with RtspCamera(tmp_path, clips["h264"]):
        assert cli("doctor", tmp_path / "rig.toml").stdout.count("gstreamer: 320x240") == 2


@pytest.mark.parametrize("device", ["/dev/{password}", "{password}"])
def test_password_is_escaped_and_masked_in_errors(monkeypatch, device):
    monkeypatch.setenv("SECRET", 'a" ! fakesink \\')
    source = create_pipeline_source(f"v4l2src device={device}", password_env="SECRET")
    with pytest.raises(DeviceLost, match=r"device '(/dev/)?\*\*\*'"), source:
        pass
