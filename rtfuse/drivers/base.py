"""The base class and helpers of camera drivers."""

from __future__ import annotations

import dataclasses
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from fractions import Fraction
from typing import Any, TypeVar

from rtfuse.drivers.timeline import Timeline
from rtfuse.frame import Frame, Pixels, Role, StreamInfo

_RELEASE_TIMEOUT_S = 0.3

_Driver = TypeVar("_Driver", bound="Driver")


class Driver(ABC):
    """A `Source` that releases its resources on exit, and also when `open` fails part-way."""

    timeline: Timeline
    _cleanup: ExitStack

    @abstractmethod
    def open(self, cleanup: ExitStack) -> Timeline:
        """Open the camera and write every setting. Register each release action on `cleanup`."""

    @abstractmethod
    def read(self, timeout_s: float) -> Frame | None: ...

    @property
    def info(self) -> StreamInfo:
        return self.timeline.info

    def __enter__(self: _Driver) -> _Driver:
        with ExitStack() as cleanup:
            self.timeline = self.open(cleanup)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._cleanup.close()


def release_promptly(release: Callable[[], object]) -> None:
    """Call `release` on a daemon thread, and wait at most `_RELEASE_TIMEOUT_S` for it.

    SDKs block for many seconds on a disconnected camera, which must delay neither a reopen nor shutdown.
    """
    thread = threading.Thread(target=release, name="rtfuse-release", daemon=True)
    thread.start()
    thread.join(_RELEASE_TIMEOUT_S)


def build_stream_info(pixels: Pixels, role: Role, rate_hz: Fraction, **overrides: Any) -> StreamInfo:
    """Build a `StreamInfo` from a stream's first frame. `overrides` replace its fields."""
    if role == "polar":
        overrides["pixel_format"] = "polar_mono"
    return dataclasses.replace(StreamInfo.from_pixels(pixels, rate_hz), **overrides)


def decode_device_string(field: bytes) -> str:
    """Decode a NUL-terminated string from a device, dropping unprintable characters."""
    return "".join(filter(str.isprintable, field.partition(b"\0")[0].decode(errors="replace"))).strip()
