"""What an observer gains from fusion, and what it takes from the base image. Images are grey or BGR."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from rtfuse.evaluate.people import Mask, dilate_mask
from rtfuse.frame import Image8, Pixels
from rtfuse.imaging.colour import to_bgr, to_grey

PERSON_METRICS = ("person_contrast", "person_contrast_p10", "person_clipped", "person_halo")
SKY_CHANGE, KEPT_CONTRAST = "sky_change", "kept_contrast"

_MIN_PERSON_AREA_PX = 80
_GAP_PX, _RING_PX, _OUTER_GAP_PX, _OUTER_RING_PX = 3, 12, 24, 40
_CLIPPED_LIGHTNESS = 97
_MIN_SKY_FRACTION, _MIN_SKY_LIGHTNESS = 0.03, 60
_MIN_STRUCTURE_STD = 8


class PersonScores(NamedTuple):
    contrast: float
    """The mean CIELAB distance from the ring around the person, over that in the better source."""
    clipped: float
    """The fraction of the person's pixels that are white in the result and in neither source."""
    halo: float
    """How much more L* changed in that ring than in one farther out."""


def _to_lab(image: Image8) -> Pixels:
    return cv2.cvtColor(to_bgr(image) * np.float32(1 / 255), cv2.COLOR_BGR2Lab)


def measure_people(thermal: Image8, base: Image8, fused: Image8, masks: Sequence[Mask]) -> list[PersonScores]:
    """Return the scores of each person in `masks` who is large enough and not enclosed by others."""
    if not masks:
        return []
    anyone = np.logical_or.reduce(masks)
    gaps = dilate_mask(anyone, _GAP_PX), dilate_mask(anyone, _OUTER_GAP_PX)
    scores = []
    for full_mask in masks:
        if np.count_nonzero(full_mask) < _MIN_PERSON_AREA_PX:
            continue
        x, y, width, height = cv2.boundingRect(full_mask.view(np.uint8))
        window = np.s_[
            max(y - _OUTER_RING_PX, 0) : y + height + _OUTER_RING_PX,
            max(x - _OUTER_RING_PX, 0) : x + width + _OUTER_RING_PX,
        ]
        mask = full_mask[window]
        ring = dilate_mask(mask, _RING_PX) & ~gaps[0][window]
        outer_ring = dilate_mask(mask, _OUTER_RING_PX) & ~gaps[1][window]
        if not (ring.any() and outer_ring.any()):
            continue
        labs = [_to_lab(image[window]) for image in (thermal, base, fused)]
        *source_contrasts, contrast = (
            float(np.linalg.norm(lab[mask] - lab[ring].mean(0), axis=1).mean()) for lab in labs
        )
        *is_source_white, is_white = (lab[mask][:, 0] > _CLIPPED_LIGHTNESS for lab in labs)
        change = labs[2][..., 0] - labs[1][..., 0]
        scores.append(
            PersonScores(
                contrast / max(*source_contrasts, 1e-3),
                float(np.mean(is_white & ~np.any(is_source_white, 0))),
                float(change[ring].mean() - change[outer_ring].mean()),
            )
        )
    return scores


def summarize_people(people: Sequence[PersonScores]) -> dict[str, float]:
    """Return `PERSON_METRICS`, or nothing without `people`."""
    if not people:
        return {}
    contrasts, clipped, halos = np.transpose(people)
    values = contrasts.mean(), np.percentile(contrasts, 10), clipped.mean(), halos.mean()
    return dict(zip(PERSON_METRICS, map(float, values), strict=True))


def measure_sky_change(thermal: Image8, base: Image8, fused: Image8) -> float | None:
    """Return the mean change of L* where `base` is bright and `thermal` cold and flat; None without a sky."""
    smooth = cv2.GaussianBlur(thermal, (0, 0), 2)
    is_flat = cv2.morphologyEx(smooth, cv2.MORPH_GRADIENT, np.ones((15, 15), np.uint8)) < 16
    lightness = _to_lab(base)[..., 0]
    is_sky = is_flat & (smooth < np.percentile(smooth, 35)) & (lightness > _MIN_SKY_LIGHTNESS)
    if is_sky.mean() <= _MIN_SKY_FRACTION:
        return None
    return float(np.abs(_to_lab(fused)[..., 0] - lightness)[is_sky].mean())


def measure_kept_contrast(base: Image8, fused: Image8) -> float | None:
    """Return the fraction of `base`'s contrast in `fused`, at the worst of three scales; None if it is flat.

    It is the mean, over the windows in which `base` has structure, of the regression slope of `fused` on
    `base`, limited to 1 so that a gain in one window hides no loss in another.
    """
    x, y = (to_grey(image).astype(np.float32) - 128 for image in (base, fused))
    fractions = []
    for side_px in (9, 33, 129):
        mean_x, mean_y, mean_xx, mean_xy = (cv2.blur(z, (side_px, side_px)) for z in (x, y, x * x, x * y))
        variance, covariance = mean_xx - mean_x * mean_x, mean_xy - mean_x * mean_y
        if (has_structure := variance >= _MIN_STRUCTURE_STD**2).any():
            fractions.append(float(np.minimum(covariance[has_structure] / variance[has_structure], 1).mean()))
    return min(fractions, default=None)
