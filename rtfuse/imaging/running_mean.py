"""The per-pixel formulas of a motion-adaptive running mean."""

from __future__ import annotations

import numpy as np
from numpy import float32 as f32

from rtfuse.runtime.jit import inline

# Chi-squared thresholds (three degrees of freedom) that noise alone exceeds at 1 pixel in 100 and in 6,000.
CHI_SQUARED_ONSET, CHI_SQUARED_CERTAIN = f32(11), f32(20)


def compute_min_weight(frame_count: int) -> np.float32:
    """Return the weight at which a running mean has the variance of a mean of `frame_count` frames."""
    return f32(2 / (frame_count + 1))


@inline
def compute_significance(chi_squared: np.float32) -> np.float32:
    """Return 0 for a change that noise explains, rising to 1 for one that it cannot."""
    ramp = (chi_squared - CHI_SQUARED_ONSET) / (CHI_SQUARED_CERTAIN - CHI_SQUARED_ONSET)
    return min(max(ramp, f32(0)), f32(1))


@inline
def compute_sample_weight(
    variance_ratio: np.float32, min_weight: np.float32
) -> tuple[np.float32, np.float32]:
    """Return a new sample's weight in the mean, at least `min_weight`, and the next `variance_ratio`.

    `variance_ratio` is the variance of the mean relative to that of one sample.
    """
    weight = max(variance_ratio / (variance_ratio + f32(1)), min_weight)
    return weight, (f32(1) - weight) * (f32(1) - weight) * variance_ratio + weight * weight
