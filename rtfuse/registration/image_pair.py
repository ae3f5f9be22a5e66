"""Two cameras' simultaneous images, as pyramids for comparison at any scale."""

from __future__ import annotations

import math
from typing import NamedTuple

import cv2
import numpy as np

from rtfuse.frame import Pixels, get_size_wh
from rtfuse.geometry import Points, Size
from rtfuse.imaging.colour import to_grey
from rtfuse.imaging.warp import remap_pixels
from rtfuse.registration.orientation import Float32Array

_MAX_FLOAT_LEVEL_PIXELS = 1_000_000


class ImagePyramid:
    """A Gaussian pyramid whose levels are computed on first use."""

    def __init__(self, pixels: Pixels) -> None:
        self.size = get_size_wh(pixels)
        self._levels = [_convert_to_grey(pixels)]

    def get_level(self, downscale: float) -> tuple[Float32Array, int]:
        """Return the coarsest level that is not coarser than `downscale`, and its pixel pitch."""
        index = max(0, math.floor(math.log2(downscale) + 0.25))
        while len(self._levels) <= index:
            finer = self._levels[-1]
            # Averaging a dark image reveals edges below one grey level, which integer levels would lose.
            keep_dtype = finer.size > _MAX_FLOAT_LEVEL_PIXELS
            self._levels.append(cv2.pyrDown(finer if keep_dtype else finer.astype(np.float32, copy=False)))
        return self._levels[index].astype(np.float32, copy=False), 1 << index

    def sample(self, mesh: Points, size: Size, downscale: float) -> Float32Array:
        """Resample the image at the positions in `mesh`, which are about `downscale` pixels apart."""
        pixels, step = self.get_level(downscale)
        return remap_pixels(pixels, (mesh / step).astype(np.float32), size)


def _convert_to_grey(pixels: Pixels) -> Pixels:
    """Integer counts are not scaled, since edges are normalized locally; other types are scaled to 0-255."""
    if pixels.dtype not in (np.uint8, np.uint16):
        pixels = pixels.astype(np.float32)
        is_finite = np.isfinite(pixels)
        pixels[~is_finite] = np.median(pixels[is_finite]) if is_finite.any() else 0
        pixels = (pixels - pixels.min()) * np.float32(255 / (float(np.ptp(pixels)) or 1))
    return to_grey(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


class ImagePair(NamedTuple):
    camera: ImagePyramid
    reference: ImagePyramid

    @classmethod
    def from_pixels(cls, camera: Pixels, reference: Pixels) -> ImagePair:
        return cls(ImagePyramid(camera), ImagePyramid(reference))
