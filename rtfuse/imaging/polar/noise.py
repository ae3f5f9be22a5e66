"""The sensor noise model: shot noise, read noise and quantisation."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy import float32 as f32

from rtfuse.errors import InputError
from rtfuse.frame import SONY_LAYOUT, Pixels
from rtfuse.imaging.polar.bayer import LUMA_NOISE_GAIN
from rtfuse.imaging.polar.demosaic import RawPolarFrame
from rtfuse.imaging.polar.rows import Floats, unpack_four_weights
from rtfuse.imaging.polar.sensor import PolarSensor, compute_analyser_weights, to_mosaic
from rtfuse.runtime.jit import kernel

SATURATION_FRACTION = 0.998
"""The fraction of full scale from which a pixel is clipped. Some cameras saturate below the maximum."""

_READ_NOISE_E = 2.3  # typical of Sony's IMX250
_SAMPLED_ROWS = 24
_RUN_CELLS = 32
_LOWER_QUARTILE = 0.78  # of sample variance / true variance: chi-squared, 21 degrees of freedom


class NoiseModel(NamedTuple):
    """The variance of a difference of two pixels is `slope` × S0 + `floor`, in units of full scale.

    `unit` converts S0 from counts to those units.
    """

    unit: np.float32
    slope: np.float32
    floor: np.float32
    pixel_gain: np.float32
    """The fraction of that variance in a demosaicked S1."""
    neighbourhood_gain: np.float32
    """The fraction in the mean of 3×3 such values, one cell apart."""


def estimate_noise_model(raw_frame: RawPolarFrame, *, noiseless: bool = False) -> NoiseModel:
    """Return the noise model from `electrons_per_count` or from the frame; zero noise if `noiseless`."""
    raw, sensor = raw_frame.raw, raw_frame.sensor
    full_scale, black_level = sensor.get_full_scale(raw), sensor.get_black_level(raw)
    if black_level >= full_scale:
        raise InputError(
            f"the black level {black_level:g} is at or past full scale, {full_scale:g}; lower black_level"
        )
    quantisation_variance = 0.0 if raw.dtype == np.float32 else 1 / 12
    if noiseless:
        slope = floor = 0.0
    elif sensor.config.electrons_per_count:
        slope = 1 / sensor.config.electrons_per_count
        floor = quantisation_variance + (_READ_NOISE_E * slope) ** 2
    else:
        levels, variances = _sample_runs(raw, sensor, SATURATION_FRACTION * full_scale)
        slope, floor = _fit_variance(levels - black_level, variances, quantisation_variance)
    unit = 1 / (2 * (full_scale - black_level))
    gains = (LUMA_NOISE_GAIN, 1 / 16) if sensor.colour else (raw_frame.method.noise_gain, 1 / 9)
    return NoiseModel(
        *np.array([unit, min(slope * unit, 1), min(2 * floor * unit**2, 1), *gains], np.float32)
    )


def _fit_variance(levels: Floats, variances: Floats, quantisation_variance: float) -> tuple[float, float]:
    """Fit a pixel's variance as (slope, floor). Texture only adds variance, so lower quartiles are used."""
    order = np.argsort(levels)[np.count_nonzero(levels <= 0) :]
    if not order.size:
        return 0.0, quantisation_variance
    levels, excess = levels[order], np.maximum(variances[order] - quantisation_variance, 0)
    # The counts per electron at which shot noise and typical read noise explain each run's variance.
    slope = _compute_lower_quartile(
        2 * excess / (levels + np.hypot(levels, 2 * _READ_NOISE_E * np.sqrt(excess)))
    )
    dark = slice(len(levels) // 4 + 1)
    measured_read_noise = _compute_lower_quartile(excess[dark] - slope * levels[dark])
    return slope, quantisation_variance + max((_READ_NOISE_E * slope) ** 2, measured_read_noise)


def _compute_lower_quartile(values: Floats) -> float:
    return float(np.partition(values, len(values) // 4)[len(values) // 4])


def _sample_runs(raw: Pixels, sensor: PolarSensor, saturation_level: float) -> tuple[Floats, Floats]:
    """Return the mean count and the pixel variance of unsaturated runs of cells, on evenly spaced rows.

    Four angles measure three unknowns, so the residual I0 + I90 − I45 − I135 is noise, plus some texture.
    """
    if raw.ndim == 3:
        rows = raw[:: max(len(raw) // _SAMPLED_ROWS, 1)]
        raw, signs = to_mosaic(rows), compute_analyser_weights(SONY_LAYOUT[0] + SONY_LAYOUT[1])[0]
    else:
        signs = sensor.get_stokes_weights(raw)[0]
    runs = _measure_runs(raw, np.where(signs, f32(1), f32(-1)), 2 if sensor.colour else 1)
    levels, variances, brightest = runs.reshape(3, -1)
    unsaturated = brightest < saturation_level
    return levels[unsaturated], variances[unsaturated] / (8 * _LOWER_QUARTILE)


@kernel
def _measure_runs(mosaic: Pixels, signs: Floats, step: int) -> Floats:
    """Return each run's mean, mean squared difference of neighbouring residuals, and maximum."""
    cell_count, stride = mosaic.shape[1] // 2, 2 * max(len(mosaic) // 2 // _SAMPLED_ROWS, 1)
    runs = np.zeros((3, len(range(0, len(mosaic), stride)), max(cell_count - step, 0) // _RUN_CELLS), f32)
    residual, means, peaks = np.empty(cell_count, f32), np.empty(cell_count, f32), np.empty(cell_count, f32)
    for row in range(runs.shape[1]):
        upper, lower = mosaic[row * stride], mosaic[row * stride + 1]
        sign_a, sign_b, sign_c, sign_d = unpack_four_weights(signs)
        for x in range(cell_count):
            a, b, c, d = f32(upper[2 * x]), f32(upper[2 * x + 1]), f32(lower[2 * x]), f32(lower[2 * x + 1])
            residual[x] = sign_a * a + sign_b * b + sign_c * c + sign_d * d
            means[x], peaks[x] = f32(0.25) * (a + b + c + d), max(a, b, c, d)
        for run in range(runs.shape[2]):
            level = squares = peak = f32(0)
            for x in range(run * _RUN_CELLS, (run + 1) * _RUN_CELLS):
                # Differences between cells of one colour cancel unequal gains of the four angles.
                squares += (residual[x + step] - residual[x]) ** 2
                level, peak = level + means[x], max(peak, peaks[x])
            runs[0, row, run], runs[1, row, run], runs[2, row, run] = (
                level / _RUN_CELLS,
                squares / _RUN_CELLS,
                peak,
            )
    return runs
