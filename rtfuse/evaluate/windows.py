"""Windowed moments of two sources and their fusion, computed in tiles that fit the CPU cache.

They are float64: a variance taken as E[x²] − E[x]² must distinguish a flat window from a nearly flat one.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rtfuse.runtime.jit import kernel

ImageTriplet: TypeAlias = NDArray[np.float32]
"""(3, h, w): source A, source B and the fused image F."""

WindowMoments: TypeAlias = NDArray[np.float64]
"""One column per window, with the rows named below. `VALID` is 0 in the padding columns."""

A, B, F, VAR_A, VAR_B, COV_AB, VAR_F, COV_AF, COV_BF, VALID = range(10)

_FACTORS = np.array([(A, A), (B, B), (A, B), (F, F), (A, F), (B, F)])  # the factors of the rows from VAR_A on
_TILE_ROWS, _TILE_COLUMNS = 32, 144
_TAPS_PER_PASS = 6


def make_gaussian_taps(size: int, sigma: float) -> NDArray[np.float64]:
    taps = np.exp(-0.5 * ((np.arange(size) - size // 2) / sigma) ** 2)
    return np.asarray(taps / taps.sum())


@kernel
def _correlate_line(line: Any, stride: int, taps: Any, out: Any) -> None:
    """Compute out[i] = Σ taps[k] · line[i + k · stride], several taps per pass to reduce stores."""
    last = len(taps) - 1
    for k in range(0, len(taps), _TAPS_PER_PASS):
        t0, x0 = taps[k], line[k * stride :]
        t1, x1 = taps[k + 1] if k + 1 <= last else 0.0, line[min(k + 1, last) * stride :]
        t2, x2 = taps[k + 2] if k + 2 <= last else 0.0, line[min(k + 2, last) * stride :]
        t3, x3 = taps[k + 3] if k + 3 <= last else 0.0, line[min(k + 3, last) * stride :]
        t4, x4 = taps[k + 4] if k + 4 <= last else 0.0, line[min(k + 4, last) * stride :]
        t5, x5 = taps[k + 5] if k + 5 <= last else 0.0, line[min(k + 5, last) * stride :]
        for i in range(len(out)):
            partial_sum = out[i] if k else 0.0
            out[i] = partial_sum + t0 * x0[i] + t1 * x1[i] + t2 * x2[i] + t3 * x3[i] + t4 * x4[i] + t5 * x5[i]


@kernel
def _compute_tile_moments(
    triplet: Any, top: int, left: int, taps: Any, required_rows: Any, scratch: Any, out: Any
) -> int:
    """Fill the first columns of `out` and return their count. The tile is filtered as one flattened row."""
    overlap = len(taps) - 1
    rows = min(_TILE_ROWS, triplet.shape[1] - top - overlap)
    columns = min(_TILE_COLUMNS, triplet.shape[2] - left)
    count, size = rows * columns - overlap, (rows + overlap) * columns
    product, smoothed = scratch[3], scratch[4, : rows * columns]
    for plane in range(3):
        for y in range(rows + overlap):
            row, tile_row = triplet[plane, top + y, left:], scratch[plane, y * columns :]
            for x in range(columns):
                tile_row[x] = row[x]
        if required_rows[plane]:
            _correlate_line(scratch[plane], columns, taps, smoothed)
            _correlate_line(smoothed, 1, taps, out[plane, :count])
    for index in range(len(_FACTORS)):
        if not required_rows[VAR_A + index]:
            continue
        first, second = _FACTORS[index]
        first_factor, second_factor, moment = scratch[first], scratch[second], out[VAR_A + index, :count]
        for i in range(size):
            product[i] = first_factor[i] * second_factor[i]
        _correlate_line(product, columns, taps, smoothed)
        _correlate_line(smoothed, 1, taps, moment)
        first_factor, second_factor = out[first], out[second]
        for i in range(count):
            moment[i] -= first_factor[i] * second_factor[i]
    for y in range(rows):
        valid = out[VALID, y * columns :]
        for x in range(columns):
            valid[x] = x < columns - overlap
    return count


def iter_tile_moments(
    triplet: ImageTriplet, taps: NDArray[np.float64], skipped_rows: Collection[int] = ()
) -> Iterator[tuple[WindowMoments, int]]:
    """Yield, per tile, the moments of every complete window and the number of filled columns.

    The buffer is reused between tiles. The rows in `skipped_rows` are not computed.
    """
    required_rows = np.array([row not in skipped_rows for row in range(VALID)])
    overlap = len(taps) - 1
    scratch = np.empty((5, (_TILE_ROWS + overlap) * _TILE_COLUMNS))
    # The padding avoids cache aliasing between rows.
    moments = np.empty((VALID + 1, _TILE_ROWS * _TILE_COLUMNS + 8))
    for top in range(0, triplet.shape[1] - overlap, _TILE_ROWS):
        for left in range(0, triplet.shape[2] - overlap, _TILE_COLUMNS - overlap):
            yield moments, _compute_tile_moments(triplet, top, left, taps, required_rows, scratch, moments)


@kernel
def _downsample_plane(image: Any, taps: Any, out: Any) -> None:
    width = image.shape[1]
    line, smoothed = np.empty(width), np.empty(width - len(taps) + 1)
    for y in range(out.shape[0]):
        line[:] = 0
        for k in range(len(taps)):
            row = image[2 * y + k]
            for x in range(width):
                line[x] += taps[k] * row[x]
        _correlate_line(line, 1, taps, smoothed)
        for x in range(out.shape[1]):
            out[y, x] = smoothed[2 * x]


def downsample_triplet(triplet: ImageTriplet, taps: NDArray[np.float64]) -> ImageTriplet:
    """Filter `triplet` with the separable `taps`, without padding, and keep every second row and column."""
    downsampled = np.empty((3, *((length - len(taps)) // 2 + 1 for length in triplet.shape[1:])), np.float32)
    for image, out in zip(triplet, downsampled, strict=True):
        _downsample_plane(image, taps, out)
    return downsampled
