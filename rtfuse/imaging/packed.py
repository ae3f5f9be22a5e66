"""Unpacking 12-bit pixel formats that store two pixels in three bytes."""

from __future__ import annotations

from typing import Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

from rtfuse.errors import InputError
from rtfuse.frame import format_size
from rtfuse.runtime.jit import as_readonly, inline, kernel, run_bands

Packing: TypeAlias = Literal["12p", "12Packed"]
"""`12p` (GenICam) is little-endian; `12Packed` (GigE Vision) has both low nibbles in the middle byte."""


def count_packed_bytes(pixel_count: int) -> int:
    return (3 * pixel_count + 1) // 2


def unpack12(
    data: bytes | bytearray | memoryview | NDArray[np.uint8],
    size_wh: tuple[int, int],
    packing: Packing,
    *,
    stride_bytes: int | None = None,
    out: NDArray[np.uint16] | None = None,
) -> NDArray[np.uint16]:
    """Unpack a contiguous buffer to low-aligned (h, w) counts. Bytes after the last pixel are ignored.

    `stride_bytes` is the distance between the starts of padded rows. Without it the pixels form one
    stream, so a row of odd width ends in the middle of a byte.
    """
    if packing not in get_args(Packing):
        raise InputError(f"{packing!r} is not a packing; use 12p or 12Packed")
    width, height = size_wh
    source = as_readonly(np.frombuffer(data, np.uint8))
    if out is None:
        out = np.empty((height, width), np.uint16)
    elif out.shape != (height, width) or out.dtype != np.uint16 or not out.flags.carray:
        raise InputError(f"out must be a writable, contiguous uint16 array of {format_size(size_wh)}")
    rows = out.reshape(1, -1) if stride_bytes is None and width % 2 else out
    row_bytes = count_packed_bytes(rows.shape[1])
    stride_bytes = row_bytes if stride_bytes is None else stride_bytes
    if stride_bytes < row_bytes:
        raise InputError(f"rows of {width} packed pixels take {row_bytes} bytes, not {stride_bytes}")
    required_bytes = stride_bytes * (len(rows) - 1) + row_bytes
    if source.size < required_bytes:
        raise InputError(
            f"{format_size(size_wh)} in {packing} takes {required_bytes} bytes but there are {source.size}; "
            "check the size and the format"
        )
    run_bands(_unpack_rows, len(rows), source, stride_bytes, packing == "12p", rows, min_rows=512)
    return out


@inline
def _decode_first_pixel(byte0: int, byte1: int, low_bits_first: bool) -> int:
    return byte0 | (byte1 & 15) << 8 if low_bits_first else byte0 << 4 | byte1 & 15


@kernel
def _unpack_rows(
    start: int,
    stop: int,
    source: NDArray[np.uint8],
    stride: int,
    low_bits_first: bool,
    out: NDArray[np.uint16],
) -> None:
    pair_count = out.shape[1] // 2
    for y in range(start, stop):
        packed, row = source[y * stride :], out[y]
        for x in range(pair_count):
            byte0, byte1, byte2 = packed[3 * x], packed[3 * x + 1], packed[3 * x + 2]
            row[2 * x] = _decode_first_pixel(byte0, byte1, low_bits_first)
            row[2 * x + 1] = byte2 << 4 | byte1 >> 4
        if row.size % 2:
            row[-1] = _decode_first_pixel(packed[3 * pair_count], packed[3 * pair_count + 1], low_bits_first)
