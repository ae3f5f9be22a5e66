"""Stereo calibration from board views: collects the views, guides the user, and runs the fit."""

from __future__ import annotations

import math
from dataclasses import dataclass

import cv2
import numpy as np

from rtfuse.calibration.board import Board
from rtfuse.calibration.bundle_adjustment import BundleAdjustment
from rtfuse.calibration.result import CalibrationResult
from rtfuse.errors import RegistrationError
from rtfuse.frame import Pixels, PreprocessedFrame, Role, get_size_wh
from rtfuse.geometry import Points
from rtfuse.registration.mapping import make_point_grid

MIN_VIEWS = 5

_MAX_FOLDS = 20
_MAX_ERROR_FRACTION = 0.02  # of the camera's diagonal
_MAX_STATIONARY_SPACINGS, _MIN_NEW_POSE_SPACINGS = 0.03, 0.5
_MIN_TILT = 0.06  # relative length difference between opposite sides of the board
_MIN_DEPTH_RATIO = 1.4
_MAX_COVERAGE_GAP = 0.1  # as a fraction of the image's sides
_REGION_NAMES = [
    f"{row} {column}" for row in ("top", "middle", "bottom") for column in ("left", "centre", "right")
]


@dataclass(frozen=True, slots=True, eq=False)
class BoardObservation:
    reference_points: Points
    camera_points: Points


class BoardCalibrator:
    """Collects the board views that one camera shares with the reference camera."""

    def __init__(self, board: Board, role: Role, reference_role: Role) -> None:
        self._board, self._roles = board, (role, reference_role)
        self.observations: dict[str, BoardObservation] = {}
        self._example: tuple[str, tuple[PreprocessedFrame, PreprocessedFrame]] | None = None
        self._previous_observation: BoardObservation | None = None

    def add_view(
        self, name: str, pair: tuple[PreprocessedFrame, PreprocessedFrame], is_video: bool
    ) -> str | None:
        """Store this view and return None, or return the reason for rejecting it.

        With `is_video`, a view is stored only if the board is stationary and in a new position.
        """
        previous, self._previous_observation, detections = self._previous_observation, None, []
        for role, frame in zip(self._roles, pair, strict=True):
            if (
                image_points := self._board.detect_points(
                    _select_detection_pixels(frame, role), glare=role != "thermal"
                )
            ) is None:
                return f"the {role} camera does not see the whole board"
            detections.append(image_points)
        observation = self._previous_observation = BoardObservation(
            reference_points=detections[1], camera_points=detections[0]
        )
        if is_video and any(
            _measure_displacement(observation, other) < _MIN_NEW_POSE_SPACINGS
            for other in self.observations.values()
        ):
            return self.suggest_next_pose()
        if is_video and (
            previous is None or _measure_displacement(observation, previous) > _MAX_STATIONARY_SPACINGS
        ):
            return "hold the board still"
        self.observations[name] = observation
        self._example = self._example or (name, pair)
        return None

    def suggest_next_pose(self) -> str:
        """Return the instruction for the board pose that would improve the fit most."""
        sizes = [
            _measure_spacing_px(observation.reference_points) for observation in self.observations.values()
        ]
        role, image_points = self._get_narrower_camera_points()
        gaps = np.linalg.norm(
            image_points.reshape(-1, 1, 2) - (make_point_grid((1, 1), 3) + 0.5), axis=-1
        ).min(axis=0)
        if gaps.max() > _MAX_COVERAGE_GAP:
            return f"move the board to the {_REGION_NAMES[gaps.argmax()]} of the {role} image"
        if (
            sum(
                self._measure_tilt(observation.reference_points) > _MIN_TILT
                for observation in self.observations.values()
            )
            < len(self.observations) / 3
        ):
            return "tilt the board by about 30°"
        if max(sizes) < _MIN_DEPTH_RATIO * min(sizes):
            return "bring the board nearer, or take it further away"
        return "move the board to a new position"

    def _get_narrower_camera_points(self) -> tuple[Role, Points]:
        """Return the camera with the narrower field of view, and its points as fractions of its image size.

        That camera bounds the overlap, and the board appears larger in it.
        """
        assert self._example is not None
        camera_size, reference_size = (get_size_wh(frame.picture) for frame in self._example[1])
        camera_points = (
            np.array([observation.camera_points for observation in self.observations.values()]) / camera_size
        )
        reference_points = (
            np.array([observation.reference_points for observation in self.observations.values()])
            / reference_size
        )
        camera_area, reference_area = (
            image_points[0].std(axis=0).prod() for image_points in (camera_points, reference_points)
        )
        return (
            (self._roles[0], camera_points)
            if camera_area > reference_area
            else (self._roles[1], reference_points)
        )

    def _measure_tilt(self, image_points: Points) -> float:
        grid = self._board.get_grid_points()
        matrix = cv2.findHomography(grid, image_points)[0]
        return float(np.ptp(grid @ matrix[2, :2]))

    def fit_calibration(self) -> CalibrationResult:
        if len(self.observations) < MIN_VIEWS or self._example is None:
            raise RegistrationError(
                f"the {' and '.join(self._roles)} cameras saw the board together in "
                f"{len(self.observations)} views, and {MIN_VIEWS} are needed; check --pattern and --grid "
                "(inner corners, not squares), and warm the board"
            )
        names, (example_name, example) = list(self.observations), self._example
        camera_size, reference_size = (get_size_wh(frame.picture) for frame in example)
        image_points = np.array(
            [
                (observation.reference_points, observation.camera_points)
                for observation in self.observations.values()
            ]
        )
        bundle = BundleAdjustment.from_observations(
            self._board, reference_size, camera_size, image_points
        ).optimize_parameters(100)
        errors_px = compute_held_out_errors_px(bundle)
        if not np.median(errors_px) < _MAX_ERROR_FRACTION * math.hypot(*camera_size):
            raise RegistrationError(
                f"the views disagree by {np.median(errors_px):.0f} px; hold the board still for each, "
                "and check that the two images of a pair are simultaneous"
            )
        distance_m = float(bundle.poses[names.index(example_name), 5])
        errors_by_name = dict(zip(names, errors_px, strict=True))
        return CalibrationResult(
            "board",
            bundle.to_stereo(),
            errors_by_name,
            image_points[:, 0].reshape(-1, 2),
            example,
            distance_m,
        )


