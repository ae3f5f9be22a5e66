"""Polarization sensor calibration from dark frames, flat frames and captures through a rotated polarizer.

A pixel delivers `dark + gain × (S0 + c·S1 + s·S2) / 2`. The flat frames give its gain. Behind a polarizer at
angle φ it delivers a sinusoid in 2φ, whose two amplitudes divided by its mean are c and s.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import cv2
import numpy as np
from numpy.typing import NDArray

from rtfuse.config.polar import apply_angle_sign, format_layout
from rtfuse.errors import InputError
from rtfuse.formats.polar_calibration import (
    DARK_BITS,
    FIXED_POINT_ONE,
    PolarCalibration,
    PolarCalibrationHeader,
)
from rtfuse.frame import Layout, Pixels
from rtfuse.imaging.polar.noise import SATURATION_FRACTION
from rtfuse.imaging.polar.sensor import compute_analyser_weights
from rtfuse.schema import ANGLES

Mask: TypeAlias = NDArray[np.bool_]
PolarizerCapture: TypeAlias = tuple[float, Callable[[], Pixels]]
"""The polarizer's angle in degrees, anticlockwise in the image, and a loader for the mean frame."""

_HOT_PIXEL_THRESHOLD = 0.02  # fraction of full scale above the median dark level
_MAX_RESPONSE_DEVIATION = 0.3  # relative to the median of the neighbours
_OUTLIER_SIGMAS = 8
_MIN_SIGNAL = 0.05  # of full scale
_MAX_BAD_FRACTION = 0.02  # of pixels that are saturated or defective
_SHADING_SIGMA_PX = 8  # wider variations are attributed to illumination and vignetting
_MAX_FLAT_DOLP = 0.25
_MIN_CONTRAST = 0.3
_MAX_LIGHT_VARIATION = 0.03
_MAX_CONDITION_NUMBER = 10


@dataclass(slots=True)
class SensorReport:
    lines: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def calibrate_sensor(
    dark: Pixels,
    flat: Pixels,
    captures: Sequence[PolarizerCapture],
    *,
    layout: Layout,
    bit_depth: int,
    colour: bool,
) -> tuple[PolarCalibration, SensorReport]:
    """Fit dark level, gain, defects and analysers, and return the calibration with its report.

    The frames are float32 means of one size, with whole cells. `layout` is the configured layout, which
    `captures` are checked against.
    """
    report, full_scale = SensorReport(), 2.0**bit_depth - 1
    response = _subtract_dark(flat, dark, full_scale, "the flat frames")
    is_hot = _find_outliers(dark - np.median(dark), _HOT_PIXEL_THRESHOLD * full_scale)
    gain, is_abnormal = _fit_gain(response, 4 if colour else 2, is_hot)
    analyser, measured_layout = np.empty((0, *dark.shape), np.float32), None
    if captures:
        weights, has_bad_analyser = _fit_analysers(dark, gain, captures, full_scale, report)
        measured_layout = _measure_layout(weights, layout, report)
        is_abnormal |= has_bad_analyser
        analyser = _compute_analyser_corrections(weights, measured_layout, is_hot | is_abnormal)
    else:
        report.lines.append(
            "layout and angle sign: not checked; that needs captures through a rotated polarizer"
        )
    is_valid = ~(is_hot | is_abnormal)
    if is_valid.mean() < 1 - _MAX_BAD_FRACTION:
        raise InputError(
            f"{1 - is_valid.mean():.0%} of the pixels look defective; use an even light and no pattern"
        )
    if (flat_dolp := _measure_mean_dolp(response, measured_layout or layout)) > _MAX_FLAT_DOLP:
        raise InputError(f"the flat frames have a DoLP of {flat_dolp:.2f}; take them in unpolarized light")
    report.lines[:0] = [
        f"dark level: {np.median(dark):.1f} counts of {full_scale:.0f} ({bit_depth} bits)",
        f"gains: spread {gain[is_valid].std():.2%}; "
        f"without them, unpolarized light reads DoLP {flat_dolp:.3f}",
        f"defects: {is_hot.sum()} hot, {(is_abnormal & ~is_hot).sum()} dead or off",
    ]
    return PolarCalibration(
        PolarCalibrationHeader(bit_depth=bit_depth, colour=colour, layout=measured_layout),
        _to_fixed_point(dark, 2 ** (DARK_BITS - bit_depth), np.uint16),
        _to_fixed_point(gain * is_valid, FIXED_POINT_ONE, np.uint16),
        _to_fixed_point(analyser, FIXED_POINT_ONE, np.int16),
    ), report


