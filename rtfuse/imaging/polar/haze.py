"""Polarization dehazing, after Schechner, Narasimhan and Nayar (CVPR 2001).

A pixel is `t × radiance + (1 − t) × airlight`, where `t` is the transmission and the airlight is that of the
horizon. If only the airlight is polarized, a pixel's polarized intensity divided by the horizon's is `1 − t`.
Unlike the paper's, this airlight is found automatically, and `t` is smoothed and has a lower bound.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import cv2
import numpy as np
from numpy import float32 as f32

from rtfuse.frame import Pixels, get_size_wh
from rtfuse.imaging.polar.noise import NoiseModel
from rtfuse.imaging.polar.rows import EPSILON, Floats
from rtfuse.runtime.jit import as_readonly, inline, kernel, run_bands

_MAP_SIDE_PX = 256  # the minimum longer side of the transmission map
_GRID_SIDE = 48  # the same for the blocks in which the airlight is searched
_HORIZON_FRACTION = 0.03  # of the blocks
_MAX_BLOCK_LEVEL = 0.9  # of full scale, at the brightest analyser angle; above it pixels are clipped
_FILTER_WINDOW = (7, 7)
_MIN_EDGE_CONTRAST = 0.03  # of the airlight; the transmission is smoothed across weaker edges of S0
_MIN_TRANSMISSION = 0.2
_MAX_OUTPUT_NOISE = 0.04  # of the airlight
# The confidence rises from 0 to 1 across each of these ranges.
_DOLP_RANGE = (0.015, 0.035)
_COHERENCE_RANGE = (0.8, 0.93)
_VEIL_RANGE = (0.15, 0.3)
# It is 1 between the middle two of these ratios of the median S0 to the airlight, and 0 beyond the outer two.
_LEVEL_RATIOS = (0.35, 0.55, 1.1, 1.5)


class Airlight(NamedTuple):
    """The light of the horizon. Its first six values are in units of full scale."""

    s0: float
    s1: float
    s2: float
    blue: float
    green: float
    red: float
    min_transmission: float
    """The reciprocal of the largest gain that the sensor's noise allows."""
    confidence: float
    """From 0, for a scene without polarized haze, to 1."""


def reduce_components(components: Floats, unit: float) -> Floats:
    """Return S0, S1 and S2 at the size of the transmission map. `unit` converts counts to full scale."""
    return np.stack([_reduce_image(plane, _MAP_SIDE_PX) * f32(unit) for plane in components])


