"""Edge orientation fields: the feature that thermal and visible images of one scene have in common."""

from __future__ import annotations

from typing import TypeAlias

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from rtfuse.runtime.jit import as_readonly, kernel

BLOCK_SIZE_PX = 16

Float32Array: TypeAlias = NDArray[np.float32]

_GRADIENT_SIGMA_PX = 0.5
_TENSOR_SIGMA_PX = 0.8
_LOCAL_WINDOW_PX = 9
_LOCAL_FLOOR, _GLOBAL_FLOOR = 0.5, 0.1
_BLOCK_ENERGY_FLOOR = 0.03 * BLOCK_SIZE_PX**2


def compute_edge_field(grey: Float32Array, downscale: int = 1) -> Float32Array:
    """Return the (2, h, w) cosine and sine of twice the edge angle, weighted by the edge's coherence.

    Doubling the angle makes the field independent of edge polarity. Each edge is normalized by the local
    gradient energy, so that the result is independent of gain and a hot object does not dominate. `downscale`
    shrinks the field after the orientations are computed, which preserves those of fine lines.
    """
    smoothed = cv2.GaussianBlur(grey, (5, 5), _GRADIENT_SIGMA_PX)
    gx, gy = cv2.Sobel(smoothed, cv2.CV_32F, 1, 0), cv2.Sobel(smoothed, cv2.CV_32F, 0, 1)
    xx, yy, xy = (
        cv2.GaussianBlur(product, (5, 5), _TENSOR_SIGMA_PX) for product in (gx * gx, gy * gy, gx * gy)
    )
    energy = xx + yy
    local_energy = cv2.blur(energy, (_LOCAL_WINDOW_PX,) * 2)
    normalizer = energy + _LOCAL_FLOOR * local_energy + (_GLOBAL_FLOOR * cv2.mean(energy)[0] + 1e-6)
    planes = [(xx - yy) / normalizer, 2 * xy / normalizer]
    if downscale > 1:
        size = grey.shape[1] // downscale, grey.shape[0] // downscale
        planes = [cv2.resize(plane, size, interpolation=cv2.INTER_AREA) for plane in planes]
    # Parallel lines correlate at every shift, so subtract the local mean.
    return np.stack([plane - cv2.blur(plane, (_LOCAL_WINDOW_PX,) * 2) for plane in planes]).astype(np.float32)


def correlate_blocks(fixed: Float32Array, moving: Float32Array, radius_px: int) -> Float32Array:
    """Return the normalized correlation of each block of `fixed` with `moving`, up to `radius_px` of shift.

    Both are edge fields whose sides are multiples of `BLOCK_SIZE_PX`. The result is indexed [block, radius_px
    + dy, radius_px + dx].
    """
    rows, columns, shift_count = (
        fixed.shape[1] // BLOCK_SIZE_PX,
        fixed.shape[2] // BLOCK_SIZE_PX,
        2 * radius_px + 1,
    )
    padded = np.pad(moving, ((0, 0), (radius_px, radius_px), (radius_px, radius_px)))
    sums = np.empty((rows, columns, shift_count, shift_count), np.float32)
    _sum_products(as_readonly(fixed), as_readonly(padded), sums)
    fixed_energy = _compute_block_energy(fixed)[::BLOCK_SIZE_PX, ::BLOCK_SIZE_PX, None, None]
    moving_energy = sliding_window_view(_compute_block_energy(padded), (shift_count, shift_count))[
        ::BLOCK_SIZE_PX, ::BLOCK_SIZE_PX
    ]
    sums /= np.sqrt(fixed_energy * moving_energy[:rows, :columns])
    return sums.reshape(-1, shift_count, shift_count)


def _compute_block_energy(field: Float32Array) -> Float32Array:
    """Return the regularized energy of the block whose top-left corner is at each pixel."""
    squares = field[0] * field[0] + field[1] * field[1]
    sums = cv2.boxFilter(squares, -1, (BLOCK_SIZE_PX, BLOCK_SIZE_PX), anchor=(0, 0), normalize=False)
    return np.asarray(sums + _BLOCK_ENERGY_FLOOR, np.float32)


@kernel
def _sum_products(fixed: Float32Array, padded: Float32Array, sums: Float32Array) -> None:
    rows, columns, shift_count, _ = sums.shape
    row_products = np.empty(columns * BLOCK_SIZE_PX, np.float32)
    for row in range(rows):
        for dy in range(shift_count):
            for dx in range(shift_count):
                row_products[:] = 0
                for y in range(row * BLOCK_SIZE_PX, (row + 1) * BLOCK_SIZE_PX):
                    cos, sin = fixed[0, y], fixed[1, y]
                    moving_cos, moving_sin = padded[0, y + dy, dx:], padded[1, y + dy, dx:]
                    for x in range(len(row_products)):
                        row_products[x] += cos[x] * moving_cos[x] + sin[x] * moving_sin[x]
                for column in range(columns):
                    total = np.float32(0)
                    for x in range(BLOCK_SIZE_PX):
                        total += row_products[np.uint64(column * BLOCK_SIZE_PX + x)]
                    sums[row, column, dy, dx] = total
