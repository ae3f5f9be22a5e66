"""The supported GenICam pixel formats, and their decoding."""

from __future__ import annotations

import re
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from rtfuse.drivers.gige.buffer_pool import acquire_pooled_array
from rtfuse.errors import FrameDropped
from rtfuse.frame import PixelFormat, Pixels, Role
from rtfuse.imaging.packed import Packing, count_packed_bytes, unpack12


@dataclass(frozen=True, slots=True)
class WireFormat:
    """The memory layout of pixels in a camera's buffer."""

    pixel_format: PixelFormat
    bit_depth: int
    channels: int = 1
    packing: Packing | None = None
    to_bgr: int | None = None
    """OpenCV's conversion code."""
    masked: bool = False
    """The bits above `bit_depth` are undefined, and must be cleared."""

    def decode_frame(self, data: NDArray[np.uint8], size_wh: tuple[int, int], padding: int = 0) -> Pixels:
        """Return the pixels: a view of `data` if no conversion is needed. `padding` bytes follow each row."""
        row_samples, height = size_wh[0] * self.channels, size_wh[1]
        dtype = np.dtype(np.uint8 if self.bit_depth == 8 else np.uint16)
        row_bytes = count_packed_bytes(row_samples) if self.packing else row_samples * dtype.itemsize
        frame_bytes = count_packed_bytes(row_samples * height) if self.packing else row_bytes * height
        if data.size < frame_bytes + padding * (height - 1):
            raise FrameDropped("incomplete")
        pixels: Pixels
        if self.packing:
            stride_bytes = row_bytes + padding if padding else None
            out = acquire_pooled_array((height, row_samples))
            pixels = unpack12(data, (row_samples, height), self.packing, stride_bytes=stride_bytes, out=out)
        else:
            pixels = np.ndarray(
                (height, row_samples), dtype, data, strides=(row_bytes + padding, dtype.itemsize)
            )
        if self.channels > 1:
            pixels = pixels.reshape(height, -1, self.channels)
        if self.masked:
            return pixels & (1 << self.bit_depth) - 1
        return np.ascontiguousarray(pixels) if self.to_bgr is None else cv2.cvtColor(pixels, self.to_bgr)


# Bit depth and packing by format name suffix, in order of increasing bandwidth.
_DEPTHS: dict[str, tuple[int, Packing | None]] = {
    "8": (8, None),
    "12p": (12, "12p"),
    "12Packed": (12, "12Packed"),
    "14": (14, None),
    "16": (16, None),
    "12": (12, None),
    "10": (10, None),
}
# OpenCV names a Bayer pattern from its second row and column.
_BAYER = {
    "BayerRG": cv2.COLOR_BayerBG2BGR,
    "BayerBG": cv2.COLOR_BayerRG2BGR,
    "BayerGR": cv2.COLOR_BayerGB2BGR,
    "BayerGB": cv2.COLOR_BayerGR2BGR,
}


def _make_format_family(
    prefix: str, pixel_format: PixelFormat, channels: int = 1, to_bgr: int | None = None
) -> dict[str, WireFormat]:
    return {
        prefix + suffix: WireFormat(pixel_format, depth, channels, packing, to_bgr, masked=depth == 14)
        for suffix, (depth, packing) in _DEPTHS.items()
    }


def get_supported_formats(role: Role, model: str) -> dict[str, WireFormat]:
    """Return the usable formats for `role` and `model` by GenICam name, in order of preference."""
    if role == "thermal":
        return _make_format_family("Mono", "mono")
    if role == "visible":
        formats: dict[str, WireFormat] = {}
        for prefix, code in _BAYER.items():
            formats |= _make_format_family(prefix, "bgr", to_bgr=code)
        formats["BGR8"] = formats["BGR8Packed"] = WireFormat("bgr", 8, 3)
        formats["RGB8"] = formats["RGB8Packed"] = WireFormat("bgr", 8, 3, to_bgr=cv2.COLOR_RGB2BGR)
        return formats | _make_format_family("Mono", "mono")
    colour_formats = _make_format_family("BayerRG", "polar_colour")
    if re.search(r"-Q[A-Z]?$", model):  # its Mono formats would be luma, made from neighbouring angles
        return colour_formats | _make_format_family("PolarizeMono", "polar_colour")
    angle_formats = _make_format_family("PolarizedAngles_0d_45d_90d_135d_Mono", "polar_angles", channels=4)
    return (
        _make_format_family("PolarizeMono", "polar_mono")
        | _make_format_family("Mono", "polar_mono")
        | angle_formats
        | colour_formats
    )


def is_polarization_model(model: str) -> bool:
    """Return whether `model` has Lucid's -P or -Q suffix: PHX050S-P, PHX050S1-QC, TRI050S-PC."""
    return bool(re.match(r"(PHX|TRI)050S\d?-[PQ]", model))
