"""Telling a camera that has no image from one that sees a dark or featureless scene."""

from __future__ import annotations

import cv2
import numpy as np

from rtfuse.frame import Pixels

_MAX_BLANK_RANGE = 3  # in counts: the error that JPEG and H.264 add to a constant image
_SUBSAMPLE_INDEX = np.s_[::16, ::16]
_OVERLAY_HEIGHT_FRACTION = 0.15
_MIN_TEXT_CONTRAST = 64
_MIN_GLYPH_HEIGHT_PX = 7
_MIN_GLYPH_COUNT = 4  # HH:MM


def is_blank_image(pixels: Pixels) -> bool:
    """Return whether `pixels` is uniform, apart from top and bottom margins with a camera's text overlay."""
    margin_px = round(len(pixels) * _OVERLAY_HEIGHT_FRACTION)
    centre = pixels[margin_px : len(pixels) - margin_px]
    # The subsample can miss a small light at night, so the whole centre confirms it.
    if not (_is_uniform(centre[_SUBSAMPLE_INDEX]) and _is_uniform(centre)):
        return False
    if _is_uniform(pixels):
        return True
    margins = pixels[:margin_px], pixels[len(pixels) - margin_px :]
    return pixels.dtype == np.uint8 and any(_has_text_line(margin, centre[0, 0]) for margin in margins)


def _is_uniform(pixels: Pixels) -> bool:
    """Return whether each channel of `pixels` is constant, whatever its level."""
    # Reducing one axis at a time is vectorized; reducing both at once is not.
    value_range = pixels.max(axis=0).max(axis=0) - pixels.min(axis=0).min(axis=0)
    return bool(np.all(value_range <= (0 if pixels.dtype.kind == "f" else _MAX_BLANK_RANGE)))


def _has_text_line(pixels: Pixels, background: Pixels) -> bool:
    """Return whether `pixels` has a row of upright shapes of one height. Lights are round or scattered."""
    channels = zip(cv2.split(pixels), np.ravel(background), strict=True)
    contrast = np.max([cv2.absdiff(plane, np.full_like(plane, level)) for plane, level in channels], axis=0)
    mask = contrast > max(int(contrast.max()) // 2, _MIN_TEXT_CONTRAST)
    _, tops, widths, heights, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))[2][1:].T
    is_glyph = (heights >= _MIN_GLYPH_HEIGHT_PX) & (widths < 0.9 * heights)
    _, counts = np.unique(np.stack([tops, heights])[:, is_glyph], axis=1, return_counts=True)
    return bool(counts.max(initial=0) >= _MIN_GLYPH_COUNT)
