"""Window-based metrics: VIF, SSIM and MEF-SSIM. Grey levels range from 0 to 255."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import float32 as f32
from numpy.typing import NDArray

from rtfuse.evaluate import windows
from rtfuse.evaluate.vector_math import HALF_PI, approximate_exp2, approximate_log2, approximate_tan
from rtfuse.evaluate.windows import ImageTriplet, downsample_triplet, iter_tile_moments, make_gaussian_taps
from rtfuse.runtime.jit import inline, kernel

_WINDOW_PX = 11
_GAUSSIAN, _BOX = make_gaussian_taps(_WINDOW_PX, 1.5), np.full(_WINDOW_PX, 1 / _WINDOW_PX)
_C1, _C2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2
_MIN_VARIANCE = 1e-9  # a variance below this is rounding error
_VISUAL_NOISE_VARIANCE = 2.0
_SCALE_WEIGHTS = np.array([0.0448, 0.2856, 0.3001])
_MAX_ANGLE = f32(np.arctan(10))  # caps MEF-SSIM's exponent at 10
_MIN_CONTRAST = 0.001 / _WINDOW_PX
_MIN_WEIGHT = f32(np.finfo(np.float64).eps)


@kernel
def _sum_information(moments: Any, count: int, source: int) -> tuple[float, float]:
    """Return the information about `source` in the fused image, and that in the source itself, in bits."""
    variances, covariances = moments[windows.VAR_A + source], moments[windows.COV_AF + source]
    fused_bits = source_bits = f32(0)
    for i in range(count):
        variance, covariance = f32(variances[i]), f32(max(covariances[i], 0.0))
        signal = covariance * covariance / variance if variance > f32(_MIN_VARIANCE) else f32(0)
        noise = max(f32(moments[windows.VAR_F, i]) - signal, f32(0))
        valid = f32(moments[windows.VALID, i])
        fused_bits += valid * approximate_log2(f32(1) + signal / (noise + f32(_VISUAL_NOISE_VARIANCE)))
        source_bits += valid * approximate_log2(f32(1) + variance / f32(_VISUAL_NOISE_VARIANCE))
    return float(fused_bits), float(source_bits)


def compute_vif(images: NDArray[np.uint8]) -> float:
    """Return pixel-domain VIF at four scales (Sheikh and Bovik, 2006), summed over both sources."""
    triplet, bits = images.astype(np.float32), np.zeros((2, 2))
    for scale, size in enumerate((17, 9, 5, 3)):
        taps = make_gaussian_taps(size, size / 5)
        triplet = downsample_triplet(triplet, taps) if scale else triplet
        bits += np.sum(
            [
                [_sum_information(*tile, windows.A), _sum_information(*tile, windows.B)]
                for tile in iter_tile_moments(triplet, taps, [windows.COV_AB])
            ],
            0,
        )
    return float(sum(fused_bits / source_bits for fused_bits, source_bits in bits if source_bits > 0))


@kernel
def _sum_ssim(moments: Any, count: int) -> float:
    total = 0.0
    for source in (windows.A, windows.B):
        means, variances, covariances = (
            moments[source],
            moments[windows.VAR_A + source],
            moments[windows.COV_AF + source],
        )
        for i in range(count):
            mean, mean_f = means[i], moments[windows.F, i]
            numerator = (2 * mean * mean_f + _C1) * (2 * covariances[i] + _C2)
            denominator = (mean * mean + mean_f * mean_f + _C1) * (
                variances[i] + moments[windows.VAR_F, i] + _C2
            )
            total += moments[windows.VALID, i] * numerator / denominator
    return total / 2


@inline
def _to_deviation(variance: Any) -> Any:
    return np.sqrt(f32(variance)) if variance > _MIN_VARIANCE else f32(0)


@kernel
def _sum_mef_ssim(moments: Any, box: Any, count: int) -> float:
    """Sum the similarity of F to the desired patch, gain_a·A + gain_b·B, over one tile's windows.

    The patch's moments follow from the sources'. `moments` uses Gaussian windows and `box` uniform ones.
    """
    total = 0.0
    for i in range(count):
        var_a, var_b, cov_ab = box[windows.VAR_A, i], box[windows.VAR_B, i], box[windows.COV_AB, i]
        std_a, std_b = _to_deviation(var_a), _to_deviation(var_b)
        # The more consistent the two structures are, the more weight the stronger one gets.
        consistency = _to_deviation(var_a + var_b + 2 * cov_ab) / max(std_a + std_b, f32(_MIN_VARIANCE))
        exponent = approximate_tan(min(HALF_PI * consistency, _MAX_ANGLE))
        contrast_a, contrast_b = std_a + f32(_MIN_CONTRAST), std_b + f32(_MIN_CONTRAST)
        weight_a = approximate_exp2(exponent * approximate_log2(contrast_a)) + _MIN_WEIGHT
        weight_b = approximate_exp2(exponent * approximate_log2(contrast_b)) + _MIN_WEIGHT
        normaliser = f32(1) / (weight_a + weight_b)
        gain_a, gain_b = (
            np.float64(weight_a * normaliser / contrast_a),
            np.float64(weight_b * normaliser / contrast_b),
        )
        # The desired patch has the higher of the two contrasts.
        mixed_variance = gain_a * gain_a * var_a + gain_b * gain_b * var_b + 2 * gain_a * gain_b * cov_ab
        contrast_gain = max(contrast_a, contrast_b) / np.sqrt(f32(max(mixed_variance, 1e-12)))
        contrast_gain = contrast_gain if std_a + std_b > 0 else f32(0)
        gain_a, gain_b = gain_a * contrast_gain, gain_b * contrast_gain
        variance = gain_a * (gain_a * moments[windows.VAR_A, i] + 2 * gain_b * moments[windows.COV_AB, i])
        variance = max(variance + gain_b * gain_b * moments[windows.VAR_B, i], 0.0)
        covariance = gain_a * moments[windows.COV_AF, i] + gain_b * moments[windows.COV_BF, i]
        total += (
            moments[windows.VALID, i] * (2 * covariance + _C2) / (variance + moments[windows.VAR_F, i] + _C2)
        )
    return total


def _score_scale(triplet: ImageTriplet) -> tuple[float, float]:
    """Return the mean SSIM and the mean MEF-SSIM of `triplet` at its own scale."""
    sums = [
        (_sum_ssim(moments, count), _sum_mef_ssim(moments, box, count))
        for (moments, count), (box, _) in zip(
            iter_tile_moments(triplet, _GAUSSIAN),
            iter_tile_moments(triplet, _BOX, (windows.F, windows.VAR_F, windows.COV_AF, windows.COV_BF)),
            strict=True,
        )
    ]
    window_count = (triplet.shape[1] - _WINDOW_PX + 1) * (triplet.shape[2] - _WINDOW_PX + 1)
    ssim, mef_ssim = np.sum(sums, 0) / window_count
    return float(ssim), float(mef_ssim)


def _downsample_by_two(triplet: ImageTriplet) -> ImageTriplet:
    if triplet.shape[1] % 2 or triplet.shape[2] % 2:
        triplet = np.pad(triplet, [(0, 0), (0, triplet.shape[1] % 2), (0, triplet.shape[2] % 2)], "edge")
    return downsample_triplet(triplet, np.array([0.5, 0.5]))


def compute_ssim_and_mef_ssim(images: NDArray[np.uint8]) -> tuple[float, float]:
    """Return SSIM (Wang et al., 2004) averaged over the sources, and 3-scale MEF-SSIM (Ma et al., 2015)."""
    triplet = images.astype(np.float32)
    half = _downsample_by_two(triplet)
    scales = np.array([_score_scale(scaled) for scaled in (triplet, half, _downsample_by_two(half))])
    return scales[0, 0], np.prod(np.maximum(scales[:, 1], 0) ** (_SCALE_WEIGHTS / _SCALE_WEIGHTS.sum()))
