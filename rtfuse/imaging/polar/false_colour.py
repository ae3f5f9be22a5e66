"""Showing DoLP and AoLP as colour."""

from __future__ import annotations

import math
from functools import cache

import cv2
import numpy as np
from numpy import float32 as f32

from rtfuse.config.polar import ColourMap
from rtfuse.frame import Image8, Pixels
from rtfuse.imaging.polar.rows import Floats
from rtfuse.runtime.jit import as_readonly, inline, kernel, run_bands

_BRIGHTNESS_OF_DOLP = np.rint(255 * np.sqrt(np.linspace(0, 1, 256))).astype(np.uint8)
_COLOUR_MAPS = {"viridis": cv2.COLORMAP_VIRIDIS, "inferno": cv2.COLORMAP_INFERNO, "turbo": cv2.COLORMAP_TURBO}
_LUMA_OF_BGR = (0.114, 0.587, 0.299)


def colourise_dolp(dolp: Image8, colour_map: ColourMap) -> Image8:
    """Return `dolp` as BGR, or `dolp` itself for the map `grey`."""
    if colour_map == "grey":
        return dolp
    return np.asarray(cv2.applyColorMap(dolp, _COLOUR_MAPS[colour_map]), np.uint8)


def colourise_aolp(aolp_rad: Pixels, dolp: Image8) -> Image8:
    """Map AoLP to hue and the square root of DoLP to brightness, so that unpolarized light is black."""
    hue = _convert_to_hue(aolp_rad)
    hsv = cv2.merge([hue, np.full_like(hue, 255), cv2.LUT(dolp, _BRIGHTNESS_OF_DOLP)])
    return np.asarray(cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR), np.uint8)


def overlay_aolp(aolp_rad: Pixels, dolp: Image8, s0: Image8) -> Image8:
    """Tint the grey `s0` with the hue of AoLP, in proportion to `dolp`. The luma stays that of `s0`."""
    out = np.empty((*s0.shape, 3), np.uint8)
    planes = as_readonly(_convert_to_hue(aolp_rad)), as_readonly(dolp), as_readonly(s0)
    run_bands(_tint_rows, len(s0), *planes, _make_chroma_table(), out.reshape(len(s0), -1))
    return out


def _convert_to_hue(aolp_rad: Pixels) -> Pixels:
    return cv2.convertScaleAbs(aolp_rad, alpha=180 / math.pi)


@cache
def _make_chroma_table() -> Floats:
    """Return, for each 8-bit hue, its saturated BGR colour minus that colour's luma, from −1 to 1."""
    aolp_rad = np.radians(np.arange(256, dtype=f32) % 180)[None]
    colours = colourise_aolp(aolp_rad, np.full(aolp_rad.shape, 255, np.uint8))[0] / 255
    return np.asarray(colours - (colours @ _LUMA_OF_BGR)[:, None], f32)


@inline
def compute_tint_amplitude(luma: np.float32, dolp: np.float32) -> np.float32:
    """Return the chroma in grey levels for an 8-bit `luma` and `dolp`. Shadows keep some, to show the hue."""
    return min(dolp * f32(2 / 255), f32(1)) * min(f32(32) + f32(1.5) * luma, f32(160))


@kernel
def _tint_rows(
    start: int, stop: int, hue: Image8, dolp: Image8, s0: Image8, chroma: Floats, out: Image8
) -> None:
    width = s0.shape[1]
    amplitudes, levels = np.empty(width, f32), np.empty(3 * width, f32)
    for y in range(start, stop):
        hue_row, dolp_row, s0_row, out_row = hue[y], dolp[y], s0[y], out[y]
        for x in range(width):
            amplitudes[x] = compute_tint_amplitude(f32(s0_row[x]), f32(dolp_row[x]))
        for x in range(width):
            luma, amplitude, index = f32(s0_row[x]), amplitudes[x], hue_row[x]
            for channel in range(3):
                levels[3 * x + channel] = luma + amplitude * chroma[index, channel]
        for x in range(3 * width):
            out_row[x] = np.int32(min(max(levels[x] + f32(0.5), f32(0)), f32(255)))
