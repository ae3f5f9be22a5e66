"""Homography calibration from point correspondences picked in both images."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import cv2
import numpy as np

from rtfuse.calibration.result import CalibrationResult
from rtfuse.errors import InputError, RegistrationError
from rtfuse.formats.points import PointCorrespondence
from rtfuse.frame import PreprocessedFrame, Role, format_size, get_size_wh
from rtfuse.geometry import Points, is_inside
from rtfuse.registration.mapping import CameraMapping, Matrix, apply_homography

MIN_POINTS = 4

_MIN_AXIS_RATIO = 0.02  # minimum ratio of the points' minor to major axis
_OUTLIER_FACTOR, _MIN_OUTLIER_PX = 5, 3.0
_MAX_ERROR_FRACTION = 0.02  # of the camera's diagonal
_MAX_ERROR_RATIO_FOR_UPGRADE = 0.9

_TransformFitter = Callable[[Points, Points], Matrix]


def calibrate_from_points(
    correspondences: Sequence[PointCorrespondence],
    roles: tuple[Role, Role],
    example: tuple[PreprocessedFrame, PreprocessedFrame],
) -> CalibrationResult:
    """Fit a homography to `correspondences`. `roles` and `example` are ordered (camera, reference camera)."""
    usable = [point for point in correspondences if all(role in point.positions for role in roles)]
    camera_points, reference_points = (
        _validate_positions(usable, role, frame) for role, frame in zip(roles, example, strict=True)
    )
    model, inliers = _select_model(reference_points, camera_points)
    camera_from_reference = model(reference_points[inliers], camera_points[inliers])
    errors_px = np.linalg.norm(
        apply_homography(camera_from_reference, reference_points) - camera_points, axis=-1
    )
    errors_px[inliers] = _compute_held_out_errors_px(model, reference_points[inliers], camera_points[inliers])
    camera_size, reference_size = (get_size_wh(frame.picture) for frame in example)
    if np.median(errors_px) > _MAX_ERROR_FRACTION * math.hypot(*camera_size):
        raise RegistrationError(
            f"the points disagree by {np.median(errors_px):.0f} px; check that each row is the same "
            "point in both images, and add more"
        )
    mapping = CameraMapping.from_homography(np.linalg.inv(camera_from_reference), reference_size, camera_size)
    errors_by_name = {
        f"line {point.line_number}": float(error) for point, error in zip(usable, errors_px, strict=True)
    }
    return CalibrationResult("points", mapping, errors_by_name, reference_points[inliers], example)


def _validate_positions(
    points: Sequence[PointCorrespondence], role: Role, frame: PreprocessedFrame
) -> Points:
    positions, size = (
        np.array([point.positions[role] for point in points]).reshape(-1, 2),
        get_size_wh(frame.picture),
    )
    if (count := len(np.unique(positions, axis=0))) < MIN_POINTS:
        raise InputError(f"there are {count} different {role} points, and {MIN_POINTS} are needed; pick more")
    # Some editors put the origin at the first pixel's corner, so allow half a pixel.
    for point, is_in_image in zip(
        points, is_inside(positions, size) | is_inside(positions - 0.5, size), strict=True
    ):
        if not is_in_image:
            raise InputError(
                f"line {point.line_number}: {point.positions[role]} lies outside the "
                f"{format_size(size)} {role} image; check the columns, and "
                "pick the points at the image's own size"
            )
    major_axis, minor_axis = np.linalg.svd(positions - positions.mean(axis=0), compute_uv=False)
    if minor_axis < _MIN_AXIS_RATIO * major_axis:
        raise InputError(f"the {role} points lie on one line; pick some towards each corner")
    return positions


def _select_model(source: Points, target: Points) -> tuple[_TransformFitter, list[int]]:
    """Return the simplest model with a low leave-one-out error, and the indices of its inliers."""
    best: tuple[float, _TransformFitter, list[int]] | None = None
    for model, min_point_count in (
        (_fit_similarity, MIN_POINTS),
        (_fit_affine, MIN_POINTS + 1),
        (_fit_homography, MIN_POINTS + 2),
    ):
        if len(source) >= min_point_count:
            inliers = _find_inliers(model, source, target, min_point_count)
            error_px = float(_compute_held_out_errors_px(model, source[inliers], target[inliers]).mean())
            if best is None or error_px < _MAX_ERROR_RATIO_FOR_UPGRADE * best[0]:
                best = error_px, model, inliers
    assert best is not None
    return best[1:]


def _find_inliers(model: _TransformFitter, source: Points, target: Points, min_point_count: int) -> list[int]:
    """Return the inlier indices, after removing up to a quarter of the points, worst first.

    Removals count up to the last point whose error exceeded the outlier threshold.
    """
    remaining = list(range(len(source)))
    inliers, errors_px = remaining.copy(), _compute_held_out_errors_px(model, source, target)
    for _ in range(min(len(remaining) // 4, len(remaining) - min_point_count)):
        worst_px = errors_px.max()
        del remaining[int(errors_px.argmax())]
        errors_px = _compute_held_out_errors_px(model, source[remaining], target[remaining])
        if worst_px > max(_OUTLIER_FACTOR * float(np.median(errors_px)), _MIN_OUTLIER_PX):
            inliers = remaining.copy()
    return inliers


def _compute_held_out_errors_px(model: _TransformFitter, source: Points, target: Points) -> Matrix:
    fits = (model(np.delete(source, index, 0), np.delete(target, index, 0)) for index in range(len(source)))
    return np.array(
        [
            math.dist(apply_homography(fit, source_point), target_point)
            for fit, source_point, target_point in zip(fits, source, target, strict=True)
        ]
    )


def _fit_affine(source: Points, target: Points) -> Matrix:
    rows = np.linalg.lstsq(np.column_stack([source, np.ones(len(source))]), target, rcond=None)[0].T
    return np.vstack([rows, (0, 0, 1)])


def _fit_similarity(source: Points, target: Points) -> Matrix:
    """Fit a similarity transform, with a reflection if that fits better."""
    centred_source, centred_target = source - source.mean(axis=0), target - target.mean(axis=0)
    u, singular_values, vt = np.linalg.svd(centred_target.T @ centred_source)
    linear = u @ vt * singular_values.sum() / np.square(centred_source).sum()
    return np.vstack(
        [np.column_stack([linear, target.mean(axis=0) - linear @ source.mean(axis=0)]), (0, 0, 1)]
    )


def _fit_homography(source: Points, target: Points) -> Matrix:
    matrix = cv2.findHomography(source, target)[0]
    if matrix is None:
        return _fit_affine(source, target)
    return np.asarray(matrix * np.sign(matrix[2] @ (*source.mean(axis=0), 1)))
