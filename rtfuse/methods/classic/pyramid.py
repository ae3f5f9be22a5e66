"""Laplacian pyramid fusion that never stores a detail band."""

from __future__ import annotations

import cv2
import numpy as np

from rtfuse.frame import Image8, Pixels
from rtfuse.runtime.jit import as_readonly, inline, kernel

_LEVELS = 4


def fuse_pyramids(first: Image8, second: Image8, second_weight: float) -> Image8:
    """Fuse two grey images: the larger detail at each level, plus a weighted mean of the low-pass bands."""
    levels: list[tuple[Pixels, Pixels]] = [(as_readonly(first), as_readonly(second))]
    for _ in range(_LEVELS):
        a, b = levels[-1]
        levels.append((as_readonly(cv2.pyrDown(a)), as_readonly(cv2.pyrDown(b))))
    small_a, small_b = levels.pop()
    fused = cv2.addWeighted(small_a, 1 - second_weight, small_b, second_weight, 0, dtype=cv2.CV_32F)
    for level, (a, b) in reversed(list(enumerate(levels))):
        upsampled = np.empty(a.shape, np.float32 if level else np.uint8)
        _add_detail(a, b, small_a, small_b, fused, upsampled, level == 0)
        small_a, small_b, fused = a, b, upsampled
    return np.asarray(fused, np.uint8)


@inline
def _expand_row(small: Pixels, y: int, column: Pixels, out: Pixels) -> None:
    """Compute row `y` of `small` upsampled by two, as `cv2.pyrUp` does."""
    height, width = small.shape
    centre = y // 2
    above = small[centre - 1 if centre else min(1, height - 1)]
    middle, below = small[centre], small[min(centre + 1, height - 1)]
    above_weight, middle_weight, below_weight = (0, 4, 4) if y % 2 else (1, 6, 1)
    for x in range(width):
        column[x + 1] = (
            np.float32(above_weight) * np.float32(above[x])
            + np.float32(middle_weight) * np.float32(middle[x])
            + np.float32(below_weight) * np.float32(below[x])
        )
    column[0], column[width + 1] = column[min(2, width)], column[width]
    for x in range(width):
        out[2 * x] = (column[x] + np.float32(6) * column[x + 1] + column[x + 2]) * np.float32(1 / 64)
        out[2 * x + 1] = (column[x + 1] + column[x + 2]) * np.float32(1 / 16)


@kernel
def _add_detail(
    a: Image8, b: Image8, small_a: Image8, small_b: Image8, small_fused: Pixels, out: Pixels, is_finest: bool
) -> None:
    column = np.empty(small_a.shape[1] + 2, np.float32)
    blurred = np.empty((3, 2 * small_a.shape[1]), np.float32)
    blur_a, blur_b, base = blurred[0], blurred[1], blurred[2]
    rounding, floor, ceiling = (0.5, 0.0, 255.0) if is_finest else (0.0, -1e9, 1e9)
    for y in range(a.shape[0]):
        _expand_row(small_a, y, column, blur_a)
        _expand_row(small_b, y, column, blur_b)
        _expand_row(small_fused, y, column, base)
        row_a, row_b, row_out = a[y], b[y], out[y]
        for x in range(a.shape[1]):
            detail_a, detail_b = np.float32(row_a[x]) - blur_a[x], np.float32(row_b[x]) - blur_b[x]
            value = base[x] + (detail_a if abs(detail_a) > abs(detail_b) else detail_b) + np.float32(rounding)
            row_out[x] = min(max(value, np.float32(floor)), np.float32(ceiling))
