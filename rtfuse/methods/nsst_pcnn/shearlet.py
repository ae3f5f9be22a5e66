"""The non-subsampled shearlet transform of Easley, Labate and Lim (2008).

An à trous pyramid of maximally flat filters splits the scales. Meyer windows over the slope of the frequency,
which are shears of one another, split each scale into directions. Every band has the image's size.
Bands are generated one at a time, since all 48 would take a gigabyte at five megapixels.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeAlias

import cv2
import numpy as np
from numpy.typing import NDArray

Plane: TypeAlias = NDArray[np.float32]

_HALF_BAND = np.array([-1, 0, 9, 16, 9, 0, -1], np.float32) / 32  # maximally flat, of order four
_MARGIN_PX = 32  # mirror padding, against the FFT's wrap-around


def _apply_low_pass(plane: Plane, level: int) -> Plane:
    taps = np.zeros((len(_HALF_BAND) - 1) * 2**level + 1, np.float32)
    taps[:: 2**level] = _HALF_BAND
    return np.asarray(cv2.sepFilter2D(plane, -1, taps, taps, borderType=cv2.BORDER_REFLECT), np.float32)


def split_scales(plane: Plane, levels: int) -> tuple[Plane, list[Plane]]:
    """Return the low band, and the detail bands from the finest to the coarsest."""
    details = []
    for level in range(levels):
        low = _apply_low_pass(plane, level)
        details.append(plane - low)
        plane = low
    return plane, details


def merge_scales(low: Plane, details: Sequence[Plane]) -> Plane:
    """Invert `split_scales`.

    For the low-pass T, the synthesis filters are T(3 − 2T) and (1 − T)(1 + 2T). They confine a change to
    a band to that band's frequencies.
    """
    for level, detail in reversed(list(enumerate(details))):
        low = detail + _apply_low_pass(3 * low + detail - 2 * _apply_low_pass(low + detail, level), level)
    return low


def _compute_pseudo_angles(shape: tuple[int, int]) -> Plane:
    """Return each frequency's direction from 0 to 1, linear in its slope: 1/4 along x, 3/4 along y."""
    fy = np.fft.fftfreq(shape[0]).astype(np.float32)[:, None]
    fx = np.fft.rfftfreq(shape[1]).astype(np.float32)
    with np.errstate(divide="ignore", invalid="ignore"):
        angles = np.where(np.abs(fy) <= fx, 1 + fy / fx, 3 - fx / fy) / 4
    return np.asarray(np.nan_to_num(angles), np.float32)


def split_directions(details: Plane, count: int) -> Iterator[Plane]:
    """Yield `count` directional bands of (n, h, w) `details`, by angle. They sum to `details`."""
    height, width = details.shape[1:]
    rows, columns = shape = tuple(cv2.getOptimalDFTSize(side + 2 * _MARGIN_PX) for side in (height, width))
    margins = (0, 0), (_MARGIN_PX, rows - height - _MARGIN_PX), (_MARGIN_PX, columns - width - _MARGIN_PX)
    spectra = np.fft.rfft2(np.pad(details, margins, "symmetric")).astype(np.complex64)
    # Each frequency lies between the centres of two adjacent windows, whose weights sum to 1.
    position = _compute_pseudo_angles((rows, columns)) * count
    lower_window, t = np.floor(position).astype(np.int8) % count, position % 1
    rising_weight = np.sin(np.float32(np.pi / 2) * t**4 * (35 + t * (-84 + t * (70 - 20 * t)))) ** 2
    falling_weight = 1 - rising_weight
    for direction in range(count):
        previous = (direction - 1) % count
        window = falling_weight * (lower_window == direction) + rising_weight * (lower_window == previous)
        bands = np.fft.irfft2(spectra * window, shape)
        yield np.ascontiguousarray(bands[:, _MARGIN_PX:, _MARGIN_PX:][:, :height, :width], np.float32)
