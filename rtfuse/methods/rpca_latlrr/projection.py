"""Splitting an image into base and detail by a learned projection of its 8×8 patches."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from rtfuse.methods.common.lowrank import Matrix
from rtfuse.runtime.jit import kernel

PATCH_PX = 8
_FILTER_PX = 2 * PATCH_PX - 1


def compute_patch_scatter(image: Matrix) -> NDArray[np.float64]:
    """Return X Xᵀ, where the columns of X are the patches of `image` at every position."""
    patches = sliding_window_view(image, (PATCH_PX, PATCH_PX)).reshape(-1, PATCH_PX**2).astype(np.float64)
    return patches.T @ patches


def learn_projection(scatter: NDArray[np.float64], suppressed: int) -> Matrix:
    """Return D = U diag(w) Uᵀ for the patches' singular vectors U, with w = 0 for the `suppressed` largest.

    Any w from 0 to 1 solves noiseless latent low-rank representation.
    """
    retained = np.linalg.eigh(scatter)[1][:, :-suppressed]
    projection: Matrix = (retained @ retained.T).astype(np.float32)
    return projection


def build_projection_filter(projection: Matrix) -> Matrix:
    """Return the 15×15 filter that equals projecting every patch and averaging the overlaps."""
    radius = PATCH_PX - 1
    taps = np.zeros((_FILTER_PX, _FILTER_PX), np.float32)
    for (y, x), row in zip(np.ndindex(PATCH_PX, PATCH_PX), projection, strict=True):
        taps[radius - y :, radius - x :][:PATCH_PX, :PATCH_PX] += row.reshape(PATCH_PX, PATCH_PX)
    return taps / np.float32(PATCH_PX**2)


def extract_base(image: Matrix, projection: Matrix, iterations: int) -> Matrix:
    """Subtract the projected detail from `image`, `iterations` times, with a mirrored border."""
    taps, base = build_projection_filter(projection), image.copy()
    for _ in range(iterations):
        _subtract_filtered(np.pad(base, PATCH_PX - 1, "symmetric"), taps, base)
    return base


@kernel
def _subtract_filtered(padded: Matrix, taps: Matrix, base: Matrix) -> None:
    """Subtract the filtered `padded` from `base`. OpenCV would use a slower FFT at this filter size."""
    for y in range(base.shape[0]):
        out = base[y]
        for dy in range(_FILTER_PX):
            row, weights = padded[y + dy], taps[dy]
            for x in range(len(out)):
                total = out[x]
                for dx in range(_FILTER_PX):
                    total -= weights[dx] * row[x + dx]
                out[x] = total