def _reduce_image(image: Pixels, min_side_px: int) -> Pixels:
    """Average square blocks of `image`. A whole factor selects OpenCV's fast path."""
    factor = max(min(max(image.shape[:2]) // min_side_px, *image.shape[:2]), 1)
    return cv2.resize(image, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA)


def compute_blocks(reduced: Floats) -> Floats:
    """Return the (3, h, w) block means of the result of `reduce_components`."""
    return np.stack([_reduce_image(plane, _GRID_SIDE) for plane in reduced])


def estimate_airlight(blocks: Floats, s0_bgr: Floats | None, noise: NoiseModel) -> Airlight | None:
    """Return the mean of the most polarized `blocks`, or None if all are black or saturated.

    `s0_bgr` is a colour sensor's S0 in counts, at any size.
    """
    s0, s1, s2 = blocks.reshape(3, -1).astype(np.float64)
    magnitude = np.hypot(s1, s2)
    indices = np.flatnonzero((s0 > 1e-4) & (s0 + magnitude < _MAX_BLOCK_LEVEL))
    if not indices.size:
        return None
    s0, s1, s2, magnitude = s0[indices], s1[indices], s2[indices], magnitude[indices]
    angle = math.atan2(s2.sum(), s1.sum())
    polarized = s1 * math.cos(angle) + s2 * math.sin(angle)
    # The horizon has both the highest polarized intensity and the highest DoLP.
    horizon = np.argsort(polarized * np.abs(polarized) / s0)[-math.ceil(_HORIZON_FRACTION * len(s0)) :]
    level, q, u = (float(plane[horizon].mean()) for plane in (s0, s1, s2))
    bgr = [level] * 3
    if s0_bgr is not None:
        step = max(min(s0_bgr.shape[:2]) // _MAP_SIDE_PX, 1)
        colours = cv2.resize(s0_bgr[::step, ::step], get_size_wh(blocks[0]), interpolation=cv2.INTER_AREA)
        bgr = (colours.reshape(-1, 3)[indices[horizon]].mean(axis=0) * noise.unit).tolist()
    horizon_polarized = max(math.hypot(q, u), 1e-12)
    # Haze is polarized, has one AoLP across the frame, veils half of it, and draws it to its own level.
    confidence = (
        np.interp(horizon_polarized / level, _DOLP_RANGE, (0, 1))
        * np.interp(polarized.sum() / max(magnitude.sum(), 1e-12), _COHERENCE_RANGE, (0, 1))
        * np.interp(np.median(polarized) / horizon_polarized, _VEIL_RANGE, (0, 1))
        * np.interp(np.median(s0) / level, _LEVEL_RATIOS, (0, 1, 1, 0))
    )
    relative_noise = math.sqrt((noise.slope * level + noise.floor) / 2) / level
    min_transmission = min(max(relative_noise / _MAX_OUTPUT_NOISE, _MIN_TRANSMISSION), 1.0)
    return Airlight(level, q, u, bgr[0], bgr[1], bgr[2], min_transmission, float(confidence))


def remove_haze(
    s0: Floats, s0_bgr: Floats | None, reduced: Floats, airlight: Airlight, strength: float, unit: float
) -> Floats:
    """Return `s0_bgr`, or else `s0`, in counts and without the fraction `strength` of the haze.

    `reduced` is the result of `reduce_components`, and `unit` converts counts to units of full scale.
    """
    scale = strength * airlight.confidence / max(airlight.s1**2 + airlight.s2**2, 1e-12)
    opacity = reduced[1] * f32(scale * airlight.s1) + reduced[2] * f32(scale * airlight.s2)
    slope, offset = _fit_guided_filter(reduced[0], opacity, (_MIN_EDGE_CONTRAST * airlight.s0) ** 2)
    slope, offset = (cv2.resize(plane, get_size_wh(s0)) for plane in (slope * f32(unit), offset))
    image = s0 if s0_bgr is None else s0_bgr
    levels = [airlight.s0] if s0_bgr is None else [airlight.blue, airlight.green, airlight.red]
    out = np.empty(image.shape, f32)
    run_bands(
        _dehaze_rows,
        len(s0),
        as_readonly(s0),
        (slope, offset),
        as_readonly(image).reshape(len(s0), -1),
        np.tile(np.array(levels, f32) / f32(unit), s0.shape[1]),
        (f32(strength * unit / airlight.s0), f32(airlight.min_transmission), f32(1 / unit)),
        out.reshape(len(s0), -1),
    )
    return out


def _fit_guided_filter(guide: Floats, values: Floats, regulariser: float) -> tuple[Pixels, Pixels]:
    """Return the slope and offset that predict `values` from `guide` locally (He et al., ECCV 2010)."""
    guide_mean, mean, guide_square, product = (
        cv2.blur(plane, _FILTER_WINDOW) for plane in (guide, values, guide * guide, guide * values)
    )
    variance = np.maximum(guide_square - guide_mean * guide_mean, 0)
    slope = (product - guide_mean * mean) / (variance + f32(regulariser))
    return cv2.blur(slope, _FILTER_WINDOW), cv2.blur(mean - slope * guide_mean, _FILTER_WINDOW)


@inline
def compute_transmission(opacity: np.float32, max_opacity: np.float32, minimum: np.float32) -> np.float32:
    """Return 1 − `opacity` in [`minimum`, 1]. `max_opacity` keeps the haze below the pixel's intensity."""
    return max(f32(1) - max(min(opacity, max_opacity), f32(0)), minimum)


@inline
def recover_radiance(
    value: np.float32, airlight: np.float32, transmission: np.float32, full_scale: np.float32
) -> np.float32:
    """Invert the haze model. Above `airlight` the gain falls to 1 at `full_scale`, so nothing is clipped."""
    excess = value - airlight
    highlight = min(max(excess, f32(0)) / max(full_scale - airlight, EPSILON), f32(1))
    return max(airlight + excess / (transmission + (f32(1) - transmission) * highlight), f32(0))


@kernel
def _dehaze_rows(
    start: int,
    stop: int,
    s0: Floats,
    opacity_model: tuple[Floats, Floats],
    image: Floats,
    airlight_row: Floats,
    limits: tuple[np.float32, np.float32, np.float32],
    out: Floats,
) -> None:
    """`image` and `out` have a row's channels interleaved, and `airlight_row` is one such row."""
    max_opacity_per_count, min_transmission, full_scale = limits
    width, row_size = s0.shape[1], image.shape[1]
    by_pixel = np.empty(width, f32)
    by_value = by_pixel if row_size == width else np.empty(row_size, f32)
    for y in range(start, stop):
        s0_row, slope, offset, row, out_row = (
            s0[y],
            opacity_model[0][y],
            opacity_model[1][y],
            image[y],
            out[y],
        )
        for x in range(width):
            by_pixel[x] = compute_transmission(
                slope[x] * s0_row[x] + offset[x], max_opacity_per_count * s0_row[x], min_transmission
            )
        if row_size != width:
            for x in range(width):
                by_value[3 * x] = by_value[3 * x + 1] = by_value[3 * x + 2] = by_pixel[x]
        for x in range(row_size):
            out_row[x] = recover_radiance(row[x], airlight_row[x], by_value[x], full_scale)
