"""Feature mutual information: Haghighat and Razian's Fast-FMI (2014), with its default feature and window.

The feature is a map of thinned Sobel edges. Each 3×3 window of it, read column by column, is a distribution
over nine cells. There are only 512 such windows, so each distinct pair is computed once.
"""

from __future__ import annotations

from typing import Any, TypeAlias

import cv2
import numpy as np
from numpy.typing import NDArray

from rtfuse.frame import Image8
from rtfuse.runtime.jit import kernel

_Floats: TypeAlias = NDArray[np.float64]

_CELL_COUNT = 9
_PATTERN_COUNT = 2**_CELL_COUNT
_CELL_BITS = 2.0 ** np.arange(_CELL_COUNT, dtype=np.float32).reshape(3, 3).T
_EDGE_THRESHOLD_FACTOR = 4  # times the mean squared gradient, as in MATLAB's `edge`, which the authors call


@kernel
def _suppress_non_maxima(dx: Any, dy: Any, energy: Any, threshold: float, edges: Any) -> None:
    """Mark in `edges` the pixels above `threshold` that are a local maximum along their gradient.

    `energy` is the squared gradient magnitude, padded by one pixel.
    """
    for y in range(edges.shape[0]):
        above, row, below = energy[y], energy[y + 1], energy[y + 2]
        for x in range(edges.shape[1]):
            centre, abs_dx, abs_dy = row[x + 1], abs(dx[y, x]), abs(dy[y, x])
            is_x_peak = (abs_dx >= abs_dy) & (row[x] <= centre) & (centre > row[x + 2])
            is_y_peak = (abs_dy >= abs_dx) & (above[x + 1] <= centre) & (centre > below[x + 1])
            edges[y, x] = (centre > threshold) & (is_x_peak | is_y_peak)


def _extract_patterns(image: Image8) -> NDArray[np.int16]:
    """Return each complete 3×3 window of the image's edge map as a nine-bit pattern."""
    dx, dy = cv2.spatialGradient(image, borderType=cv2.BORDER_REPLICATE)
    energy = np.square(dx, dtype=np.int32) + np.square(dy, dtype=np.int32)
    edges = np.empty_like(image)
    _suppress_non_maxima(dx, dy, np.pad(energy, 1), _EDGE_THRESHOLD_FACTOR * cv2.mean(energy)[0], edges)
    return np.asarray(cv2.filter2D(edges, cv2.CV_16S, _CELL_BITS), np.int16)[1:-1, 1:-1]


def _to_distributions(patterns: NDArray[np.intp]) -> _Floats:
    """Convert n patterns to (9, n) probability distributions. A window without edges is uniform."""
    cells = (np.where(patterns, patterns, _PATTERN_COUNT - 1) >> np.arange(_CELL_COUNT)[:, None]) & 1
    return np.asarray(cells / cells.sum(0))


def _compute_entropy(masses: _Floats) -> _Floats:
    """Return each column's entropy in bits.

    Nelsen's copula mixture can give a cell negative mass; the authors take the real part of its logarithm.
    """
    return np.asarray(-(masses * np.log2(np.abs(masses) + 1e-300)).sum(0))


def _compute_index_variance(masses: _Floats) -> _Floats:
    cells = np.arange(_CELL_COUNT)[:, None]
    return np.asarray((masses * (cells - (masses * cells).sum(0)) ** 2).sum(0))


def _divide_or_zero(numerator: _Floats, denominator: _Floats) -> _Floats:
    return np.asarray(
        np.divide(numerator, denominator, out=np.zeros_like(numerator), where=denominator > 1e-12)
    )


def _compute_mutual_information(a: _Floats, f: _Floats) -> _Floats:
    """Return the normalised mutual information of each column of `a` and `f`.

    Their joint distribution is the mixture of the independent and the comonotone coupling that has their
    correlation.
    """
    centred_a, centred_f = a - 1 / _CELL_COUNT, f - 1 / _CELL_COUNT
    correlation = _divide_or_zero(
        (centred_a * centred_f).sum(0), np.sqrt((centred_a**2).sum(0) * (centred_f**2).sum(0))
    )
    a = np.where(correlation < 0, a[::-1], a)  # so that one coupling serves both signs
    cdf_a, cdf_f = a.cumsum(0)[:, None], f.cumsum(0)[None]
    comonotone_cdf = np.minimum(cdf_a, cdf_f)
    max_covariance = (comonotone_cdf - cdf_a * cdf_f).sum((0, 1))  # Hoeffding's identity
    mixture_weight = _divide_or_zero(
        np.abs(correlation) * np.sqrt(_compute_index_variance(a) * _compute_index_variance(f)), max_covariance
    )
    comonotone = np.diff(np.diff(comonotone_cdf, axis=0, prepend=0), axis=1, prepend=0)
    joint = mixture_weight * comonotone + (1 - mixture_weight) * a[:, None] * f[None]
    entropies = _compute_entropy(a) + _compute_entropy(f)
    return _divide_or_zero(2 * (entropies - _compute_entropy(np.concatenate(joint))), entropies)


def compute_fmi(images: NDArray[np.uint8]) -> float:
    """Return the mean FMI over both sources and all windows of (3, h, w) `images`. Equal windows score 1."""
    *sources, fused = map(_extract_patterns, images)
    unequal = [(source.astype(np.int32) * _PATTERN_COUNT + fused)[source != fused] for source in sources]
    pairs, counts = np.unique(np.concatenate(unequal), return_counts=True)
    deficits = 1 - _compute_mutual_information(*map(_to_distributions, np.divmod(pairs, _PATTERN_COUNT)))
    return float(1 - (deficits * counts).sum() / (2 * fused.size))
