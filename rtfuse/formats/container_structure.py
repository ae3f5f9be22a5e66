"""Detecting truncation from the sizes that a video container declares.

FFmpeg ends a truncated file like a whole one. Durations cannot tell them apart: FFmpeg scales an AVI's to
the file's size, and a variable frame rate or an edit list makes a whole file look short.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

_UNKNOWN_RIFF_SIZES = (0, 0xFFFFFFFF)  # written to a pipe
_MP4_MEDIA_BOXES = (b"mdat", b"moof", b"moov")
_EBML_SEGMENT, _EBML_CLUSTER = b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"
_TS_PACKET_SIZES = (188, 192, 204)
_TS_PAYLOAD_BYTES, _TS_SYNC_BYTE = 188, 0x47


def is_structure_intact(path: Path, format_name: str) -> bool | None:
    """Return whether `path` holds all the data that its container declares.

    `format_name` is the name of FFmpeg's demuxer. The result is None for a container that is not checked.
    """
    check = _CHECKS.get(format_name.partition(",")[0])
    if check is None or not path.is_file():
        return None
    with path.open("rb") as file:
        return check(file, os.fstat(file.fileno()).st_size)


def _check_avi(file: BinaryIO, file_bytes: int) -> bool:
    while (header := file.read(8)).startswith(b"RIFF"):
        size = int.from_bytes(header[4:], "little")
        if size in _UNKNOWN_RIFF_SIZES:
            break
        if file.seek(size, os.SEEK_CUR) > file_bytes:
            return False
    return True


def _check_mp4(file: BinaryIO, file_bytes: int) -> bool:
    offset, box_type = 0, b""
    while len(header := file.read(16)) >= 8:
        size, box_type = int.from_bytes(header[:4], "big"), header[4:8]
        size = int.from_bytes(header[8:], "big") if size == 1 else size
        if size < 8:  # 0 extends to the end of the file
            break
        if (offset := offset + size) > file_bytes:
            return box_type not in _MP4_MEDIA_BOXES  # cameras append trailers that are not boxes
        file.seek(offset)
    return box_type != b"moof"


def _check_matroska(file: BinaryIO, file_bytes: int) -> bool:
    """Walk every block, because FFmpeg skips from a corrupt one to the next cluster without an error."""
    end = file_bytes
    while file.tell() < end:
        element_id, size_field = _read_ebml_integer(file), _read_ebml_integer(file)
        if not element_id or not size_field:
            return False
        unknown_size = (1 << 7 * len(size_field)) - 1
        size = int.from_bytes(size_field, "big") & unknown_size
        if size == unknown_size:
            continue
        if file.tell() + size > end:
            return False
        if element_id == _EBML_SEGMENT and size:
            end = file.tell() + size
        elif element_id != _EBML_CLUSTER:
            file.seek(size, os.SEEK_CUR)
    return True


def _read_ebml_integer(file: BinaryIO) -> bytes:
    """Return the bytes of a variable-length integer, or none if it is invalid or incomplete."""
    first = file.read(1)
    if first in (b"", b"\0"):
        return b""
    length = 9 - first[0].bit_length()
    field = first + file.read(length - 1)
    return field if len(field) == length else b""


def _check_transport_stream(file: BinaryIO, file_bytes: int) -> bool:
    """It declares no size, so check that it ends with two whole packets."""
    file.seek(max(file_bytes - 2 * max(_TS_PACKET_SIZES), 0))
    tail = file.read().rjust(2 * max(_TS_PACKET_SIZES))
    # A 192-byte packet has a prefix, and a 204-byte packet a suffix.
    sync_offsets = {size: size if size == 204 else _TS_PAYLOAD_BYTES for size in _TS_PACKET_SIZES}
    return any(
        tail[-offset] == tail[-offset - size] == _TS_SYNC_BYTE for size, offset in sync_offsets.items()
    )


_CHECKS: dict[str, Callable[[BinaryIO, int], bool]] = {
    "avi": _check_avi,
    "mov": _check_mp4,
    "matroska": _check_matroska,
    "mpegts": _check_transport_stream,
}
