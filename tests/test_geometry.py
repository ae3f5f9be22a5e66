"""`frame.geometry` and `frame.celsius`, as a program uses them."""

import pickle

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rtfuse
from rtfuse.formats.calibration import Calibration
from rtfuse.geometry import get_centre
from rtfuse.registration.mapping import apply_homography, make_similarity_matrix

THERMAL_SIZE, OUTPUT_SIZE = (60, 50), (200, 160)
OUTPUT_FROM_THERMAL = np.array([[2, 0, 30.5], [0, 2, 20.5], [0, 0, 1]])
HOT_X, HOT_Y = 40, 10


def process_hot_pixel(matrix=OUTPUT_FROM_THERMAL, kelvin_per_count=0.01):
    """Fuse a scene at 20 °C with one thermal pixel at 80 °C."""
    thermal = np.full(THERMAL_SIZE[::-1], 29315, np.uint16)
    thermal[HOT_Y, HOT_X] = 35315
    calibration = Calibration.from_homographies(
        {"thermal": THERMAL_SIZE, "visible": OUTPUT_SIZE}, {"thermal": matrix}
    )
    with rtfuse.Fuser("blend", calibration=calibration, kelvin_per_count=kelvin_per_count) as fuser:
        frame = fuser.process_frame(thermal=thermal, visible=np.zeros(OUTPUT_SIZE[::-1], np.uint8))
    thermal[:] = 0  # the frame must not depend on the caller's array
    return frame


def test_celsius_keeps_the_peak_and_is_nan_outside_the_coverage():
    celsius = process_hot_pixel().celsius
    expected = np.full(OUTPUT_SIZE[::-1], np.nan, np.float32)
    expected[20:120, 30:150] = 20
    expected[40:42, 110:112] = 80
    assert celsius.dtype == np.float32 and not celsius.flags.writeable
    np.testing.assert_allclose(celsius, expected, atol=1e-4)


def test_celsius_is_none_without_a_temperature_scale():
    assert process_hot_pixel(kelvin_per_count=None).celsius is None


@pytest.mark.parametrize(
    "output_box, thermal_box",
    [
        ((110, 40, 112, 42), (40, 10, 41, 11)),
        ((109, 39, 113, 43), (39, 9, 42, 12)),
        ((0, 0, 200, 160), (0, 0, 60, 50)),
        ((0, 0, 30, 160), None),
    ],
)
def test_output_box_maps_to_the_thermal_pixels_under_it(output_box, thermal_box):
    assert process_hot_pixel().geometry.box_to_camera("thermal", output_box) == thermal_box


def test_reference_camera_maps_to_itself():
    geometry = process_hot_pixel().geometry
    assert (geometry.reference, geometry.size_wh, dict(geometry.intrinsics)) == ("visible", OUTPUT_SIZE, {})
    assert geometry.box_to_output("visible", (3, 4, 10, 20)) == (3, 4, 10, 20)
    assert geometry.to_camera("visible", (5, 6)) == pytest.approx((5, 6))
    assert geometry.compute_coverage("visible").all()


@given(st.floats(-3.2, 3.2), st.floats(1.5, 3), st.tuples(st.floats(55, 85), st.floats(40, 70)))
def test_points_boxes_coverage_and_celsius_agree(roll_rad, scale, shift):
    matrix = make_similarity_matrix(get_centre(THERMAL_SIZE), shift, roll_rad, scale)
    frame = process_hot_pixel(matrix)
    geometry = frame.geometry
    hot_point = geometry.to_output("thermal", (HOT_X, HOT_Y))
    assert hot_point == pytest.approx(apply_homography(matrix, np.array([HOT_X, HOT_Y])))
    assert geometry.to_camera("thermal", hot_point) == pytest.approx((HOT_X, HOT_Y))
    left, top, right, bottom = geometry.box_to_output("thermal", (HOT_X, HOT_Y, HOT_X + 1, HOT_Y + 1))
    assert (frame.celsius[top:bottom, left:right] > 79).sum() == (frame.celsius > 79).sum() > 0
    is_unmapped = np.isnan(geometry.to_camera("thermal", np.indices(OUTPUT_SIZE).T)[..., 0])
    assert (is_unmapped != np.isnan(frame.celsius)).mean() < 0.01  # rounding decides on the border itself


@given(st.floats(-3.2, 3.2), st.tuples(st.integers(0, 190), st.integers(0, 150)), st.integers(1, 150))
def test_mapped_box_bounds_its_intersection_with_the_image(roll_rad, origin, side):
    matrix = make_similarity_matrix(get_centre(THERMAL_SIZE), (70, 55), roll_rad, 2)
    geometry = process_hot_pixel(matrix).geometry
    box = (*origin, origin[0] + side, origin[1] + side)
    square = np.array([(0, 0), (1, 0), (1, 1), (0, 1)])
    mapped_box = apply_homography(np.linalg.inv(matrix), square * side + origin - 0.5)
    area, intersection = cv2.intersectConvexConvex(
        np.float32(mapped_box), np.float32(square * THERMAL_SIZE - 0.5)
    )
    thermal_box = geometry.box_to_camera("thermal", box)
    if area > 1:
        vertices = intersection[:, 0] + 0.5
        assert thermal_box == pytest.approx((*vertices.min(axis=0), *vertices.max(axis=0)), abs=1.01)
    elif area == 0:
        assert thermal_box is None


def test_geometry_is_immutable_and_a_frame_can_be_pickled():
    frame = process_hot_pixel()
    for geometry in (frame.geometry, pickle.loads(pickle.dumps(frame)).geometry):
        assert geometry.box_to_camera("thermal", (110, 40, 112, 42)) == (40, 10, 41, 11)
        with pytest.raises(TypeError):
            del geometry.warps["thermal"]
        with pytest.raises(ValueError, match="read-only"):
            geometry.blend_weights[:] = 0


def test_non_finite_thermal_pixels_have_no_temperature():
    thermal = np.array([[np.inf, np.nan, 300]], np.float32)
    frame = rtfuse.Fuser("blend", kelvin_per_count=1).process_frame(thermal=thermal, visible=np.zeros((1, 3)))
    np.testing.assert_allclose(frame.celsius, [[np.nan, np.nan, 26.85]], atol=1e-4)


@pytest.mark.parametrize(
    "method, arguments, message",
    [
        ("to_camera", ("polar", (0, 0)), "no live 'polar' camera; choose from visible, thermal"),
        ("to_output", ("thermal", (1, 2, 3)), r"shape \(3,\)"),
        ("box_to_camera", ("thermal", (5, 5, 2, 9)), "left < right"),
    ],
)
def test_invalid_arguments_are_named(method, arguments, message):
    with pytest.raises(rtfuse.InputError, match=message):
        getattr(process_hot_pixel().geometry, method)(*arguments)
