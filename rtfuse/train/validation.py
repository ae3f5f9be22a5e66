"""The validation scores of a method that fuses whole images."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from rtfuse.errors import InputError
from rtfuse.evaluate.inputs import crop_centre
from rtfuse.evaluate.metrics import score
from rtfuse.frame import Image8
from rtfuse.schema import Modality
from rtfuse.train.samples import TrainingSample

METRICS = ("Qabf", "MS_SSIM", "SCD", "VIF", "EN", "SD", "Nabf")


def score_fusion(
    fuse: Callable[[TrainingSample], Image8],
    samples: Sequence[TrainingSample],
    modality: Modality | None = None,
) -> dict[str, float]:
    """Return the mean `METRICS` of `fuse` against the base and `modality`, over the samples that have it.

    Without `modality`, each sample is scored against thermal if present, else DoLP.
    """
    scores = []
    for full_sample in samples:
        sample = full_sample.map_images(crop_centre)  # bounds the time and memory of a validation
        secondary = sample.images.get(modality or ("dolp" if sample.thermal is None else "thermal"))
        if secondary is not None:
            scores.append(score(secondary, sample.base, fuse(sample), METRICS))
    if not scores:
        raise InputError(f"no validation sample has {modality or 'thermal or dolp'}; add such inputs")
    return {metric: float(np.mean([sample_scores[metric] for sample_scores in scores])) for metric in METRICS}
