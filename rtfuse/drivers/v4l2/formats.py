"""The V4L2 pixel formats that rtfuse reads."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from rtfuse.errors import FrameDropped
from rtfuse.formats.decoding import decode_jpeg, read_jpeg_header
from rtfuse.frame import Pixels


@dataclass(frozen=True, slots=True)
class BufferLayout:
    """The memory layout of pixels in a kernel buffer."""

    bytes_per_pixel: int
    """In the first plane; 0 for JPEG."""
    bit_depth: int = 8
    colour: bool = False
    to_bgr: int | None = None
    """OpenCV's conversion code."""
    chroma_rows: float = 0.0
    """Chroma rows after the first plane, per row of that plane."""

    def decode_frame(self, data: NDArray[np.uint8], size: tuple[int, int], stride_bytes: int) -> Pixels:
        """Decode `data` into a new array of `size`, or raise `FrameDropped` if it is short or corrupt."""
        if not self.bytes_per_pixel:
            return _decode_jpeg(data, size)
        rows, row_bytes = int(size[1] * (1 + self.chroma_rows)), size[0] * self.bytes_per_pixel
        stride_bytes = max(stride_bytes, row_bytes)
        if data.size < (rows - 1) * stride_bytes + row_bytes:
            raise FrameDropped("incomplete")
        pixels: Pixels = np.ndarray((rows, row_bytes), np.uint8, data, strides=(stride_bytes, 1))
        if self.bit_depth > 8:
            return pixels.copy().view("<u2")
        if self.bytes_per_pixel > 1:
            pixels = pixels.reshape(rows, -1, self.bytes_per_pixel)
        return pixels.copy() if self.to_bgr is None else cv2.cvtColor(pixels, self.to_bgr)


def _decode_jpeg(data: NDArray[np.uint8], size: tuple[int, int]) -> Pixels:
    with suppress(ValueError):
        if data.size and read_jpeg_header(data)[0] == size:
            return decode_jpeg(data)
    raise FrameDropped("corrupt")


LAYOUTS = {  # in order of preference
    "BGR3": BufferLayout(3, colour=True),
    "YUYV": BufferLayout(2, colour=True, to_bgr=cv2.COLOR_YUV2BGR_YUYV),
    "UYVY": BufferLayout(2, colour=True, to_bgr=cv2.COLOR_YUV2BGR_UYVY),
    "NV12": BufferLayout(1, colour=True, to_bgr=cv2.COLOR_YUV2BGR_NV12, chroma_rows=0.5),
    "YU12": BufferLayout(1, colour=True, to_bgr=cv2.COLOR_YUV2BGR_I420, chroma_rows=0.5),
    "RGB3": BufferLayout(3, colour=True, to_bgr=cv2.COLOR_RGB2BGR),
    "MJPG": BufferLayout(0, colour=True),
    "Y16": BufferLayout(2, 16),
    "Y14": BufferLayout(2, 14),
    "Y12": BufferLayout(2, 12),
    "Y10": BufferLayout(2, 10),
    "GREY": BufferLayout(1),
}
