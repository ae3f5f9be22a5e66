import re
from pathlib import Path
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest

from rtfuse.calibration.board import Board
from rtfuse.calibration.bundle_adjustment import BundleAdjustment
from rtfuse.calibration.from_board import BoardCalibrator, compute_held_out_errors_px
from rtfuse.errors import RegistrationError
from rtfuse.formats.calibration import CalibratedCamera, Lens, Stereo
from rtfuse.registration.mapping import CameraMapping, make_point_grid, measure_distance_px
from tests.support.alignment import make_preprocessed_frame
from tests.support.boards import BOARD, generate_poses, project_board, render_board

REFERENCE_LENS = Lens(focal_px=(600, 600), centre_px=(322, 236), distortion=(-0.1, 0, 0, 0, 0))
LENS = Lens(focal_px=(170, 170), centre_px=(78, 61), distortion=(-0.3, 0.05, 0, 0, 0))


@pytest.mark.parametrize("pattern", ["chessboard", "circles", "staggered-circles"])
@pytest.mark.parametrize("appearance", ["plain", "inverted", "weak", "false colour"])
def test_board_points_are_detected_with_subpixel_accuracy(pattern, appearance):
    board = Board(pattern, 4, 7 if pattern == "staggered-circles" else 6, 0.055)
    pose = np.array([0.3, -0.25, 0.1, 0.02, 0, 0.75])
    image = render_board(board, LENS, (160, 120), pose)
    noise = np.random.default_rng(0).normal(0, 1, image.shape)
    pixels = {
        "plain": image,
        "inverted": ~image,
        "weak": (7000 + image / 12 + 0.8 * np.arange(160) + noise + 900 * (np.arange(160) < 5)).astype(
            np.uint16
        ),
        "false colour": cv2.applyColorMap(image, cv2.COLORMAP_JET),
    }[appearance]
    image_points, expected = board.detect_points(pixels), project_board(board, LENS, pose)
    assert (
        min(
            np.linalg.norm(image_points[order] - expected, axis=-1).mean()
            for order in board.list_symmetric_orderings()
        )
        < 0.2
    )


@pytest.mark.parametrize(("roll", "mirrored"), [(0.02, False), (1.6, False), (3.1, False), (0, True)])
def test_lenses_and_pose_are_recovered_for_any_point_ordering(roll, mirrored):
    rng, lens = np.random.default_rng(1), LENS.model_copy(update={"mirrored": mirrored})
    expected = Stereo(
        view_lens=REFERENCE_LENS,
        lens=lens,
        rotation_rad=(0.01, -0.02, roll),
        translation_m=(0.05, -0.01, 0),
        distance_m=1,
    )
    image_points = []
    for pose in generate_poses(12):
        camera_pose = cv2.composeRT(
            pose[:3], pose[3:], np.array(expected.rotation_rad), np.array(expected.translation_m)
        )[:2]
        projections = (
            project_board(BOARD, REFERENCE_LENS, pose),
            project_board(BOARD, lens, np.concatenate(camera_pose).ravel()),
        )
        image_points.append(
            [
                points[rng.choice(BOARD.list_symmetric_orderings())] + rng.normal(0, 0.05, points.shape)
                for points in projections
            ]
        )
    image_points[4][1] += (2.5, 0)  # the board moved between the exposures
    bundle = BundleAdjustment.from_observations(
        BOARD, (640, 480), (160, 120), np.array(image_points)
    ).optimize_parameters(100)
    actual = bundle.to_stereo()
    assert actual.lens.mirrored == mirrored
    assert actual.lens.distortion[0] == pytest.approx(-0.3, abs=0.05)
    assert actual.translation_m == pytest.approx(expected.translation_m, abs=0.01)
    for distance_m in (0.7, 20):
        pair = [
            CameraMapping.from_calibration(
                CalibratedCamera(size=(160, 120), stereo=stereo), (640, 480)
            ).with_distance(distance_m)
            for stereo in (expected, actual)
        ]
        assert (
            measure_distance_px(*pair, make_point_grid((320, 320)) + np.array([160, 80]))
            / pair[0].compute_magnification()
            < 0.3
        )
    errors_px = compute_held_out_errors_px(bundle)
    assert errors_px.pop(4) == pytest.approx(2.5, abs=0.2)
    assert max(errors_px) < 0.3


def test_video_view_is_stored_only_when_stationary_and_in_a_new_position():
    calibrator, (first, second) = BoardCalibrator(BOARD, "thermal", "visible"), generate_poses(2)

    def add_view(pose, name="view"):
        pair = (
            make_preprocessed_frame(render_board(BOARD, LENS, (160, 120), pose)),
            make_preprocessed_frame(render_board(BOARD, REFERENCE_LENS, (640, 480), pose)),
        )
        return calibrator.add_view(name, pair, is_video=True)

    assert add_view(first) == "hold the board still"
    assert add_view(first, "first") is None
    assert add_view(first).startswith("move the board to the ")
    assert add_view(second) == "hold the board still"
    assert (
        add_view(second + np.array([0, 0, 0, 0.6, 0, 0])) == "the thermal camera does not see the whole board"
    )
    assert list(calibrator.observations) == ["first"]
    with pytest.raises(RegistrationError, match="in 1 views, and 5 are needed"):
        calibrator.fit_calibration()


@pytest.mark.parametrize("name", ["chessboard-a4", "chessboard-a3", "circles-a4"])
def test_printable_board_matches_its_caption(name):
    page = ElementTree.parse(Path(__file__).parents[2] / "calib" / f"{name}.svg").getroot()
    *shapes, caption = page
    paper = np.full([2 * int(side) for side in page.get("viewBox").split()[:1:-1]], 255, np.uint8)
    for shape in shapes:
        attributes = {key: round(2 * float(value)) for key, value in shape.attrib.items()}
        if "r" in attributes:
            cv2.circle(paper, (attributes["cx"], attributes["cy"]), attributes["r"], 0, -1)
        else:
            paper[
                attributes["y"] : attributes["y"] + attributes["height"],
                attributes["x"] : attributes["x"] + attributes["width"],
            ] = 0
    pattern, *numbers = re.search(
        r"--pattern (\S+) --grid (\d+)x(\d+) --spacing-mm (\d+)", caption.text
    ).groups()
    columns, rows, spacing_mm = map(int, numbers)
    image_points = Board(pattern, columns, rows, spacing_mm / 1000).detect_points(paper)
    assert np.linalg.norm(image_points[1] - image_points[0]) / 2 == pytest.approx(spacing_mm, abs=0.1)
