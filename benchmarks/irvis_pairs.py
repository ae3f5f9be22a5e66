"""The thermal and visible test pairs that fusion is scored on, and mean scores over pairs."""

from collections.abc import Callable, Iterable
from functools import cache

import numpy as np

from benchmarks.harness import get_data_directory
from rtfuse.evaluate.metrics import score
from rtfuse.formats.images import list_images, read_image
from rtfuse.frame import Image8
from rtfuse.imaging.colour import to_grey

DATASETS = ("tno", "roadscene", "msrs")
METRICS = ("Qabf", "MS_SSIM", "SCD", "VIF", "EN", "SD", "AG", "Nabf")

FuseFunction = Callable[[Image8, Image8], Image8]
"""Maps a thermal or DoLP image and the grey base to the fused image."""


@cache
def load_images(dataset: str, subdirectory: str) -> dict[str, Image8]:
    """Return the grey test images of `dataset` in `ir`, `vis` or `label`, by file stem."""
    directory = get_data_directory() / "irvis" / dataset / "test" / subdirectory
    return {path.stem: to_grey(read_image(path)) for path in list_images(directory)}


def load_pairs(dataset: str) -> list[tuple[Image8, Image8]]:
    """Return the (thermal, visible) test pairs of `dataset`."""
    visible = load_images(dataset, "vis")
    return [(thermal, visible[stem]) for stem, thermal in load_images(dataset, "ir").items()]


def average_scores(scores: Iterable[dict[str, float]]) -> dict[str, float]:
    rows = list(scores)
    return {metric: round(float(np.mean([row[metric] for row in rows])), 4) for metric in METRICS}


def score_pairs(fuse: FuseFunction, pairs: Iterable[tuple[Image8, Image8]]) -> dict[str, float]:
    """Return the mean `METRICS` of `fuse` over `pairs`."""
    return average_scores(score(*pair, fuse(*pair), METRICS) for pair in pairs)
