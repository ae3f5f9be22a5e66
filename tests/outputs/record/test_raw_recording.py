import csv
import json
from dataclasses import replace
from fractions import Fraction
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rtfuse
from rtfuse.config import RigConfig
from rtfuse.config.cameras import PluginCamera
from rtfuse.config.snapshot import create_snapshot, restore_rig
from rtfuse.errors import InputError
from rtfuse.formats.calibration import Calibration, load_calibration, save_calibration
from rtfuse.formats.images import read_image, write_image
from rtfuse.formats.recording.reader import find_takes
from rtfuse.formats.video import VideoReader
from rtfuse.frame import Frame, FrameSet, PreprocessedFrame, StreamInfo
from rtfuse.schema import validate_model
from tests.support.outputs import open_recorder, wait_until_idle
from tests.support.rigs import SMALL_CAMERAS, write_rig

RNG = np.random.default_rng(0)
STREAMS = {
    "thermal": StreamInfo(
        (5, 3), "mono", 14, Fraction(87, 10), kelvin_per_count=0.01, settings={"gain": "high"}
    ),
    "visible": StreamInfo((7, 4), "bgr", 8, Fraction(30000, 1001), camera_id="Cämera 7"),
    "polar": StreamInfo((4, 2), "polar_angles", 12, Fraction(24), layout=((0, 45), (135, 90))),
}
SHAPES = {"thermal": ((3, 5), np.uint16), "visible": ((4, 7, 3), np.uint8), "polar": ((2, 4, 4), np.uint16)}


def make_frame(role, step):
    shape, dtype = SHAPES[role]
    pixels = RNG.integers(0, np.iinfo(dtype).max, shape, dtype)[:, ::-1]
    return Frame(pixels, STREAMS[role], step, 10**12 + step * 10**8, 2**63 + step)


def record_sequence(recorder):
    """Record twelve steps, with every fifth unfused. Thermal has a lower rate, and is lost near the end."""
    frames, sets, latest = [], [], {}
    for step in range(12):
        for role in ("thermal", "polar", "visible")[step % 3 > 0 or step > 6 :]:
            latest[role] = make_frame(role, step)
            frames.append((role, latest[role]))
            recorder.raw.write_frame(role, latest[role])
        if step % 5 != 4:
            preprocessed = {role: PreprocessedFrame(frame, frame.pixels) for role, frame in latest.items()}
            sets.append(
                FrameSet(preprocessed, latest["visible"].captured_ns, frozenset(["thermal"] * (step > 9)))
            )
            recorder.raw.write(sets[-1])
    return frames, sets


def get_frame_fields(frame):
    pixels, stream = frame.pixels, frame.stream
    return (
        pixels.tolist(),
        pixels.dtype,
        stream,
        stream.settings,
        frame.sequence,
        frame.captured_ns,
        frame.device_ns,
    )


def assert_same_sets(read_sets, written_sets):
    for actual, expected in zip(read_sets, written_sets, strict=True):
        assert (actual.captured_ns, actual.stale) == (expected.captured_ns, expected.stale)
        assert {role: get_frame_fields(frame) for role, frame in actual.frames.items()} == {
            role: get_frame_fields(preprocessed.raw) for role, preprocessed in expected.frames.items()
        }


@pytest.fixture(scope="module")
def recorded_file(tmp_path_factory):
    directory = tmp_path_factory.mktemp("raw")
    with open_recorder(directory, raw=True) as (recorder, _):
        _, sets = record_sequence(recorder)
    (path,) = directory.iterdir()
    return path, path.read_bytes(), sets


def test_frames_and_sets_round_trip_and_each_segment_is_self_contained(tmp_path):
    with open_recorder(tmp_path, raw=True, segment_s=0.2) as (recorder, _):
        frames, sets = record_sequence(recorder)
    (session,) = find_takes(tmp_path)
    assert len(session.paths) == 6
    assert [(role, get_frame_fields(frame)) for role, frame in session.frames()] == [
        (role, get_frame_fields(frame)) for role, frame in frames
    ]
    assert_same_sets(session.sets(), sets)
    assert_same_sets(find_takes(session.paths[-1])[0].sets(), sets[-2:])


