"""Synthetic smoke and glare over a grey image, for training and for measuring lost contrast."""

from __future__ import annotations

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.random import Generator

from rtfuse.frame import Image8, Pixels

_DOWNSCALE = 4  # occlusions are smooth, so they are rendered at 1/4 scale and upsampled


def to_image8(levels: Pixels) -> Image8:
    """Round and clip float grey `levels` to uint8."""
    return np.clip(levels + np.float32(0.5), 0, 255).astype(np.uint8)


def generate_fractal_noise(rng: Generator, shape: Sequence[int], feature_px: float) -> Pixels:
    """Return smooth noise of about unit variance: up to four octaves, the coarsest of size `feature_px`."""
    height, width = shape
    field: Pixels = np.zeros((1, 1), np.float32)
    for octave in range(4):
        if octave and feature_px < 2**octave * 2:
            break
        rows, columns = (int(side * 2**octave / feature_px) + 2 for side in (height, width))
        field = cv2.resize(field, (columns, rows), interpolation=cv2.INTER_CUBIC)
        field = field + 0.5**octave * rng.standard_normal((rows, columns), np.float32)
    return cv2.resize(field, (width, height), interpolation=cv2.INTER_CUBIC)


def _compute_ellipse_distances(
    rng: Generator, shape: Sequence[int], centre_xy: Sequence[float], radius_px: float
) -> Pixels:
    """Return each coarse pixel's distance from the centre of a random ellipse whose boundary is at 1."""
    y, x = (np.arange(0, side, _DOWNSCALE, dtype=np.float32) for side in shape)
    y, x = (y[:, None] - float(centre_xy[1])) / float(radius_px), (x - float(centre_xy[0])) / float(radius_px)
    stretch, skew = rng.uniform(0.65, 1.5), rng.uniform(-0.5, 0.5)
    distances: Pixels = np.hypot(x / stretch + skew * y, y * stretch)
    return distances


def _upsample_to_image(coarse: Pixels, image: Image8) -> Pixels:
    return cv2.resize(coarse, image.shape[::-1])


def add_smoke(
    image: Image8, rng: Generator, centre_xy: Sequence[float], radius_px: float
) -> tuple[Image8, Pixels]:
    """Return `image` under a plume of random brightness, and the plume's opacity from 0 to 1.

    A large `radius_px` gives fog.
    """
    distances = _compute_ellipse_distances(rng, image.shape, centre_xy, radius_px)
    density_noise, brightness_noise = (
        generate_fractal_noise(rng, distances.shape, radius_px / _DOWNSCALE) for _ in range(2)
    )
    depth = np.maximum(1.2 - distances + rng.uniform(0.1, 0.35) * density_noise, 0)
    opacity = _upsample_to_image(1 - np.exp(-rng.uniform(2, 14) * depth * depth), image)
    smoke_level = _upsample_to_image(255 * rng.random() ** 0.6 + rng.uniform(2, 20) * brightness_noise, image)
    return to_image8(image + opacity * (smoke_level - image)), opacity


def add_glare(
    image: Image8, rng: Generator, centre_xy: Sequence[float], radius_px: float
) -> tuple[Image8, Pixels]:
    """Return `image` with a lamp's bloom, from faint to saturating, and the bloom's opacity from 0 to 1."""
    distances = _compute_ellipse_distances(rng, image.shape, centre_xy, radius_px)
    bloom = _upsample_to_image(rng.uniform(60, 500) / (1 + 1.5 * distances * distances) ** 2, image)
    return to_image8(image + bloom), np.minimum(bloom / 255, 1)
