"""Detection of a chessboard or a circle grid, in any spectral band and palette."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

import cv2
import numpy as np
from numpy.typing import NDArray

from rtfuse.frame import Image8, Pixels, get_size_wh
from rtfuse.geometry import Points
from rtfuse.imaging.colour import to_grey
from rtfuse.registration.mapping import Matrix, apply_homography, make_resize_matrix

BoardPattern: TypeAlias = Literal["chessboard", "circles", "staggered-circles"]

_DETECTION_SIZES_PX = (640, 1280)
_REFINEMENT_ITERATIONS = 8
_MAX_GRID_DEVIATION, _DERIVATIVE_STEP = 0.15, 0.02  # in spacings


@dataclass(frozen=True, slots=True)
class Board:
    pattern: BoardPattern
    columns: int
    rows: int
    """With `columns`, the number of inner corners or circles."""
    spacing_m: float
    """The distance between adjacent points in a row."""

    def get_grid_points(self) -> Points:
        """Return the (n, 2) board points in OpenCV's order, in spacings from the board's centre."""
        rows, columns = np.divmod(np.arange(self.rows * self.columns, dtype=np.float64), self.columns)
        if self.pattern == "staggered-circles":
            rows, columns = rows / 2, columns + rows % 2 / 2
        points = np.stack([columns, rows], axis=-1)
        return np.asarray(points - points.max(axis=0) / 2)

    def list_symmetric_orderings(self) -> list[NDArray[np.intp]]:
        """Return the point permutations under which a rotated or mirrored board looks the same."""
        grid, orderings = self.get_grid_points(), []
        for axes, signs in itertools.product(([0, 1], [1, 0]), itertools.product((1, -1), repeat=2)):
            distances = np.linalg.norm((grid[:, axes] * signs)[:, None] - grid, axis=-1)
            if distances.min(axis=1).max() < 1e-6:
                orderings.append(distances.argmin(axis=1))
        return orderings

    def detect_points(self, pixels: Pixels, glare: bool = False) -> Points | None:
        """Return the (n, 2) image positions of the board points, or None unless all are detected.

        `glare` refines on log intensity, for reflected light in which foil squares differ widely in
        brightness.
        """
        pixels, size = np.nan_to_num(pixels.astype(np.float32)), get_size_wh(pixels)
        for plane, detection_image in _iter_detection_images(pixels):
            if (coarse_points := self._detect_coarse_points(detection_image)) is not None:
                levels = cv2.normalize(plane, None, 0, 25, cv2.NORM_MINMAX)
                initial_points = apply_homography(
                    make_resize_matrix(size, get_size_wh(detection_image)), coarse_points
                )
                if (
                    image_points := self._refine_points(np.log1p(levels) if glare else levels, initial_points)
                ) is not None:
                    return image_points
        return None

    def _detect_coarse_points(self, grey: Image8) -> Points | None:
        shape = self.columns, self.rows
        if self.pattern == "chessboard":
            is_detected, image_points = cv2.findChessboardCornersSB(
                grey, shape, flags=cv2.CALIB_CB_EXHAUSTIVE
            )
            return image_points.reshape(-1, 2) if is_detected else None
        flags = cv2.CALIB_CB_SYMMETRIC_GRID if self.pattern == "circles" else cv2.CALIB_CB_ASYMMETRIC_GRID
        parameters = cv2.SimpleBlobDetector.Params()
        # Rejects noise blobs.
        parameters.minThreshold, parameters.maxThreshold, parameters.minRepeatability = 10, 250, 6
        detector = cv2.SimpleBlobDetector.create(parameters)
        for polarity in (grey, ~grey):
            is_detected, image_points = cv2.findCirclesGrid(
                polarity, shape, flags=flags, blobDetector=detector
            )
            if is_detected:
                return image_points.reshape(-1, 2)
        return None

    def _refine_points(self, pixels: Pixels, image_points: Points) -> Points | None:
        grid = self.get_grid_points()
        image_from_board = cv2.findHomography(grid, image_points, cv2.LMEDS)[0]
        if image_from_board is None:
            return None
        initial_points = apply_homography(np.linalg.inv(image_from_board), image_points)
        is_outlier = np.linalg.norm(initial_points - grid, axis=-1) > _MAX_GRID_DEVIATION
        if is_outlier.mean() > 0.25:
            return None
        initial_points[is_outlier] = grid[is_outlier]
        smoothed = cv2.GaussianBlur(
            pixels, (0, 0), max(0.6, math.dist(image_points[0], image_points[1]) / 40)
        )
        radius = 0.35 if self.pattern == "staggered-circles" else 0.45
        centres = _find_symmetry_centres(smoothed, image_from_board, initial_points, radius)
        has_converged = np.linalg.norm(centres - initial_points, axis=-1).max() < 2 * _MAX_GRID_DEVIATION
        return apply_homography(image_from_board, centres) if has_converged else None


def _find_symmetry_centres(
    pixels: Pixels, image_from_board: Matrix, centres: Points, radius: float
) -> Points:
    """Move each of `centres`, in board coordinates, to the nearest centre of 180° rotational symmetry.

    Corners and circles have that symmetry under any blur, polarity or palette. A linear brightness gradient,
    which every heated board has, is projected out.
    """
    steps = np.linspace(-1, 1, 21)
    offsets = np.stack(np.meshgrid(steps, steps[10:]), axis=-1).reshape(-1, 2)
    offsets = offsets[np.hypot(*offsets.T) <= 1] * radius
    gradient_projector = np.eye(len(offsets)) - offsets @ np.linalg.pinv(offsets)

    def sample_image(points: Points) -> Pixels:
        x, y = apply_homography(image_from_board, points).astype(np.float32).transpose(2, 0, 1)
        return cv2.remap(pixels, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)

    def measure_asymmetry(positions: Points) -> Matrix:
        difference = sample_image(positions[:, None] + offsets) - sample_image(positions[:, None] - offsets)
        return np.asarray(difference @ gradient_projector)[..., None]

    for _ in range(_REFINEMENT_ITERATIONS):
        residuals = measure_asymmetry(centres)
        differences = [
            measure_asymmetry(centres + step) - measure_asymmetry(centres - step)
            for step in _DERIVATIVE_STEP * np.eye(2)
        ]
        jacobian = np.concatenate(differences, axis=-1) / (2 * _DERIVATIVE_STEP)
        weights = 1 / np.hypot(
            1, residuals / (2 * np.median(np.abs(residuals), axis=1, keepdims=True) + 1e-3)
        )
        centres = centres - (np.linalg.pinv(jacobian * weights) @ (residuals * weights))[..., 0]
    return centres


def _iter_detection_images(pixels: Pixels) -> Iterator[tuple[Pixels, Image8]]:
    """Yield image planes, each with a resized, contrast-enhanced 8-bit copy for detection, best first.

    A palette can hide the board in the luma, so each colour channel is tried as well.
    """
    grey, size = to_grey(pixels), get_size_wh(pixels)
    for side in _DETECTION_SIZES_PX[: 1 + (max(size) > _DETECTION_SIZES_PX[0])]:
        detection_size = max(1, size[0] * side // max(size)), max(1, size[1] * side // max(size))
        interpolation = cv2.INTER_AREA if side < max(size) else cv2.INTER_CUBIC
        yield grey, _stretch_contrast(cv2.resize(grey, detection_size, interpolation=interpolation))
        for plane in (grey, *(cv2.split(pixels) if pixels.ndim == 3 else ())):
            yield (
                plane,
                _normalize_local_contrast(cv2.resize(plane, detection_size, interpolation=interpolation)),
            )


def _stretch_contrast(grey: Pixels) -> Image8:
    low, high = np.percentile(grey[::4, ::4], (0.5, 99.5))
    return np.asarray(np.clip((grey - low) * (255 / max(high - low, 1e-6)), 0, 255), np.uint8)


def _normalize_local_contrast(grey: Pixels) -> Image8:
    """Normalize local contrast without amplifying noise, for a faint or unevenly heated board."""
    window = (max(grey.shape) // 12 | 1,) * 2
    detail = cv2.GaussianBlur(grey, (0, 0), 2.5) - cv2.blur(grey, window)
    local_contrast = cv2.blur(np.abs(detail), window)
    noise = float(np.median(local_contrast[::8, ::8]))
    return np.asarray(np.clip(128 + 160 * detail / (local_contrast + 12 * noise + 1e-3), 0, 255), np.uint8)