def test_camera_setting_changes_are_recorded_and_each_start_begins_a_session(tmp_path):
    first = make_frame("thermal", 0)
    second = replace(make_frame("thermal", 1), stream=replace(first.stream, settings={"gain": "low"}))
    with open_recorder(tmp_path, raw=True) as (recorder, _):
        for _ in range(2):
            recorder.start()
            recorder.raw.write_frame("thermal", first)
            recorder.raw.write_frame("thermal", second)
            recorder.stop()
            recorder.raw.write_frame("thermal", make_frame("thermal", 2))
    gains = [
        [frame.stream.settings["gain"] for _, frame in session.frames()] for session in find_takes(tmp_path)
    ]
    assert gains == [["high", "low"]] * 2


def test_snapshot_includes_calibration_and_excludes_outputs(tmp_path):
    calibration = Calibration.from_homographies(
        {"thermal": (64, 48), "visible": (64, 48)}, {"thermal": np.eye(3)}
    )
    save_calibration(tmp_path / "my rig.json", calibration)
    sections = {
        "cameras": {role: {"kind": "simulated"} for role in ("thermal", "visible")},
        "fusion": {"calibration": "my rig.json", "method": "blend"},
        "thermal": {"level": 8000},
        "publish": {"url": "rtmp://server/live/stream-key"},
    }
    snapshot = create_snapshot(validate_model(RigConfig, sections, tmp_path / "rig.toml"))
    (tmp_path / "my rig.json").unlink()
    with open_recorder(tmp_path / "out", raw=True) as (recorder, _):
        recorder.raw.write_frame("thermal", make_frame("thermal", 0))
        wait_until_idle(recorder)
        recorder.raw.rig = snapshot
        recorder.raw.write_frame("thermal", make_frame("thermal", 1))
    (session,) = find_takes(tmp_path / "out")
    rig = restore_rig(session.read_rig_snapshot(), tmp_path)
    assert (rig.fusion.method, rig.thermal.level) == ("blend", 8000)
    assert load_calibration(rig.fusion.calibration) == calibration
    assert b"stream-key" not in session.paths[0].read_bytes()


@pytest.mark.parametrize(
    "camera",
    [
        {"kind": "stream", "url": "rtsp://guard:{password}@gate/stream-key"},
        {"kind": "stream", "url": "http://gate/stream-key?pwd={password}"},
        {"kind": "gstreamer", "pipeline": "rtspsrc location=rtsp://guard:{password}@gate/1 ! decodebin"},
        {"kind": "gstreamer", "pipeline": 'rtspsrc password="{password}" key=stream-key ! decodebin'},
    ],
)
def test_snapshot_with_camera_password_can_be_restored(tmp_path, camera):
    cameras = {"thermal": {"kind": "simulated"}, "visible": {**camera, "password_env": "GATE"}}
    snapshot = create_snapshot(validate_model(RigConfig, {"cameras": cameras}, "rig"))
    assert restore_rig(snapshot, tmp_path).cameras["visible"].kind == camera["kind"]
    assert "stream-key" not in json.dumps(snapshot.settings)


def test_snapshot_excludes_plugin_secrets():
    camera = PluginCamera(
        kind="own", password="s3cret", api_key="s3cret", urls=["ws://a:s3cret@b"], lens="wide"
    )
    stored = json.dumps(create_snapshot(RigConfig(cameras={"polar": camera})).settings)
    assert "s3cret" not in stored and "wide" not in stored and "own" in stored


@given(st.floats(0.05, 1), st.sampled_from([b"", bytes(4096)]))
def test_truncated_file_yields_sets_before_truncation(recorded_file, fraction, padding):
    path, content, sets = recorded_file
    truncated = content[: int(len(content) * fraction)]
    path.write_bytes(truncated + padding)
    read_sets = list(find_takes(path)[0].sets())
    assert_same_sets(read_sets, sets[: len(read_sets)])
    assert len(read_sets) >= truncated.count(b'"pair"') - 1


@given(st.floats(0, 1), st.binary(min_size=1, max_size=3))
def test_corrupt_file_is_partly_read_or_rejected(recorded_file, fraction, noise):
    path, content, sets = recorded_file
    offset = int(len(content) * fraction)
    path.write_bytes(content[:offset] + noise + content[offset + len(noise) :])
    try:
        assert len(list(find_takes(path)[0].sets())) <= len(sets)
    except InputError as error:
        assert offset < 200 and "\n" not in str(error)


