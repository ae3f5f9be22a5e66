"""Quality metrics for the fusion of two sources. `docs/evaluation.md` defines each."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from rtfuse.errors import InputError
from rtfuse.evaluate import edges, fmi, information, structure
from rtfuse.frame import Image8, format_size, get_size_wh
from rtfuse.imaging.colour import to_grey

METRICS = ("EN", "SD", "SF", "AG", "MI", "SCD", "Qabf", "Nabf", "VIF", "SSIM", "MS_SSIM", "FMI")
MIN_SIDE_PX = 44  # the coarsest scales of VIF and MS_SSIM must contain one window

# Metrics that share intermediate results are computed together, from the stacked images A, B and F.
_METRIC_GROUPS: dict[tuple[str, ...], Callable[[NDArray[np.uint8]], Sequence[float]]] = {
    ("EN", "MI"): information.compute_en_and_mi,
    ("SD", "SCD"): information.compute_sd_and_scd,
    ("SF", "AG"): lambda images: edges.compute_sf_and_ag(images[2]),
    ("Qabf",): lambda images: [edges.compute_qabf(images)],
    ("Nabf",): lambda images: [edges.compute_nabf(images)],
    ("VIF",): lambda images: [structure.compute_vif(images)],
    ("SSIM", "MS_SSIM"): structure.compute_ssim_and_mef_ssim,
    ("FMI",): lambda images: [fmi.compute_fmi(images)],
}


def score(a: Image8, b: Image8, fused: Image8, metrics: Collection[str] = METRICS) -> dict[str, float]:
    """Return `metrics` for the sources `a` and `b` and the result `fused`: uint8, grey or BGR, of one size.

    Colour images are scored by their luma. The call runs on one core and releases the GIL.
    """
    images = _validate_and_stack(a, b, fused)
    scores: dict[str, float] = {}
    for names, compute in _METRIC_GROUPS.items():
        if any(name in metrics for name in names):
            scores.update(zip(names, compute(images), strict=True))
    return {name: float(scores[name]) for name in metrics}


def _validate_and_stack(*images: Image8) -> NDArray[np.uint8]:
    if any(image.dtype != np.uint8 for image in images):
        raise InputError("the metrics are defined on 8-bit images; save the result with 8 bits")
    sizes = [get_size_wh(image) for image in images]
    if len(set(sizes)) > 1:
        a, b, fused = map(format_size, sizes)
        raise InputError(f"the sources are {a} and {b} but the result is {fused}; they must be of one size")
    if min(sizes[0]) < MIN_SIDE_PX:
        raise InputError(
            f"{format_size(sizes[0])} is too small to score; use at least {MIN_SIDE_PX} pixels a side"
        )
    return np.ascontiguousarray(np.stack([to_grey(image) for image in images]))


def compute_flicker(mean_levels: Sequence[float]) -> float:
    """Return the mean absolute change of a video's mean grey level between consecutive frames."""
    return float(np.abs(np.diff(mean_levels)).mean())
