import signal
import subprocess
import sys
from fractions import Fraction

import cv2
import numpy as np
import pytest
from typer.testing import CliRunner

import rtfuse
from rtfuse.cli import app
from rtfuse.drivers.simulated.scene import SimulatedScene
from rtfuse.encode.video_file import write_video
from rtfuse.formats.calibration import Calibration, save_calibration
from rtfuse.formats.images import read_image, write_image
from rtfuse.formats.video import VideoReader
from rtfuse.imaging.gain import ThermalGain
from tests.support.waiting import wait_until

SIZE = (161, 129)
IMAGE_OPTIONS = "--thermal", "ir/IR1.png", "--visible", "vis/VIS1.png"
DIRECTORY_OPTIONS = "--thermal", "ir", "--visible", "vis"


def run_fuse(*arguments):
    """Run the command in this process, which is faster and propagates exceptions."""
    result = CliRunner().invoke(app, ["fuse", *arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output


@pytest.fixture(autouse=True)
def pairs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    thermal, visible = SimulatedScene("thermal", SIZE), SimulatedScene("visible", SIZE)
    pairs_by_number = {
        number: {"thermal": thermal.render(number), "visible": visible.render(number)}
        for number in (1, 2, 10)
    }
    for number, pair in pairs_by_number.items():
        write_image(tmp_path / f"ir/IR{number}.png", pair["thermal"])
        write_image(tmp_path / f"vis/VIS{number}.png", pair["visible"])
    return pairs_by_number


def test_images_and_directories_match_the_python_api(tmp_path, pairs):
    run_fuse(*IMAGE_OPTIONS, "-o", "one é.png", "--method", "pyramid")
    assert np.array_equal(read_image(tmp_path / "one é.png"), rtfuse.fuse(**pairs[1], method="pyramid"))
    run_fuse(*DIRECTORY_OPTIONS, "-o", "out")
    for number, pair in pairs.items():
        assert np.array_equal(read_image(tmp_path / f"out/IR{number}.png"), rtfuse.fuse(**pair))


def test_polarization_is_read_as_a_mosaic_or_as_images(tmp_path):
    raw = SimulatedScene("polar", (320, 256)).render(1)
    write_image(tmp_path / "raw.png", raw)
    write_image(tmp_path / "16_bit.png", raw.astype(np.uint16) << 4)
    run_fuse("--polar", "raw.png", "-o", "a.png")
    run_fuse("--polar", "16_bit.png", "-o", "b.png")
    assert read_image(tmp_path / "a.png").shape == (128, 160)
    assert cv2.absdiff(read_image(tmp_path / "a.png"), read_image(tmp_path / "b.png")).mean() < 2

    s0, dolp = raw[::2, ::2], raw[::-2, ::2] // 4
    write_image(tmp_path / "s0.png", s0)
    write_image(tmp_path / "dolp.png", dolp)
    run_fuse("--s0", "s0.png", "--dolp", "dolp.png", "-o", "c.png")
    assert np.array_equal(read_image(tmp_path / "c.png"), rtfuse.fuse(s0=s0, dolp=dolp))


def write_videos(directory, pair, frame_count):
    for name, image in (("ir.mp4", ThermalGain().apply(pair["thermal"])), ("vis.mp4", pair["visible"])):
        with write_video(directory / name, Fraction(30000, 1001)) as video:
            for index in range(frame_count):
                video.write(np.roll(image, index, axis=1))
    return "--thermal", "ir.mp4", "--visible", "vis.mp4"


def test_video_keeps_every_frame_and_its_rate(tmp_path, pairs):
    videos = write_videos(tmp_path, pairs[1], 20)
    run_fuse(*videos, "-o", "out.mp4")
    run_fuse(*videos, "-o", "frames")
    result = VideoReader(tmp_path / "out.mp4")
    assert (result.rate_hz, len(list(result))) == (Fraction(30000, 1001), 20)
    assert cv2.absdiff(list(result)[19][1], read_image(tmp_path / "frames/000019.png")).mean() < 5


def test_an_interrupted_video_is_playable(tmp_path, pairs):
    command = [
        sys.executable,
        "-m",
        "rtfuse",
        "fuse",
        *write_videos(tmp_path, pairs[1], 3000),
        "-o",
        "out.mp4",
    ]
    with subprocess.Popen(command) as process:
        wait_until(lambda: any(path.stat().st_size for path in tmp_path.glob(".out.*")), 120)
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 130
    assert 0 < len(list(VideoReader(tmp_path / "out.mp4"))) < 3000


def test_batch_skips_a_corrupt_file_and_a_rerun_resumes(tmp_path, pairs, cli):
    (tmp_path / "ir/IR2.png").write_bytes(b"truncated")
    assert "IR2.png is corrupt" in cli("fuse", *DIRECTORY_OPTIONS, "-o", "out", status=2).stderr
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["IR1.png", "IR10.png"]
    write_image(tmp_path / "ir/IR2.png", pairs[2]["thermal"])
    assert (
        "wrote 1 image(s) to out; skipped 2 existing" in cli("fuse", *DIRECTORY_OPTIONS, "-o", "out").stderr
    )


def test_a_stored_homography_is_applied(tmp_path):
    spot = np.zeros((50, 60), np.uint8)
    spot[20, 30] = 255
    write_image(tmp_path / "t.png", cv2.GaussianBlur(spot, (5, 5), 0))
    write_image(tmp_path / "v.png", np.zeros((100, 120), np.uint8))
    visible_from_thermal = np.array([[2, 0, 7], [0, 2, -3], [0, 0, 1.0]])
    sizes = {"thermal": (60, 50), "visible": (120, 100)}
    save_calibration(
        tmp_path / "c.json", Calibration.from_homographies(sizes, {"thermal": visible_from_thermal})
    )
    run_fuse(
        "--thermal",
        "t.png",
        "--visible",
        "v.png",
        "--calibration",
        "c.json",
        "--method",
        "blend",
        "-o",
        "f.png",
    )
    assert cv2.minMaxLoc(read_image(tmp_path / "f.png"))[3] == (67, 37)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ((*IMAGE_OPTIONS, "-o", "vis/VIS2.png"), "already exists"),
        ((*IMAGE_OPTIONS, "-o", "vis/VIS1.png", "--overwrite"), "would replace"),
        ((*IMAGE_OPTIONS, "-o", "ir", "--overwrite"), "would replace"),
        ((*DIRECTORY_OPTIONS, "-o", "vis/../ir", "--overwrite"), "would replace"),
        ((*DIRECTORY_OPTIONS, "-o", "out.png"), "is one image"),
        ((*IMAGE_OPTIONS, "-o", "out.gif"), "cannot write out.gif; name a directory"),
        (("--thermal", "ir", "-o", "out"), "nothing to fuse"),
        (("--thermal", "ir", "--visible", "vis/VIS1.png", "-o", "out"), "different kinds"),
        (("--thermal", "gone", "--visible", "vis", "-o", "out"), "gone does not exist"),
    ],
)
def test_invalid_options_are_rejected_without_writing(tmp_path, arguments, message):
    contents_before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    with pytest.raises(rtfuse.InputError, match=message):
        run_fuse(*arguments)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == contents_before


def test_registration_failure_is_one_error_line(tmp_path, cli):
    write_image(tmp_path / "flat.png", np.zeros((90, 70), np.uint8))
    stderr = cli(
        "fuse", "--thermal", "flat.png", "--visible", "vis/VIS1.png", "-o", "out.png", status=2
    ).stderr
    assert "70x90" in stderr and "161x129" in stderr and stderr.count("\n") == 1
