"""The parts of linux/videodev2.h that rtfuse uses."""

from __future__ import annotations

import ctypes
import fcntl
from ctypes import c_char, c_int32, c_long, c_uint32, c_ulong
from typing import Any

CAPTURE = 1  # as a buffer type and as a capability
MEMORY_MMAP = 1
DISCRETE = 1
BUFFER_ERROR = 0x40
BUFFER_MONOTONIC = 0x2000
NEXT_CONTROL = 0x80000000

_WRITE, _READ = 1, 2


def _make_struct(*fields: str | tuple[str, Any]) -> Any:
    """Build a ctypes structure. A string in `fields` lists uint32 members, separated by spaces."""
    members: list[tuple[str, Any]] = []
    for field in fields:
        members += [(name, c_uint32) for name in field.split()] if isinstance(field, str) else [field]
    return type("V4l2Struct", (ctypes.Structure,), {"_fields_": members})


def _make_reserved_field(word_count: int) -> tuple[str, Any]:
    return "reserved", c_uint32 * word_count


class IoctlRequest:
    """An ioctl.

    Calling it with a descriptor and member values returns the structure that the kernel filled.
    """

    def __init__(self, number: int, struct: Any, direction: int = _READ | _WRITE) -> None:
        self._struct = struct
        self.code = direction << 30 | ctypes.sizeof(struct) << 16 | ord("V") << 8 | number

    def __call__(self, descriptor: int, **members: int) -> Any:
        argument = self._struct(**members)
        fcntl.ioctl(descriptor, self.code, argument)
        return argument


_Name = c_char * 32
_Capability = _make_struct(
    ("driver", c_char * 16),
    ("card", _Name),
    ("bus_info", _Name),
    "version all_caps caps",
    _make_reserved_field(3),
)
# `type` is wider here than in C, to align the union that follows it as the compiler does.
_Format = _make_struct(
    ("type", c_ulong), "width height pixelformat field bytesperline sizeimage", _make_reserved_field(44)
)
_V4l2Buffer = _make_struct(
    "index type bytesused flags field",
    ("seconds", c_long),
    ("microseconds", c_long),
    ("timecode", c_uint32 * 4),
    "sequence memory",
    ("offset", c_ulong),
    "length",
    _make_reserved_field(2),
)
_Parameters = _make_struct("type capability capturemode numerator denominator", _make_reserved_field(46))
_Control = _make_struct("id", ("value", c_int32))
_ControlInfo = _make_struct(
    "id type", ("name", _Name), ("minimum", c_int32), ("maximum", c_int32), _make_reserved_field(5)
)

QUERYCAP = IoctlRequest(0, _Capability, _READ)
ENUM_FMT = IoctlRequest(
    2, _make_struct("index type flags", ("description", _Name), "pixelformat", _make_reserved_field(4))
)
G_FMT = IoctlRequest(4, _Format)
S_FMT = IoctlRequest(5, _Format)
REQBUFS = IoctlRequest(8, _make_struct("count type memory", _make_reserved_field(2)))
QUERYBUF = IoctlRequest(9, _V4l2Buffer)
QBUF = IoctlRequest(15, _V4l2Buffer)
DQBUF = IoctlRequest(17, _V4l2Buffer)
STREAMON = IoctlRequest(18, _make_struct("type"), _WRITE)
G_PARM = IoctlRequest(21, _Parameters)
S_PARM = IoctlRequest(22, _Parameters)
S_CTRL = IoctlRequest(28, _Control)
QUERYCTRL = IoctlRequest(36, _ControlInfo)
ENUM_FRAMESIZES = IoctlRequest(
    74, _make_struct("index pixel_format type width height", _make_reserved_field(6))
)
ENUM_FRAMEINTERVALS = IoctlRequest(
    75, _make_struct("index pixel_format width height type numerator denominator", _make_reserved_field(6))
)
