"""Synthetic polarization scenes, and the PSNR of a demosaic on them."""

from __future__ import annotations

import math

import cv2
import numpy as np

from rtfuse.frame import SONY_LAYOUT, Layout, Pixels
from rtfuse.schema import ANGLES

_INTERIOR = np.s_[8:-8, 8:-8]
_MIN_S0 = 0.001  # of full scale


def sample_mosaic(angles: Pixels, layout: Layout = SONY_LAYOUT) -> Pixels:
    """Return the mosaic that a sensor would capture of (h, w, 4) `angles`: one angle per pixel."""
    mosaic = np.empty(angles.shape[:2], angles.dtype)
    for row, column in np.ndindex(2, 2):
        mosaic[row::2, column::2] = angles[row::2, column::2, ANGLES.index(layout[row][column])]
    return mosaic


def make_angle_images(mean: Pixels, dolp: Pixels | float, aolp_rad: Pixels | float = 0.0) -> Pixels:
    """Return the (h, w, 4) counts behind ideal analysers, whose mean is `mean`."""
    planes = [mean * (1 + dolp * np.cos(2 * (aolp_rad - math.radians(angle)))) for angle in ANGLES]
    return np.stack(planes, axis=-1)


def make_hazy_scene(
    airlight_dolp: float = 0.2, aolp_rad: float = 0.6, seed: int = 0, shape: tuple[int, int] = (192, 256)
) -> tuple[Pixels, Pixels]:
    """Return the (h, w, 4) angle images of a scene in haze, and its clear radiance, with 1 as full scale.

    From the top it has the horizon, at level 0.6, and unpolarized texture at transmissions 0.3, 0.5 and 0.8.
    """
    height, width = shape
    texture = np.random.default_rng(seed).uniform(0.1, 0.5, (height // 8, width // 8))
    radiance = np.kron(texture, np.ones((8, 8)))
    radiance[: height // 4] = 0.6
    transmission = np.repeat([0, 0.3, 0.5, 0.8], height // 4)[:, None] * np.ones(width)
    haze = make_angle_images(0.6 * (1 - transmission), airlight_dolp, aolp_rad)
    return haze + (radiance * transmission)[..., None], radiance


def make_slanted_edge(
    angle_deg: float, blur_px: float, dark: float, bright: float, side_px: int = 96
) -> Pixels:
    """Return an unpolarized edge, blurred by a Gaussian and averaged over each pixel's area."""
    oversampling = 8
    y, x = (
        (np.mgrid[: side_px * oversampling, : side_px * oversampling] + 0.5) / oversampling
        - side_px / 2
        - 0.3
    )
    is_bright = x * math.cos(math.radians(angle_deg)) + y * math.sin(math.radians(angle_deg)) > 0
    scene = np.where(is_bright, np.float32(bright), np.float32(dark))
    blurred = cv2.GaussianBlur(scene, (0, 0), blur_px * oversampling) if blur_px else scene
    return cv2.resize(blurred, (side_px, side_px), interpolation=cv2.INTER_AREA)


def compute_demosaic_psnr_db(angles: Pixels, s0: Pixels, s1: Pixels, s2: Pixels) -> tuple[float, float]:
    """Return the PSNR of S0/2 and of DoLP against the 8- or 16-bit `angles`, without an 8-pixel border."""
    full_scale = np.iinfo(angles.dtype).max
    i0, i45, i90, i135 = np.moveaxis(angles / full_scale, -1, 0)
    expected = _compute_half_s0_and_dolp((i0 + i45 + i90 + i135) / 2, i0 - i90, i45 - i135)
    actual = _compute_half_s0_and_dolp(s0 / full_scale, s1 / full_scale, s2 / full_scale)
    s0_db, dolp_db = (
        -10 * math.log10(np.mean((a - b)[_INTERIOR] ** 2)) for a, b in zip(expected, actual, strict=True)
    )
    return s0_db, dolp_db


def _compute_half_s0_and_dolp(s0: Pixels, s1: Pixels, s2: Pixels) -> tuple[Pixels, Pixels]:
    return s0 / 2, np.minimum(np.hypot(s1, s2) / np.maximum(s0, _MIN_S0), 1)
