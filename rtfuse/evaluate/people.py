"""Masks of people, from class index images or from a CSV file of bounding boxes."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from rtfuse.errors import InputError
from rtfuse.formats.images import IMAGE_SUFFIXES, list_images, read_image
from rtfuse.frame import Image8, Pixels, format_size
from rtfuse.schema import read_text

PERSON_CLASS = 2
"""The class index of people in label images, unless stated otherwise."""

Box = tuple[int, int, int, int]
Mask = NDArray[np.bool_]

_CORNER_COLUMNS = ("x0", "y0", "x1", "y1")


def read_person_boxes(path: Path) -> dict[str, list[Box]]:
    """Return the boxes in the columns `name,x0,y0,x1,y1` by stem, except another `class` or `camera`."""
    boxes: dict[str, list[Box]] = {}
    text = read_text(path)
    reader = csv.reader(io.StringIO(text), delimiter=max(",;\t", key=text.lstrip().partition("\n")[0].count))
    rows = ([cell.strip() for cell in cells] for cells in reader if any(map(str.strip, cells)))
    columns = [column.casefold() for column in next(rows, ())]
    for cells in rows:
        try:
            row = dict(zip(columns, cells, strict=True))
            name, (x0, y0, x1, y1) = row["name"], (round(float(row[key])) for key in _CORNER_COLUMNS)
            if x1 <= x0 or y1 <= y0:
                raise ValueError("empty box")
        except (KeyError, OverflowError, ValueError) as error:
            raise InputError(
                f"{path}, line {reader.line_num} is not a box; give columns headed "
                "name,x0,y0,x1,y1, in pixels, with x0 < x1 and y0 < y1"
            ) from error
        if row.get("class", "person").casefold() == "person" and row.get("camera", "ir") == "ir":
            stem = Path(name).stem if Path(name).suffix.lower() in IMAGE_SUFFIXES else name
            boxes.setdefault(stem, []).append((max(x0, 0), max(y0, 0), max(x1, 0), max(y1, 0)))
    return boxes


def segment_boxes(thermal: Image8, boxes: Iterable[Box]) -> list[Mask]:
    """Return, for each box, the mask of its pixels above Otsu's threshold."""
    masks = []
    for x0, y0, x1, y1 in boxes:
        mask = np.zeros(thermal.shape, np.bool_)
        if (region := thermal[y0:y1, x0:x1]).size:
            mask[y0:y1, x0:x1] = region > cv2.threshold(region, 0, 255, cv2.THRESH_OTSU)[0]
        masks.append(mask)
    return masks


def split_labels(labels: Pixels) -> list[Mask]:
    """Return one mask for each connected region of `PERSON_CLASS` in the class index image `labels`."""
    count, components = cv2.connectedComponents((labels == PERSON_CLASS).view(np.uint8))
    return [components == index for index in range(1, count)]


def dilate_mask(mask: Mask, radius_px: int) -> Mask:
    return cv2.dilate(mask.view(np.uint8), np.ones((2 * radius_px + 1,) * 2, np.uint8)) > 0


def read_labels(path: Path, shape: tuple[int, ...]) -> Image8:
    """Read a class index image for a sample whose grey images have `shape`."""
    labels = read_image(path)
    if labels.shape != shape or labels.dtype != np.uint8:
        raise InputError(
            f"{path} is {labels.dtype} of shape {labels.shape}, which does not fit its sample; "
            f"save class indices as 8-bit grey, {format_size((shape[1], shape[0]))}"
        )
    return labels


class PersonLabels:
    """The people of a dataset: a directory of class index images, or a CSV file of boxes, by sample name."""

    def __init__(self, path: Path) -> None:
        self._label_paths = {file.stem: file for file in list_images(path)} if path.is_dir() else {}
        self._boxes = {} if path.is_dir() else read_person_boxes(path)

    def get_masks(self, name: str, thermal: Image8) -> list[Mask]:
        if name in self._label_paths:
            return split_labels(read_labels(self._label_paths[name], thermal.shape))
        return segment_boxes(thermal, self._boxes.get(name, ()))