def _to_fixed_point(values: Pixels, scale: int, dtype: type[np.integer]) -> Pixels:
    return np.asarray(np.clip(np.rint(values * scale), np.iinfo(dtype).min, np.iinfo(dtype).max), dtype)


def _iter_phase_slices(period: int) -> Iterator[tuple[slice, slice]]:
    """Yield the slices that select each position of a `period`×`period` pattern, in row-major order."""
    for row, column in np.ndindex(period, period):
        yield slice(row, None, period), slice(column, None, period)


def _subtract_dark(frame: Pixels, dark: Pixels, full_scale: float, subject: str) -> Pixels:
    if (saturated := np.mean(frame >= SATURATION_FRACTION * full_scale)) > _MAX_BAD_FRACTION:
        raise InputError(f"{saturated:.0%} of the pixels in {subject} are saturated; shorten the exposure")
    signal: Pixels = frame - dark
    if signal.mean() < _MIN_SIGNAL * full_scale:
        raise InputError(
            f"{subject}: only {signal.mean():.0f} counts of {full_scale:.0f} above the dark frames; "
            "expose to about half of full scale, and check --bit-depth"
        )
    return signal


def _find_outliers(deviation: Pixels, min_threshold: float) -> Mask:
    sigma = 1.48 * float(np.median(np.abs(deviation[::3, ::3])))
    return np.asarray(np.abs(deviation) > max(min_threshold, _OUTLIER_SIGMAS * sigma))


