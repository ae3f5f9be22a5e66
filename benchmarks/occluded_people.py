"""The contrast of people in a fused image, with synthetic smoke or glare over them in the visible image."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import cv2
import numpy as np

from rtfuse.evaluate.occlusions import add_glare, add_smoke
from rtfuse.evaluate.people import dilate_mask
from rtfuse.frame import Image8

_MIN_AREA_PX = 100
_GAP_PX, _SURROUND_PX = 3, 15


def measure_occluded_contrasts(
    fuse: Callable[[Image8, Image8], Image8],
    scenes: Iterable[tuple[Image8, Image8, Image8]],
    rounds: int = 1,
) -> dict[str, list[float]]:
    """Return, for `smoke` and `glare`, each person's mean grey level minus that of their surroundings.

    A scene is a thermal image, a grey visible image and a uint8 mask of people; `fuse` takes the first two.
    Each round gives every person a new occlusion of each kind. The occlusions are the same on every call.
    """
    rng = np.random.default_rng(0)
    contrasts: dict[str, list[float]] = {"smoke": [], "glare": []}
    for thermal, visible, person_mask in scenes:
        label_count, labels, boxes, centres = cv2.connectedComponentsWithStats(person_mask)
        background = ~dilate_mask(person_mask > 0, _GAP_PX)
        for label in range(1, label_count):
            *_, width, height, area = boxes[label]
            if area < _MIN_AREA_PX:
                continue
            person = labels == label
            surround = dilate_mask(person, _SURROUND_PX) & background
            for kind, add_occlusion in (("smoke", add_smoke), ("glare", add_glare)) * rounds:
                radius_px = (max(width, height) + _SURROUND_PX) * rng.uniform(0.8, 2.5)
                centre_xy = centres[label] + rng.normal(0, 0.2 * radius_px, 2)
                fused = fuse(thermal, add_occlusion(visible, rng, centre_xy, radius_px)[0])
                contrasts[kind].append(float(fused[person].mean() - fused[surround].mean()))
    return contrasts


def average_lowest_decile(contrasts: list[float]) -> float:
    return float(np.mean(sorted(contrasts)[: max(1, len(contrasts) // 10)]))
