"""Access to one V4L2 device node. Failures raise the kernel's `OSError`."""

from __future__ import annotations

import itertools
import mmap
import os
import re
import select
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rtfuse.drivers.base import decode_device_string
from rtfuse.drivers.v4l2 import abi

_BUFFER_COUNT = 4
_QUEUE_FIELDS = {"type": abi.CAPTURE, "memory": abi.MEMORY_MMAP}


@dataclass(frozen=True, slots=True)
class CaptureMode:
    fourcc: str
    """Without trailing spaces."""
    size_wh: tuple[int, int]
    rate_hz: Fraction | None = None
    """The highest rate, if the driver reports one."""


class UsbIdentity(NamedTuple):
    product_id: str = ""
    """Vendor and product, as lsusb prints them."""
    serial: str = ""


class DequeuedBuffer(NamedTuple):
    data: NDArray[np.uint8]
    """The kernel's buffer, valid only inside `borrow_latest_buffer`."""
    is_corrupt: bool
    sequence: int
    captured_ns: int


def read_usb_identity(path: Path) -> UsbIdentity:
    """Read the USB ids of a device node from sysfs. They are empty for a non-USB camera."""
    with suppress(OSError):
        device_number = path.stat().st_rdev
        usb_directory = (
            Path(f"/sys/dev/char/{os.major(device_number)}:{os.minor(device_number)}/device").resolve().parent
        )
        product_id = ":".join(
            (usb_directory / name).read_text().strip() for name in ("idVendor", "idProduct")
        )
        serial = (
            decode_device_string((usb_directory / "serial").read_bytes())
            if (usb_directory / "serial").exists()
            else ""
        )
        return UsbIdentity(product_id, serial)
    return UsbIdentity()


def _encode_fourcc(fourcc: str) -> int:
    return int.from_bytes(fourcc.ljust(4).encode(), "little")


def _decode_fourcc(code: int) -> str:
    return decode_device_string(code.to_bytes(4, "little"))


class V4l2Device:
    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        self._buffers: list[NDArray[np.uint8]] = []
        self._poll = select.poll()
        self._poll.register(self._descriptor, select.POLLIN)

    def close(self) -> None:
        self._buffers.clear()
        os.close(self._descriptor)

    def query_capabilities(self) -> tuple[str, bool]:
        """Return the model name, and whether the node captures video and not only UVC metadata."""
        capability = abi.QUERYCAP(self._descriptor)
        return decode_device_string(capability.card), bool(capability.caps & abi.CAPTURE)

    def _enumerate_entries(self, request: abi.IoctlRequest, **members: int) -> Iterator[Any]:
        with suppress(OSError):  # an error marks the end of the enumeration
            for index in itertools.count():
                yield request(self._descriptor, index=index, **members)

    def list_modes(self, default_size_wh: tuple[int, int] | None = None) -> list[CaptureMode]:
        """List the capture modes.

        A driver without discrete sizes gets `default_size_wh` or its current size.
        """
        current_format = abi.G_FMT(self._descriptor, type=abi.CAPTURE)
        modes = []
        for code in [entry.pixelformat for entry in self._enumerate_entries(abi.ENUM_FMT, type=abi.CAPTURE)]:
            size_entries = self._enumerate_entries(abi.ENUM_FRAMESIZES, pixel_format=code)
            sizes = [(entry.width, entry.height) for entry in size_entries if entry.type == abi.DISCRETE]
            for width, height in sizes or [default_size_wh or (current_format.width, current_format.height)]:
                periods = self._enumerate_entries(
                    abi.ENUM_FRAMEINTERVALS, pixel_format=code, width=width, height=height
                )
                rate_hz = max(filter(None, map(_to_rate_hz, periods)), default=None)
                modes.append(CaptureMode(_decode_fourcc(code), (width, height), rate_hz))
        return modes

    def set_format(self, mode: CaptureMode) -> tuple[CaptureMode, int]:
        """Request `mode`, and return the mode that the driver chose, which may differ, and its row stride."""
        width, height = mode.size_wh
        actual_format = abi.S_FMT(
            self._descriptor,
            type=abi.CAPTURE,
            width=width,
            height=height,
            pixelformat=_encode_fourcc(mode.fourcc),
        )
        return CaptureMode(
            _decode_fourcc(actual_format.pixelformat), (actual_format.width, actual_format.height)
        ), actual_format.bytesperline

    def set_rate(self, rate_hz: Fraction) -> Fraction | None:
        """Request `rate_hz`, and return the actual rate, or None if the driver does not report it."""
        period = {"numerator": rate_hz.denominator, "denominator": rate_hz.numerator}
        with suppress(OSError):
            abi.S_PARM(self._descriptor, type=abi.CAPTURE, **period)
        with suppress(OSError):
            return _to_rate_hz(abi.G_PARM(self._descriptor, type=abi.CAPTURE))
        return None

    def list_controls(self) -> dict[str, Any]:
        """Return the controls, keyed by the names that v4l2-ctl prints."""
        controls, last_id = {}, 0
        with suppress(OSError):
            while True:
                control = abi.QUERYCTRL(self._descriptor, id=last_id | abi.NEXT_CONTROL)
                controls["_".join(re.findall(r"[a-z0-9]+", decode_device_string(control.name).lower()))] = (
                    control
                )
                last_id = control.id
        return controls

    def set_control(self, control_id: int, value: int) -> int:
        return int(abi.S_CTRL(self._descriptor, id=control_id, value=value).value)

    def start(self) -> None:
        for index in range(abi.REQBUFS(self._descriptor, count=_BUFFER_COUNT, **_QUEUE_FIELDS).count):
            buffer = abi.QUERYBUF(self._descriptor, index=index, **_QUEUE_FIELDS)
            memory = mmap.mmap(self._descriptor, buffer.length, offset=buffer.offset & 0xFFFFFFFF)
            self._buffers.append(np.frombuffer(memory, np.uint8))
            abi.QBUF(self._descriptor, index=index, **_QUEUE_FIELDS)
        abi.STREAMON(self._descriptor, type=abi.CAPTURE)

    @contextmanager
    def borrow_latest_buffer(self, timeout_s: float) -> Iterator[DequeuedBuffer | None]:
        """Yield the latest filled buffer, or None on timeout. Older buffers are requeued at once."""
        self._poll.poll(max(timeout_s, 0) * 1000)
        dequeued = []
        with suppress(BlockingIOError):
            while True:
                dequeued.append(abi.DQBUF(self._descriptor, **_QUEUE_FIELDS))
        if not dequeued:
            yield None
            return
        *older, latest = dequeued
        for buffer in older:
            abi.QBUF(self._descriptor, index=buffer.index, **_QUEUE_FIELDS)
        try:
            data = self._buffers[latest.index][: latest.bytesused]
            yield DequeuedBuffer(
                data, bool(latest.flags & abi.BUFFER_ERROR), latest.sequence, _get_capture_time_ns(latest)
            )
        finally:
            abi.QBUF(self._descriptor, index=latest.index, **_QUEUE_FIELDS)


def _get_capture_time_ns(buffer: Any) -> int:
    """Return the buffer's timestamp, or the current time if it is on another clock or in the future."""
    now_ns, timestamp_ns = time.monotonic_ns(), int(buffer.seconds * 10**9 + buffer.microseconds * 1000)
    return min(timestamp_ns, now_ns) if buffer.flags & abi.BUFFER_MONOTONIC else now_ns


def _to_rate_hz(period: Any) -> Fraction | None:
    return Fraction(period.denominator, period.numerator) if period.numerator and period.denominator else None