def _fit_gain(response: Pixels, period: int, is_hot: Mask) -> tuple[Pixels, Mask]:
    """Return the gain that equalizes each pixel with its neighbourhood, and the mask of response outliers."""
    medians = np.empty_like(response)
    for phase in _iter_phase_slices(period):
        medians[phase] = cv2.medianBlur(np.ascontiguousarray(response[phase]), 5)
    is_abnormal = _find_outliers(response / np.maximum(medians, 1e-3) - 1, _MAX_RESPONSE_DEVIATION) | (
        response <= 0
    )
    clean = np.maximum(np.where(is_abnormal | is_hot, medians, response), np.float32(1e-3))
    level = cv2.GaussianBlur(clean, (0, 0), _SHADING_SIGMA_PX)
    if period == 4:  # preserve the ratios between the colour channels
        colour_levels = np.reshape(
            [clean[phase].mean() for phase in _iter_phase_slices(4)], (2, 2, 2, 2)
        ).mean(axis=(1, 3))
        for (row, column), phase in zip(np.ndindex(4, 4), _iter_phase_slices(4), strict=True):
            level[phase] *= colour_levels[row // 2, column // 2] / colour_levels.mean()
    return level / clean, is_abnormal


def _measure_mean_dolp(frame: Pixels, layout: Layout) -> float:
    means = np.array([frame[phase].mean() for phase in _iter_phase_slices(2)])
    return float(np.hypot(*compute_analyser_weights(layout[0] + layout[1]) @ means) / (means.sum() / 2))


def _fit_analysers(
    dark: Pixels, gain: Pixels, captures: Sequence[PolarizerCapture], full_scale: float, report: SensorReport
) -> tuple[Pixels, Mask]:
    """Return each pixel's c and s as (2, h, w), and the mask of pixels with outlying analyser contrast."""
    doubled_angles_rad = 2 * np.radians([angle_deg for angle_deg, _ in captures])
    design = np.column_stack(
        [np.ones_like(doubled_angles_rad), np.cos(doubled_angles_rad), np.sin(doubled_angles_rad)]
    )
    if len(captures) < 3 or np.linalg.cond(design) > _MAX_CONDITION_NUMBER:
        raise InputError("the polarizer needs three or more angles over 180°; try 0, 30, … 150")
    terms, levels = np.zeros((3, *dark.shape), np.float32), []
    for (angle_deg, load_frame), coefficients in zip(
        captures, np.linalg.pinv(design).T.astype(np.float32), strict=True
    ):
        signal = _subtract_dark(load_frame(), dark, full_scale, f"the capture at {angle_deg:g}°")
        terms += coefficients[:, None, None] * signal
        levels.append(np.mean(signal * gain, dtype=np.float64))
    if (light_variation := np.std(levels) / np.mean(levels)) > _MAX_LIGHT_VARIATION:
        report.warnings.append(
            f"the light changed by {light_variation:.0%} between the captures, which biases the angles; "
            "use a steady, unpolarized lamp (not a screen) and one exposure"
        )
    weights = terms[1:] / np.maximum(terms[0], np.float32(1e-3))
    contrast = np.hypot(*weights)
    if np.median(contrast) < _MIN_CONTRAST:
        raise InputError("the captures hardly differ; check the polarizer and the captures' angles")
    return weights, _find_outliers(contrast / np.median(contrast) - 1, 0.5)


def _measure_layout(weights: Pixels, configured_layout: Layout, report: SensorReport) -> Layout:
    medians = np.array(
        [
            complex(np.median(weights[0][phase]), np.median(weights[1][phase]))
            for phase in _iter_phase_slices(2)
        ]
    )
    angles_deg = np.degrees(np.angle(medians)) / 2
    offset_deg = np.degrees(np.angle(np.sum(medians**4))) / 8  # of the polarizer's mount, or of the sensor
    a, b, c, d = (round((angle - offset_deg) / 45) * 45 % 180 for angle in angles_deg)
    angles_text = ", ".join(f"{(angle + 22.5) % 180 - 22.5:.1f}°" for angle in angles_deg)
    if tuple(sorted((a, b, c, d))) != ANGLES:
        raise InputError(f"the analysers measure {angles_text}, not 45° apart; check the captures' angles")
    measured_layout = (a, b), (c, d)
    report.lines.append(f"analysers: {angles_text}; contrast {np.abs(medians).mean():.3f}")
    if measured_layout == configured_layout:
        report.lines.append(f"layout and angle sign: right ({format_layout(measured_layout)})")
        return measured_layout
    if measured_layout == apply_angle_sign(configured_layout, -1):
        fault = "the angle sign is wrong, if the polarizer was rotated anticlockwise as seen in the image"
    else:
        fault = "the layout is wrong, if the polarizer's 0° lay along the image's rows"
    report.warnings.append(
        f"{fault}: the cells measure {format_layout(measured_layout)}, "
        f"not {format_layout(configured_layout)}. "
        "The calibration corrects that; without it, set this layout and an angle sign of 1"
    )
    return measured_layout


def _compute_analyser_corrections(weights: Pixels, layout: Layout, defects: Mask) -> Pixels:
    """Return the (2, h, w) terms per unit of measured S1 and S2 that make each pixel's analyser ideal."""
    ideal = compute_analyser_weights(layout[0] + layout[1])
    cells = np.stack(
        [weights[:, rows, columns] for rows, columns in _iter_phase_slices(2)], axis=-1
    )  # (2, h/2, w/2, 4)
    for phase_index, phase in enumerate(_iter_phase_slices(2)):
        # A defect is interpolated from pixels of the same angle, so it gets their median analyser.
        cells[:, defects[phase], phase_index] = np.median(
            cells[:, ~defects[phase], phase_index], axis=1, keepdims=True
        )
    # measured (S1, S2) = [[a, b], [c, d]] @ true (S1, S2). S0 drops out, because the gains are equal.
    (a, c), (b, d) = np.moveaxis(cells @ (ideal.T / 2), -1, 1)[..., None]
    determinant = np.maximum(a * d - b * c, np.float32(0.01))
    s1_residual, s2_residual = (ideal[:, None, None] - cells) / (2 * determinant)
    corrections = np.empty_like(weights)
    for phase_index, (rows, columns) in enumerate(_iter_phase_slices(2)):
        corrections[0, rows, columns] = (
            s1_residual[..., phase_index] * d[..., 0] - s2_residual[..., phase_index] * c[..., 0]
        )
        corrections[1, rows, columns] = (
            s2_residual[..., phase_index] * a[..., 0] - s1_residual[..., phase_index] * b[..., 0]
        )
    return corrections
