from pathlib import Path

import cv2
import numpy as np
import pytest

from rtfuse.formats.calibration import Lens, load_calibration
from rtfuse.registration.mapping import make_similarity_matrix
from tests.support.alignment import make_scene_pair, measure_thermal_error_px, warp_perspective
from tests.support.boards import BOARD, generate_poses, render_board

POINTS = Path(__file__).parents[2] / "calib" / "example.points.csv"
THERMAL_FROM_VISIBLE = make_similarity_matrix(np.zeros(2), (10, -12), 0.05, 0.7)
DIRECTORY_OPTIONS = ("--thermal", "ir", "--visible", "vis")


def write_pairs(directory, pairs):
    for camera_index, name in enumerate(("ir", "vis")):
        (directory / name).mkdir()
        for index, pair in enumerate(pairs):
            cv2.imwrite(str(directory / name / f"{index}.png"), pair[camera_index])


def write_rig(directory, rate_hz):
    cameras = {"thermal": "ir", "visible": "vis"}
    section = '[cameras.{}]\nkind = "file"\npath = "{}"\nloop = true\nrate_hz = {}\n'
    (directory / "rig.toml").write_text(
        "".join(section.format(*camera, rate_hz) for camera in cameras.items())
    )


@pytest.mark.parametrize("inputs", [DIRECTORY_OPTIONS, ("rig.toml", "--seconds", "0.5", "--frames", "2")])
def test_scene_command_recovers_the_warp_and_writes_a_report(cli, tmp_path, inputs):
    thermal, visible = make_scene_pair()
    write_pairs(tmp_path, [(warp_perspective(thermal, THERMAL_FROM_VISIBLE, (320, 240)), visible)])
    write_rig(tmp_path, 10)
    result = cli("calibrate", "scene", *inputs, cwd=tmp_path)
    camera = load_calibration(tmp_path / "rig.calibration.json").cameras["thermal"]
    assert (
        measure_thermal_error_px(
            np.array(camera.view_from_camera), np.linalg.inv(THERMAL_FROM_VISIBLE), (320, 240), (480, 360)
        )
        < 0.3
    )
    assert camera.quality.median_error_px < 0.3
    assert "left out of the fit" in result.stdout
    assert "coverage" in result.stdout
    assert cv2.imread(str(tmp_path / "rig.calibration.report.png")).shape == (720, 1920, 3)
    assert "--overwrite" in cli("calibrate", "scene", *inputs, cwd=tmp_path, status=2).stderr


def test_corrupt_image_is_skipped_unless_no_pair_remains(cli, tmp_path):
    write_pairs(tmp_path, [make_scene_pair()] * 2)
    (tmp_path / "ir/0.png").write_bytes(b"junk")
    assert "0.png is corrupt" in cli("calibrate", "scene", *DIRECTORY_OPTIONS, cwd=tmp_path).stderr
    (tmp_path / "vis/1.png").write_bytes(b"junk")
    (line,) = cli(
        "calibrate", "scene", *DIRECTORY_OPTIONS, "--overwrite", cwd=tmp_path, status=2
    ).stderr.splitlines()
    assert "0.png is corrupt" in line


def test_failed_calibration_writes_no_files(cli, tmp_path):
    write_pairs(tmp_path, [(np.zeros((120, 160), np.uint8), make_scene_pair()[1])])
    assert "too few edges" in cli("calibrate", "scene", *DIRECTORY_OPTIONS, cwd=tmp_path, status=1).stderr
    assert not list(tmp_path.glob("rig.*"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("scene", "--thermal", "ir"), "two cameras are needed"),
        (("scene", "rig.toml", "--thermal", "ir"), "live cameras or files"),
        (("scene", *DIRECTORY_OPTIONS), "one rig at one size"),
        (("board", *DIRECTORY_OPTIONS, "--grid", "46", "--spacing-mm", "20"), "as in 4x6"),
    ],
)
def test_invalid_input_gives_a_one_line_error(cli, tmp_path, arguments, message):
    write_pairs(
        tmp_path, [(np.zeros((camera_index, camera_index), np.uint8),) * 2 for camera_index in (64, 80)]
    )
    (line,) = cli("calibrate", *arguments, cwd=tmp_path, status=2).stderr.splitlines()
    assert message in line


def test_points_command_reads_the_example_file(cli, tmp_path):
    write_pairs(tmp_path, [(np.zeros((512, 640), np.uint8), np.zeros((1024, 1280), np.uint8))])
    assert (
        "scaled by 1.84"
        in cli("calibrate", "points", POINTS, *DIRECTORY_OPTIONS, "-o", "out.json", cwd=tmp_path).stdout
    )
    assert load_calibration(tmp_path / "out.json").cameras["thermal"].quality.samples == 6


def test_board_command_calibrates_real_images(cli, data, tmp_path):
    directory, board = data / "calib" / "lepton_zed", ("--grid", "4x6", "--spacing-mm", "55")
    result = cli("calibrate", "board", *DIRECTORY_OPTIONS, *board, "-o", tmp_path / "out.json", cwd=directory)
    camera = load_calibration(tmp_path / "out.json").cameras["thermal"]
    assert camera.quality.samples == 20
    assert camera.quality.median_error_px < 0.55
    assert "views that do not fit: 20251006_103853" in result.stdout


@pytest.mark.slow
def test_board_command_guides_and_calibrates_a_live_rig(cli, tmp_path):
    lenses = {
        (160, 120): Lens(focal_px=(170, 170), centre_px=(80, 60)),
        (640, 480): Lens(focal_px=(600, 600), centre_px=(320, 240)),
    }
    camera_offset = np.array([0, 0, 0, 0.04, 0, 0])
    pairs = [
        [
            render_board(BOARD, lens, size, pose + camera_offset * (size[0] == 160))
            for size, lens in lenses.items()
        ]
        for pose in generate_poses(8)
    ]
    write_pairs(tmp_path, [pair for pair in pairs for _ in range(15)])
    write_rig(tmp_path, 10)
    result = cli(
        "calibrate", "board", "rig.toml", "--grid", "4x6", "--spacing-mm", "55", "--views", "6", cwd=tmp_path
    )
    assert "1 of 6 views: move the board" in result.stderr
    stereo = load_calibration(tmp_path / "rig.calibration.json").cameras["thermal"].stereo
    assert stereo.translation_m == pytest.approx((0.04, 0, 0), abs=0.01)
