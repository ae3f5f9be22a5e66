"""Drift detection: tracks the scene's distance and detects a camera that has moved on its mount.

Every rig has a residual offset between its images, if only from parallax. The detector keeps that offset as a
baseline and treats a sudden change from it as a misalignment. Without a baseline, only a large offset is
corrected.
"""

from __future__ import annotations

import math
from dataclasses import replace

import cv2
import numpy as np

from rtfuse.config.registration import MIN_DISTANCE_M
from rtfuse.registration.image_pair import ImagePair
from rtfuse.registration.mapping import CameraMapping, Matrix, apply_homography, make_similarity_matrix
from rtfuse.registration.matching import BlockGrid, BlockMatch, Overlap, pool_correlations
from rtfuse.registration.orientation import Float32Array
from rtfuse.registration.state import Adjustment

# Thresholds in units of `Overlap.tolerance_unit_px`.
_SUDDEN_OFFSET, _LARGE_OFFSET, _MAX_STATIONARY_PAN, _MAX_UNCERTAINTY = 3, 8, 4, 2.5

_MIN_PROMINENCE = 5.0
_BASELINE_UPDATE_WEIGHT = 0.3  # weight of a small offset in the baseline update
_UNKNOWN_LAG_S = 0.05  # inter-camera lag that timestamps do not show
_BLOCK_COUNT, _SEARCH_BLOCK_COUNT, _WIDE_SEARCH_RADIUS_PX = 180, 42, 13
_SEARCH_ROLLS_DEG = (0, -3, 3)
_THUMBNAIL_PX = 128
_MIN_PHASE_RESPONSE = 0.2  # lower phase correlation peaks are noise


class DriftDetector:
    def __init__(self, calibrated_mapping: CameraMapping) -> None:
        self._calibrated_mapping = calibrated_mapping
        self.adjustment = Adjustment(calibrated_mapping.inverse_distance_per_m)
        """Replaced and never mutated, so that other threads may read it without a lock."""
        self.correction_count = 0
        self._baseline: Matrix = np.eye(3)
        self._has_baseline = False
        self._unconfirmed_motion: Matrix | None = None
        self._previous_thumbnails: tuple[float, list[Float32Array]] | None = None

    def update(self, pair: ImagePair, time_s: float, skew_s: float, manual_offset: Matrix) -> None:
        """Measure the offset in `pair` and update `adjustment`.

        Low texture (smoke, darkness) changes nothing.
        """
        expected = self._get_expected_mapping()
        if (overlap := Overlap.from_mapping(expected)) is None:
            return
        pan_px, pan_px_per_s = self._measure_pan(pair, time_s)
        self._has_baseline &= pan_px < _MAX_STATIONARY_PAN * overlap.tolerance_unit_px
        motion = self._confirm_motion(_estimate_motion(expected, overlap, pair), overlap)
        if motion is None:
            return
        if self._calibrated_mapping.has_parallax:
            motion = self._absorb_parallax(motion, overlap)
        if self._has_baseline and _measure_displacement(motion, overlap) > _SUDDEN_OFFSET:
            self._apply_correction(np.linalg.inv(self._baseline) @ motion @ self._baseline, overlap)
            return
        self._baseline, self._has_baseline = motion @ self._baseline, True
        # `manual_offset` may cancel the offset or be independent of it, so accept either alignment.
        offset = min(
            _measure_displacement(self._baseline, overlap),
            _measure_displacement(self._baseline @ np.linalg.inv(manual_offset), overlap),
        )
        if offset > _LARGE_OFFSET + pan_px_per_s * (skew_s + _UNKNOWN_LAG_S) / overlap.tolerance_unit_px:
            self._apply_correction(np.linalg.inv(manual_offset) @ self._baseline, overlap)
            self._baseline = manual_offset

    def _get_expected_mapping(self) -> CameraMapping:
        return self.adjustment.apply(self._calibrated_mapping).with_motion(self._baseline)

    def _confirm_motion(self, motion: Matrix | None, overlap: Overlap) -> Matrix | None:
        """Filter a measured `motion`, and return None if it is not confirmed yet.

        A large motion must be measured in two consecutive checks. A small one is scaled by
        `_BASELINE_UPDATE_WEIGHT`, which averages out noise.
        """
        previous, self._unconfirmed_motion = self._unconfirmed_motion, None
        if motion is None:
            return None
        if _measure_displacement(motion, overlap) <= _SUDDEN_OFFSET:
            return np.eye(3) + (motion - np.eye(3)) * (_BASELINE_UPDATE_WEIGHT if self._has_baseline else 1)
        if (
            previous is not None
            and _measure_displacement(motion @ np.linalg.inv(previous), overlap) < _SUDDEN_OFFSET
        ):
            return np.asarray((motion + previous) / 2)
        self._unconfirmed_motion = motion
        return None

    def _absorb_parallax(self, motion: Matrix, overlap: Overlap) -> Matrix:
        """Fit the inverse distance to `motion`, store it in `adjustment`, and return the residual motion."""
        mapping = self._get_expected_mapping()
        camera_points, observed_points = (
            mapping.to_camera(overlap.points),
            apply_homography(motion, overlap.points),
        )
        parallax_gradient = (
            replace(mapping, inverse_distance_per_m=mapping.inverse_distance_per_m + 0.01).to_reference(
                camera_points
            )
            - overlap.points
        ) / 0.01
        inverse_distance_delta = np.vdot(parallax_gradient, observed_points - overlap.points) / np.vdot(
            parallax_gradient, parallax_gradient
        )
        self.adjustment = replace(
            self.adjustment,
            inverse_distance_per_m=float(
                np.clip(mapping.inverse_distance_per_m + inverse_distance_delta, 0, 1 / MIN_DISTANCE_M)
            ),
        )
        return np.asarray(
            cv2.findHomography(self._get_expected_mapping().to_reference(camera_points), observed_points)[0]
        )

    def _apply_correction(self, motion: Matrix, overlap: Overlap) -> None:
        correction = motion @ self.adjustment.correction
        is_restored = _measure_displacement(correction, overlap) <= _SUDDEN_OFFSET
        self.adjustment = replace(
            self.adjustment, correction=np.eye(3) if is_restored else correction / correction[2, 2]
        )
        self.correction_count += 1

    def _measure_pan(self, pair: ImagePair, time_s: float) -> tuple[float, float]:
        """Return the rig's pan since the last check, in reference pixels and pixels per second.

        The pan is the smaller of the two cameras' image shifts, because a misalignment moves only one camera.
        """
        levels = [pyramid.get_level(max(pyramid.size) / _THUMBNAIL_PX) for pyramid in pair]
        previous, self._previous_thumbnails = (
            self._previous_thumbnails,
            (time_s, [thumbnail for thumbnail, _ in levels]),
        )
        if previous is None:
            return math.inf, 0.0
        pans = []
        for previous_thumbnail, (current_thumbnail, step), scale in zip(
            previous[1], levels, (self._calibrated_mapping.compute_magnification(), 1), strict=True
        ):
            window = np.outer(*(np.hanning(side) for side in current_thumbnail.shape)).astype(np.float32)
            shift, response = cv2.phaseCorrelate(
                (previous_thumbnail - previous_thumbnail.mean()) * window,
                (current_thumbnail - current_thumbnail.mean()) * window,
            )
            if response > _MIN_PHASE_RESPONSE:
                pans.append(math.hypot(*shift) * step * scale)
        return min(pans, default=math.inf), min(pans, default=0.0) / max(time_s - previous[0], 0.1)


