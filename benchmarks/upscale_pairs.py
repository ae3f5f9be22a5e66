"""Registered pairs with the thermal image reduced by area averaging, as a small core would sample it."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import cv2

from benchmarks.harness import get_data_directory
from rtfuse.formats.images import list_images, read_image
from rtfuse.frame import Image8, get_size_wh
from rtfuse.imaging.colour import to_grey

DATASETS = ("tno", "roadscene", "msrs", "flir")
_FIRST_EXCLUDED_FRAME = 8800  # later RoadScene training frames lie among the scenes of flir/test


class ReducedPair(NamedTuple):
    expected: Image8
    thermal: Image8
    guide: Image8


def reduce_image(image: Image8, scale: int) -> Image8:
    return cv2.resize(image, None, fx=1 / scale, fy=1 / scale, interpolation=cv2.INTER_AREA)


def enlarge_bicubic(pair: ReducedPair) -> Image8:
    return cv2.resize(pair.thermal, get_size_wh(pair.guide), interpolation=cv2.INTER_CUBIC)


def iter_reduced_pairs(dataset: str, split: str, scale: int, step: int = 1) -> Iterator[ReducedPair]:
    """Yield every `step`-th pair of `split`, cropped to multiples of `scale`."""
    directory = get_data_directory() / "irvis" / dataset / split
    visible_paths = {path.stem: path for path in list_images(directory / "vis")}
    for path in list_images(directory / "ir")[::step]:
        frame = re.fullmatch(r"FLIR_(\d+)", path.stem)
        if (dataset, split) == ("roadscene", "train") and frame and int(frame[1]) >= _FIRST_EXCLUDED_FRAME:
            continue
        thermal, guide = (to_grey(read_image(source)) for source in (path, visible_paths[path.stem]))
        crop = tuple(slice(side // scale * scale) for side in thermal.shape)
        yield ReducedPair(thermal[crop], reduce_image(thermal[crop], scale), guide[crop])
