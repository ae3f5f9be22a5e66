import numpy as np
import pytest

from rtfuse.calibration.from_points import calibrate_from_points
from rtfuse.errors import InputError, RegistrationError
from rtfuse.formats.points import PointCorrespondence
from rtfuse.registration.mapping import apply_homography
from tests.support.alignment import make_preprocessed_frame, measure_thermal_error_px

SIZES = (320, 240), (800, 600)
PERSPECTIVE = np.array([[2.1, 0.1, 30], [-0.05, 2.0, 50], [2e-4, 1e-4, 1]])
MIRRORED = np.array([[-2, 0, 700], [0, 2, 40], [0, 0, 1.0]])


def calibrate_points(thermal, visible):
    correspondences = [
        PointCorrespondence(line, {"thermal": tuple(a), "visible": tuple(b)})
        for line, (a, b) in enumerate(zip(thermal, visible, strict=True), 2)
    ]
    example = tuple(make_preprocessed_frame(np.zeros(size[::-1], np.uint8)) for size in SIZES)
    return calibrate_from_points(correspondences, ("thermal", "visible"), example)


def generate_points(count):
    return np.random.default_rng(count).uniform(10, (310, 230), (count, 2))


@pytest.mark.parametrize(("expected", "count"), [(PERSPECTIVE, 14), (MIRRORED, 4)])
def test_rounded_points_recover_the_homography(expected, count):
    result = calibrate_points(
        generate_points(count).round(), apply_homography(expected, generate_points(count)).round()
    )
    assert measure_thermal_error_px(result.mapping.compute_homography(), expected, *SIZES) < 0.6


def test_outliers_are_reported_and_excluded():
    visible = apply_homography(PERSPECTIVE, generate_points(12))
    visible[[3, 8]] += [(60, 0), (0, -25)]
    result = calibrate_points(generate_points(12), visible)
    assert result.to_calibrated_camera().quality.misfits == ("line 5", "line 10")
    assert measure_thermal_error_px(result.mapping.compute_homography(), PERSPECTIVE, *SIZES) < 0.01


@pytest.mark.parametrize(
    ("thermal", "visible", "error", "message"),
    [
        (generate_points(3), generate_points(3), InputError, "4 are needed"),
        (generate_points(5)[:, [1, 1]], generate_points(5), InputError, "on one line"),
        (generate_points(5) * 2, generate_points(5), InputError, "outside the 320x240 thermal image"),
        (generate_points(8), generate_points(9)[1:], RegistrationError, "disagree"),
    ],
)
def test_degenerate_points_are_rejected(thermal, visible, error, message):
    with pytest.raises(error, match=message):
        calibrate_points(thermal, visible)
