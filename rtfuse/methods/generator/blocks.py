"""The generator's input: statistics of an image's 4×4 blocks, and of the 4×4 blocks of their means.

`network.py` defines them in torch. Edge pixels are replicated to fill whole tiles.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from rtfuse.frame import Image8
from rtfuse.runtime.jit import as_readonly, inline, kernel, run_bands

Planes = NDArray[np.float32]

BLOCK_PX = 4
TILE_PX = 32
"""The side of one cell of the trunk's coarsest level, in pixels."""

MEAN_PLANES = (0, 2, 5)
"""The index of each source's first plane: mean, activity and (except for the base) edge agreement."""

MID_GREY = 128.0
MEAN_UNIT = 64.0
"""A mean plane holds (mean − MID_GREY) / MEAN_UNIT."""

ACTIVITY_FLOOR = 4.0
"""The activity that 8-bit quantisation alone can cause, in grey levels summed over a block."""

_LANES = 16
_MIN_BAND_PX = 400_000  # a smaller band finishes before another thread has started


def get_grid_shape(shape: Sequence[int]) -> tuple[int, int]:
    """Return the rows and columns of blocks for an image of `shape`, padded to whole tiles."""
    rows, columns = (-(-side // TILE_PX) * (TILE_PX // BLOCK_PX) for side in shape[:2])
    return rows, columns


def run_block_rows(band_kernel: Callable[..., object], rows: int, columns: int, *args: object) -> None:
    """Call `run_bands` on rows of blocks, or the kernel directly if there are too few rows to split."""
    min_rows = _MIN_BAND_PX // (columns * BLOCK_PX**2) + 1
    if rows < 2 * min_rows:
        band_kernel(0, rows, *args)
    else:
        run_bands(band_kernel, rows, *args, min_rows=min_rows)


def count_planes(source_count: int) -> int:
    return 3 * source_count - 1


class BlockStatistics:
    """Buffers of `fine` and `coarse` statistics for images of one size. Each measurement overwrites them."""

    def __init__(self, source_count: int, shape: Sequence[int]) -> None:
        rows, columns = get_grid_shape(shape)
        grids = (rows, columns), (rows // BLOCK_PX, columns // BLOCK_PX)
        self.fine, self.coarse = (np.empty((count_planes(source_count), *grid), np.float32) for grid in grids)
        self._means, self._coarse_means = (np.empty((source_count, *grid), np.uint8) for grid in grids)
        self._mean_images = [as_readonly(image) for image in self._means]

    def measure_sources(self, sources: Sequence[Image8]) -> None:
        """Compute the statistics of `sources`: grey images from `as_readonly`, the base first."""
        for images, planes, means in (
            (sources, self.fine, self._means),
            (self._mean_images, self.coarse, self._coarse_means),
        ):
            rows, columns = planes.shape[1:]
            for source in range(1, len(images)):
                run_block_rows(_measure_pair, rows, columns, images[0], images[source], source, planes, means)


@inline
def _subtract_int16(start: int, end: int) -> np.int16:
    # Numba's operators widen to 64 bits, which leaves a quarter of the lanes. NumPy's functions do not.
    difference: np.int16 = np.subtract(np.int16(end), np.int16(start))
    return difference


@inline
def _compute_l1_norm(dx: np.int16, dy: np.int16) -> np.int16:
    norm: np.int16 = np.add(abs(dx), abs(dy))
    return norm


@kernel
def _sum_columns(
    a: Image8, b: Image8, row: int, start: int, stop: int, x_offset: int, sums: NDArray[np.int16]
) -> None:
    """Sum each pixel column of one block row: both images, their L1 gradients, and that of their sum.

    The right neighbour is `x_offset` pixels away. Unsigned indices avoid negative-index checks.
    """
    for index in range(stop - start):
        x, right = np.uint64(start + index), np.uint64(start + x_offset + index)
        level_a = level_b = edges_a = edges_b = edges_sum = np.int16(0)
        for line in range(BLOCK_PX):
            y = np.uint64(min(row * BLOCK_PX + line, len(a) - 1))
            below = np.uint64(min(row * BLOCK_PX + line + 1, len(a) - 1))
            dx_a, dy_a = _subtract_int16(a[y, x], a[y, right]), _subtract_int16(a[y, x], a[below, x])
            dx_b, dy_b = _subtract_int16(b[y, x], b[y, right]), _subtract_int16(b[y, x], b[below, x])
            level_a, level_b = np.add(level_a, np.int16(a[y, x])), np.add(level_b, np.int16(b[y, x]))
            edges_a = np.add(edges_a, _compute_l1_norm(dx_a, dy_a))
            edges_b = np.add(edges_b, _compute_l1_norm(dx_b, dy_b))
            edges_sum = np.add(edges_sum, _compute_l1_norm(np.add(dx_a, dx_b), np.add(dy_a, dy_b)))
        sums[0, x], sums[1, x] = level_a, level_b
        sums[2, x], sums[3, x], sums[4, x] = edges_a, edges_b, edges_sum


@kernel
def _sum_blocks(sums: NDArray[np.int16], width: int, blocks: Planes) -> None:
    packed_columns = sums.view(np.uint64)  # a block's four columns in one word, summed by two shifts
    for plane in range(len(blocks)):
        for x in range(width, sums.shape[1]):
            sums[plane, x] = sums[plane, width - 1]
        for x in range(blocks.shape[1]):
            pairs = np.uint32(packed_columns[plane, x] + (packed_columns[plane, x] >> np.uint64(32)))
            blocks[plane, x] = np.int32((pairs & np.uint32(0xFFFF)) + (pairs >> np.uint32(16)))


@kernel
def _store_statistics(
    blocks: Planes, pair_index: int, source: int, row: int, planes: Planes, means: Image8
) -> None:
    """Convert the block sums of pair member `pair_index` to the mean and activity planes of `source`."""
    first = MEAN_PLANES[source]
    for x in range(blocks.shape[1]):
        grey = blocks[pair_index, x] * np.float32(1 / BLOCK_PX**2)
        planes[first, row, x] = (grey - np.float32(MID_GREY)) * np.float32(1 / MEAN_UNIT)
        means[source, row, x] = np.int32(grey + np.float32(0.5))
        # The eighth root approximates a logarithm and, unlike one, vectorises.
        root = np.sqrt(np.sqrt(np.sqrt(blocks[2 + pair_index, x] + np.float32(ACTIVITY_FLOOR))))
        planes[first + 1, row, x] = np.float32(4) * root - np.float32(7)


@kernel
def _measure_pair(
    start: int, stop: int, base: Image8, secondary: Image8, source: int, planes: Planes, means: Image8
) -> None:
    width = base.shape[1]
    columns, first = planes.shape[2], MEAN_PLANES[source]
    sums = np.empty((5, columns * BLOCK_PX), np.int16)
    blocks = np.empty((5, columns), np.float32)
    # Two overlapping runs of whole vectors are faster than one run with a scalar tail.
    last = width - 1
    runs = (0, last - last % _LANES, 1), (max(last - _LANES, 0), last, 1), (last, width, 0)
    for row in range(start, stop):
        for left, right, x_offset in runs:
            _sum_columns(base, secondary, row, left, right, x_offset, sums)
        _sum_blocks(sums, width, blocks)
        if source == 1:
            _store_statistics(blocks, 0, 0, row, planes, means)
        _store_statistics(blocks, 1, source, row, planes, means)
        for x in range(columns):
            weaker, stronger = min(blocks[2, x], blocks[3, x]), max(blocks[2, x], blocks[3, x])
            planes[first + 2, row, x] = (blocks[4, x] - stronger) / (weaker + np.float32(ACTIVITY_FLOOR))