def _measure_displacement(motion: Matrix, overlap: Overlap) -> float:
    """Return the mean displacement of the overlap under `motion`, in units of `tolerance_unit_px`."""
    return float(
        np.linalg.norm(apply_homography(motion, overlap.points) - overlap.points, axis=-1).mean()
        / overlap.tolerance_unit_px
    )


def _estimate_motion(expected: CameraMapping, overlap: Overlap, pair: ImagePair) -> Matrix | None:
    """Return the motion that aligns `pair`, or None. A wide search follows if the local fit fails."""
    grid = BlockGrid(overlap, [pair], _BLOCK_COUNT)
    local_match = BlockMatch(expected, overlap, _get_prior_std(0)).refine_motion(grid, 2)
    if _measure_displacement(local_match.motion, overlap) <= _SUDDEN_OFFSET and _is_reliable(
        local_match, grid
    ):
        return local_match.motion
    global_shift = _search_global_shift(expected, overlap, pair)
    wide_match = BlockMatch(
        expected, overlap, _get_prior_std(_measure_displacement(global_shift, overlap)), global_shift
    ).refine_motion(grid, 2.5)
    best = max(local_match, wide_match, key=lambda match: match.log_likelihood)
    if best.log_likelihood <= 0:
        return None
    best = best.refine_motion(grid, 1.5)
    return best.motion if _is_reliable(best, grid) else None


def _get_prior_std(shift_units: float) -> Matrix:
    """Return the prior standard deviations of the motion parameters for a rotated camera.

    A camera rotation shifts and rolls the image, and adds perspective terms that grow with `shift_units`.
    """
    perspective_std = 0.0005 + 0.000125 * shift_units
    return np.array([10, 10, 0.01, 1, 0.0005, 0.0005, perspective_std, perspective_std])


def _is_reliable(match: BlockMatch, grid: BlockGrid) -> bool:
    return (
        match.compute_uncertainty_px() < _MAX_UNCERTAINTY * match.overlap.tolerance_unit_px
        and grid.compute_prominence(match.mapping) > _MIN_PROMINENCE
    )


def _search_global_shift(expected: CameraMapping, overlap: Overlap, pair: ImagePair) -> Matrix:
    """Return the best global shift, up to about 10% of the width, over `_SEARCH_ROLLS_DEG`."""
    grid, candidates = BlockGrid(overlap, [pair], _SEARCH_BLOCK_COUNT), []
    for roll_deg in _SEARCH_ROLLS_DEG:
        rolled_mapping = expected.with_motion(
            make_similarity_matrix(overlap.centre, (0, 0), math.radians(roll_deg), 1)
        )
        _, score, _, peak = cv2.minMaxLoc(
            pool_correlations(grid.compute_correlations(rolled_mapping, _WIDE_SEARCH_RADIUS_PX)).sum(axis=0)
        )
        shift = (_WIDE_SEARCH_RADIUS_PX - np.array(peak)) * grid.step
        candidates.append((score, make_similarity_matrix(overlap.centre, shift, math.radians(roll_deg), 1)))
    return max(candidates, key=lambda candidate: candidate[0])[1]
