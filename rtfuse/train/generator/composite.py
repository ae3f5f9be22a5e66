"""Three-way examples. No real dataset has all three modalities, so one is synthesized for each crop."""

from __future__ import annotations

from dataclasses import replace

import cv2
import numpy as np
from numpy.random import Generator

from rtfuse.evaluate.occlusions import generate_fractal_noise, to_image8
from rtfuse.frame import Image8
from rtfuse.train.generator.augment import Example, add_dolp_noise, add_warm_bodies, apply_tone_curve


def synthesize_dolp(rng: Generator, texture: Image8) -> tuple[Image8, Image8]:
    """Return a weak DoLP image with up to three panes or pools that show `texture`, and their mask."""
    side_px, surfaces = len(texture), np.zeros_like(texture)
    dolp = rng.uniform(2, 15) * (1 + 0.3 * generate_fractal_noise(rng, texture.shape, 64))
    for _ in range(rng.integers(4)):
        mask = np.zeros_like(texture)
        x, y = rng.uniform(0, side_px, 2)
        width, height = rng.uniform(0.08, 0.6, 2) * side_px
        box = (x, y), (width, height), rng.normal(0, 15)
        if rng.random() < 0.6:
            cv2.fillConvexPoly(mask, cv2.boxPoints(box).astype(np.int32), (255,))
        else:
            cv2.ellipse(mask, box, (255,), -1)
        opacity = cv2.GaussianBlur(mask, (0, 0), rng.uniform(0.5, 1.5)) * np.float32(1 / 255)
        surface = rng.uniform(40, 170) + np.float32(rng.uniform(0, 0.7)) * texture
        dolp += opacity * (surface - dolp)
        surfaces |= mask
    return to_image8(dolp), surfaces


def add_dolp(example: Example, texture: Image8, rng: Generator) -> Example:
    """Add a synthetic DoLP image to a thermal example.

    In 45% of examples it is black, so that the model does not forget thermal-only fusion.
    """
    clean = noisy = surfaces = np.zeros_like(texture)
    if rng.random() < 0.55:
        clean, surfaces = synthesize_dolp(rng, texture)
        noisy = clean
        if rng.random() < 0.6:
            clean, noisy = add_dolp_noise(clean, example.clean[0], rng)
    return replace(example.with_source(2, clean, noisy), surfaces=surfaces)


def add_thermal(example: Example, rng: Generator) -> Example:
    """Add a synthetic thermal image to a polarization example: S0 blurred and re-toned, plus warm bodies."""
    s0 = example.clean[0]
    blurred = cv2.GaussianBlur(
        apply_tone_curve(s0, rng.uniform(-0.3, 0.5), black=80), (0, 0), rng.uniform(1, 3)
    )
    thermal = to_image8(
        blurred + rng.uniform(-50, 30) + rng.uniform(2, 20) * generate_fractal_noise(rng, s0.shape, 128)
    )
    thermal, targets = add_warm_bodies(thermal, rng)
    return replace(example.with_source(1, thermal, thermal), targets=targets)
