"""Finds the areas of a thermal image that are warm for their surroundings."""

from __future__ import annotations

from functools import lru_cache

import cv2
import numpy as np

from rtfuse.frame import Image8, Pixels

_GRID_SIZE = (80, 64)
_MAX_OBJECT_CELLS = 35  # of the grid's 80 columns; a wider warm area, such as a road, is surroundings
_RAMP_HALF_WIDTH = 0.25  # of the threshold
_MAX_OPACITY = 191


def estimate_surroundings(thermal: Image8) -> Pixels:
    """Return a small image that spans `thermal`, without the warm objects that are narrower than 40% of it.

    The opening is horizontal, since sky, horizon and ground are bands of different temperatures. The result
    is never below the median level, so that a tree is not warm merely for standing against a cold sky.
    """
    samples = cv2.resize(thermal, (2 * _GRID_SIZE[0], 2 * _GRID_SIZE[1]))
    cells = cv2.resize(samples, _GRID_SIZE, interpolation=cv2.INTER_AREA)
    # The dilation keeps a shadow or a lane marking from splitting a road into narrow objects.
    dilated = cv2.dilate(cells, np.ones((3, 3), np.uint8))
    opened = cv2.morphologyEx(dilated, cv2.MORPH_OPEN, np.ones((1, _MAX_OBJECT_CELLS), np.uint8))
    median_level = np.sort(cells, axis=None, kind="stable")[cells.size // 2]
    return np.asarray(cv2.blur(np.maximum(opened, median_level), (3, 3)))


def compute_warm_opacity(thermal: Image8, surroundings: Pixels, threshold: float) -> Pixels:
    """Return the tint's opacity, 255 being opaque, for two images of one size.

    It is half its maximum where `thermal` exceeds `surroundings` by `threshold`, a fraction of 255 levels.
    """
    return cv2.LUT(cv2.subtract(thermal, surroundings), _make_opacity_table(threshold))


@lru_cache(maxsize=4)
def _make_opacity_table(threshold: float) -> Image8:
    ramp = 255 * threshold * np.array([1 - _RAMP_HALF_WIDTH, 1 + _RAMP_HALF_WIDTH])
    return np.asarray(np.interp(np.arange(256), ramp, (0, _MAX_OPACITY)).round(), np.uint8)
