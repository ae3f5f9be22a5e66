"""Atomic writers for named arrays at full precision."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import cv2
import numpy as np

from rtfuse.errors import RtfuseError
from rtfuse.formats.files import write_atomically
from rtfuse.frame import Pixels


def write_npz(path: Path, arrays: Mapping[str, Pixels]) -> None:
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, **arrays)  # type: ignore[arg-type]


def write_float_tiff(path: Path, arrays: Mapping[str, Pixels]) -> None:
    """Write one uncompressed float32 page for each array, in order."""
    pages = [np.ascontiguousarray(array, np.float32) for array in arrays.values()]
    with write_atomically(path) as temporary_path:
        if not cv2.imwritemulti(str(temporary_path), pages, [cv2.IMWRITE_TIFF_COMPRESSION, 1]):
            raise RtfuseError(f"cannot write {path}; is the disk full?")