def test_newer_format_version_is_rejected(recorded_file):
    path, content, _ = recorded_file
    path.write_bytes(content.replace(b'"version":1', b'"version":2', 1))
    with pytest.raises(InputError, match="version 2; upgrade"):
        find_takes(path)


def test_export_writes_live_pairs_losslessly(tmp_path, cli):
    with open_recorder(tmp_path / "rec", raw=True) as (recorder, _):
        _, sets = record_sequence(recorder)
    export_directory = tmp_path / "out"
    cli("replay", tmp_path / "rec", "--export", export_directory, "--every", 3)
    assert sorted(path.stem for path in (export_directory / "thermal").iterdir()) == [
        "000001",
        "000004",
        "000007",
    ]
    expected_pixels = {role: preprocessed.raw.pixels for role, preprocessed in sets[3].frames.items()}
    for subdirectory, pixels in (
        ("thermal", expected_pixels["thermal"]),
        ("visible", expected_pixels["visible"]),
        ("polar/i45", expected_pixels["polar"][..., 1]),
    ):
        assert np.array_equal(read_image(export_directory / subdirectory / "000004.png"), pixels)
    assert len(list(csv.DictReader((export_directory / "pairs.csv").read_text().splitlines()))) == 9
    assert json.loads((export_directory / "take.json").read_text())["cameras"]["polar"]["layout"] == [
        [0, 45],
        [135, 90],
    ]
    assert "not empty" in cli("replay", tmp_path / "rec", "--export", export_directory, status=2).stderr
    assert (
        "1 take"
        in cli("replay", tmp_path / "rec", "--export", export_directory, "--take", 2, status=2).stderr
    )
    assert "no raw recording" in cli("replay", export_directory, status=2).stderr


def test_snapshot_follows_live_settings_and_calibration(tmp_path):
    cameras = {role: SMALL_CAMERAS[role] for role in ("visible", "thermal")}
    rig_file = write_rig(tmp_path, cameras, fusion={"method": "blend"}, record={"dir": "rec", "raw": True})
    with rtfuse.open_rig(rig_file) as rig:
        frames = iter(rig)
        next(frame for frame in frames if not frame.notice)
        rig.settings.change({"fusion": {"method": "pyramid"}, "picture": {"palette": "ironbow"}})
        assert len(list(islice(frames, 5))) == 5
    (session,) = find_takes(tmp_path / "rec")
    config = restore_rig(session.read_rig_snapshot(), tmp_path / "rec")
    assert (config.fusion.method, config.picture.palette) == ("pyramid", "ironbow")
    assert "thermal" in load_calibration(config.fusion.calibration).cameras


def test_replay_reproduces_live_images(tmp_path, cli):
    for index in range(8):
        write_image(
            tmp_path / f"thermal/{index}.png", RNG.integers(7000, 8000 + 500 * index, (48, 64), np.uint16)
        )
        write_image(tmp_path / f"visible/{index}.png", RNG.integers(0, 255, (48, 64, 3), np.uint8))
    sections = {
        "cameras": {
            "thermal": {"kind": "file", "path": "thermal", "rate_hz": 9, "loop": True},
            "visible": {"kind": "file", "path": "visible", "rate_hz": 30, "loop": True},
        },
        "fusion": {"method": "blend"},
        "record": {"dir": "rec", "raw": True, "segment_s": 0.2},
    }
    with rtfuse.open_rig(validate_model(RigConfig, sections, tmp_path / "rig.toml")) as rig:
        live_images = {frame.sequence: frame.pixels for frame, _ in zip(rig, range(20), strict=False)}
    cli("replay", tmp_path / "rec", "-o", tmp_path / "again")
    for sequence, pixels in live_images.items():
        replayed = read_image(tmp_path / f"again/{sequence + 1:06d}.png")
        assert np.array_equal(np.atleast_3d(replayed), np.atleast_3d(pixels))
    cli("replay", tmp_path / "rec", "-o", tmp_path / "other.mp4", "--method", "pyramid")
    frame_count = len(list((tmp_path / "again").iterdir()))
    assert len(list(VideoReader(tmp_path / "other.mp4"))) == frame_count
    assert f"{frame_count} pairs" in cli("replay", tmp_path / "rec").stdout
