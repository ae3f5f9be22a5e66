"""Statistical metrics: EN, MI, SD and SCD. `images` is (3, h, w): source A, source B and the result F."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rtfuse.runtime.jit import kernel


@kernel
def _count_pairs(first: Any, second: Any, counts: Any) -> None:
    for i in range(len(first)):
        counts[first[i], second[i]] += 1


def _compute_entropy(counts: NDArray[np.integer[Any]]) -> float:
    probabilities = counts[counts > 0] / counts.sum()
    return float((probabilities * np.log2(1 / probabilities)).sum())


def compute_en_and_mi(images: NDArray[np.uint8]) -> tuple[float, float]:
    """Return the result's entropy, and the sum of its mutual information with each source, in bits."""
    joint_histograms = np.zeros((2, 256, 256), np.uint32)
    for source in range(2):
        _count_pairs(images[source].ravel(), images[2].ravel(), joint_histograms[source])
    entropy = _compute_entropy(joint_histograms[0].sum(0))
    return entropy, sum(
        _compute_entropy(joint.sum(1)) + entropy - _compute_entropy(joint) for joint in joint_histograms
    )


@kernel
def _sum_moments(first: Any, second: Any) -> tuple[int, int, int]:
    first_sum = second_sum = product_sum = 0
    for i in range(len(first)):
        first_sum += int(np.int32(first[i]))
        second_sum += int(np.int32(second[i]))
        product_sum += int(np.int32(first[i]) * np.int32(second[i]))
    return first_sum, second_sum, product_sum


def compute_sd_and_scd(images: NDArray[np.uint8]) -> tuple[float, float]:
    """Return the result's standard deviation, and the sum of correlations of differences (Aslantas, 2015)."""
    a, b, f = images.reshape(3, -1)

    def compute_scatter(first: NDArray[np.uint8], second: NDArray[np.uint8]) -> int:
        """Return n² times the covariance, in integers so that a constant difference has zero variance."""
        first_sum, second_sum, product_sum = _sum_moments(first, second)
        return f.size * product_sum - first_sum * second_sum

    aa, bb, ff, ab, af, bf = (
        compute_scatter(*pair) for pair in ((a, a), (b, b), (f, f), (a, b), (a, f), (b, f))
    )
    terms = (af - ab, (ff - 2 * bf + bb) * aa), (bf - ab, (ff - 2 * af + aa) * bb)
    return math.sqrt(ff) / f.size, sum(covariance / math.sqrt(norm) for covariance, norm in terms if norm)