def compute_held_out_errors_px(bundle: BundleAdjustment) -> list[float]:
    """Return each view's RMS transfer error in camera pixels, from a fit that excludes that view."""
    view_count = len(bundle.image_points)
    errors_px, fold_count = [0.0] * view_count, min(view_count, _MAX_FOLDS)
    for fold in range(fold_count):
        held_out = range(fold, view_count, fold_count)
        fitted = bundle.exclude_views(held_out).optimize_parameters(30)
        for view_index in held_out:
            reference_points, camera_points = bundle.image_points[view_index]
            errors_px[view_index] = math.sqrt(
                np.square(fitted.transfer_points(reference_points) - camera_points).sum(axis=-1).mean()
            )
    return errors_px


def _select_detection_pixels(frame: PreprocessedFrame, role: Role) -> Pixels:
    """Return raw pixels for a thermal camera, since the gain stage loses faint contrast and colour."""
    return frame.raw.pixels if role == "thermal" else frame.picture


def _measure_spacing_px(image_points: Points) -> float:
    return math.dist(image_points[0], image_points[1])


def _measure_displacement(first: BoardObservation, second: BoardObservation) -> float:
    """Return the board's largest displacement in either camera, in spacings, for any point ordering."""
    displacements = []
    for first_points, second_points in (
        (first.reference_points, second.reference_points),
        (first.camera_points, second.camera_points),
    ):
        nearest = np.linalg.norm(first_points[:, None] - second_points, axis=-1).min(axis=1)
        centroid_shift = math.dist(first_points.mean(axis=0), second_points.mean(axis=0))
        displacements.append(
            max(centroid_shift, float(np.percentile(nearest, 75))) / _measure_spacing_px(first_points)
        )
    return max(displacements)
