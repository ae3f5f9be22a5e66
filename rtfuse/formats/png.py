"""PNG encoding, and a chunk filter that keeps libpng from printing warnings while decoding."""

from __future__ import annotations

import struct
import zlib

import cv2
import imagecodecs
import numpy as np

from rtfuse.frame import Pixels

SIGNATURE = b"\x89PNG\r\n\x1a\n"

_IMAGE_CHUNK_TYPES = (b"IHDR", b"PLTE", b"eXIf", b"IDAT", b"IEND")


def encode_png(pixels: Pixels) -> bytes:
    """Encode grey or BGR `pixels` of uint8 or uint16.

    Compression is most of a batch's CPU time. imagecodecs' libpng with one fixed filter and run-length
    matching takes under half the time of OpenCV's.
    """
    ordered = np.ascontiguousarray(pixels) if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)
    options = imagecodecs.PNG
    return bytes(
        imagecodecs.png_encode(ordered, level=1, strategy=options.STRATEGY.RLE, filter=options.FILTER.UP)
    )


def strip_ancillary_chunks(content: bytes) -> bytes:
    """Return the PNG with only `_IMAGE_CHUNK_TYPES`, and raise `ValueError` if one fails its CRC.

    Otherwise libpng prints warnings about colour profiles and corrupt chunks, which OpenCV cannot disable.
    """
    view, chunks, start, chunk_type = memoryview(content), [], len(SIGNATURE), b""
    while chunk_type != b"IEND":
        length, chunk_type = struct.unpack_from(">I4s", content, start)
        end = start + length + 12
        if chunk_type in _IMAGE_CHUNK_TYPES:
            if zlib.crc32(view[start + 4 : end - 4]) != struct.unpack_from(">I", content, end - 4)[0]:
                raise ValueError(f"CRC mismatch in chunk {chunk_type!r}")
            chunks.append(view[start:end])
        start = end
    return b"".join([SIGNATURE, *chunks])
