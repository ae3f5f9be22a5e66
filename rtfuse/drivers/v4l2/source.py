"""A Video4Linux camera as a source."""

from __future__ import annotations

import errno
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from fractions import Fraction
from pathlib import Path

import numpy as np

from rtfuse.config.cameras import SettingValue, V4l2Camera
from rtfuse.drivers.base import Driver, build_stream_info
from rtfuse.drivers.timeline import Timeline, to_rate_fraction
from rtfuse.drivers.v4l2.device import V4l2Device, read_usb_identity
from rtfuse.drivers.v4l2.profiles import PROFILES, get_profile_name, get_requested_size, select_mode
from rtfuse.errors import DeviceLost, FrameDropped, InputError
from rtfuse.frame import Frame, Pixels, Role, format_size

FIRST_FRAME_TIMEOUT_S = 5.0

_DEFAULT_RATE_HZ = Fraction(30)
_MAX_DEFAULT_RATE_HZ = Fraction(60)
_MESSAGES_BY_ERRNO = {
    errno.ENOENT: "is not found; check its cable, and its name with `rtfuse cameras`",
    errno.EACCES: "may not be opened by this user; run `sudo usermod -aG video $USER` and log in again",
    errno.EBUSY: "is in use by another program; close that one",
    errno.ENODEV: "was unplugged; check its cable",
    errno.ENOSPC: 'gets too little USB bandwidth; use another port, a smaller size or pixel_format = "MJPG"',
}


@contextmanager
def translate_os_errors(path: Path) -> Iterator[None]:
    """Re-raise an `OSError` on `path` as `DeviceLost` or `InputError`, with a hint."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOTTY, errno.EISDIR):
            raise InputError(f"{path} is not a video device; `rtfuse cameras` lists them") from error
        cause = _MESSAGES_BY_ERRNO.get(error.errno or 0, f"failed: {error.strerror}; plug it in again")
        raise DeviceLost(f"{path} {cause}") from error


class V4l2Source(Driver):
    def __init__(self, role: Role, config: V4l2Camera) -> None:
        self._role, self._config, self._path = role, config, config.device
        self._repeat_count = 0

    def open(self, cleanup: ExitStack) -> Timeline:
        with translate_os_errors(self._path):
            self._device = V4l2Device(self._path)
            cleanup.callback(self._device.close)
            model, is_capture_device = self._device.query_capabilities()
            if not is_capture_device:
                # Not necessarily a mistake: the kernel may number the nodes differently at each boot.
                raise DeviceLost(f"{self._path} gives no video; use the node that `rtfuse cameras` lists")
            usb = read_usb_identity(self._path)
            profile_name: str = self._config.profile
            if profile_name == "auto":
                profile_name = get_profile_name(usb.product_id) if self._role == "thermal" else "webcam"
            self._set_format(profile_name)
            rate_hz = self._set_rate()
            settings = self._set_controls() | {
                "profile": profile_name,
                "pixel_format": self._selection.mode.fourcc,
            }
            self._device.start()
            first_pixels = self._read_first_frame()
        self._is_core, self._previous_pixels = profile_name != "webcam", first_pixels
        layout = self._selection.layout
        info = build_stream_info(
            first_pixels,
            self._role,
            rate_hz,
            bit_depth=layout.bit_depth,
            kelvin_per_count=PROFILES[profile_name].kelvin_per_count if layout.bit_depth > 8 else None,
            camera_id=f"{model} {usb.serial}".strip(),
            stale_after_s=PROFILES[profile_name].stale_after_s,
            settings=settings,
        )
        return Timeline(info)

    def _set_format(self, profile: str) -> None:
        modes = self._device.list_modes(get_requested_size(profile, self._config))
        self._selection = select_mode(modes, self._role, profile, self._config)
        requested = self._selection.mode
        actual, self._stride_bytes = self._device.set_format(requested)
        if (actual.fourcc, actual.size_wh) != (requested.fourcc, requested.size_wh):
            raise InputError(
                f"{self._path} fell back from {requested.fourcc} {format_size(requested.size_wh)} to "
                f"{actual.fourcc} {format_size(actual.size_wh)}; change pixel_format, size or profile"
            )

    def _set_rate(self) -> Fraction:
        configured_hz, max_rate_hz = self._config.rate_hz, self._selection.mode.rate_hz
        requested_hz = (
            to_rate_fraction(configured_hz)
            if configured_hz
            else min(max_rate_hz or _DEFAULT_RATE_HZ, _MAX_DEFAULT_RATE_HZ)
        )
        rate_hz = self._device.set_rate(requested_hz) or requested_hz
        if configured_hz and abs(rate_hz / configured_hz - 1) > 0.05:
            raise InputError(
                f"{self._path} runs at {float(rate_hz):.4g} Hz in this mode, not {configured_hz:g}; "
                "change rate_hz or size"
            )
        return rate_hz

    def _set_controls(self) -> dict[str, SettingValue]:
        controls = self._device.list_controls() if self._config.controls else {}
        for name, value in self._config.controls.items():
            if name not in controls:
                raise InputError(f"{self._path} has no control {name}; use {', '.join(controls) or 'none'}")
            control, applied_value = controls[name], None
            # The kernel would store a clamped value.
            if control.minimum <= value <= control.maximum:
                with suppress(OSError):
                    applied_value = self._device.set_control(control.id, value)
            if applied_value != value:
                raise InputError(
                    f"{self._path} rejects {name} = {value}; give a step from {control.minimum} to "
                    f"{control.maximum}, after the control that turns its automatic mode off"
                )
        return dict(self._config.controls)

    def _read_first_frame(self) -> Pixels:
        """Return the first valid frame.

        USB cameras often start with torn or blank frames, which are skipped.
        """
        fault = DeviceLost(f"{self._path} is open but silent; plug it in again, or try another port")
        deadline_s = time.monotonic() + FIRST_FRAME_TIMEOUT_S
        while (remaining_s := deadline_s - time.monotonic()) > 0:
            try:
                result = self._read_latest(remaining_s)
            except FrameDropped:
                fault = DeviceLost(f"{self._path} sends no whole frames; try another port or pixel_format")
                continue
            if result and self._role == "thermal" and result[0].itemsize == 2 and result[0].max() < 256:
                fault = DeviceLost(
                    f"{self._path} sends 8-bit values as 16-bit data; turn the camera's own gain control off"
                )
            elif result:
                return result[0]
        raise fault

    def _read_latest(self, timeout_s: float) -> tuple[Pixels, int, int] | None:
        with self._device.borrow_latest_buffer(timeout_s) as buffer:
            if buffer is None:
                return None
            if buffer.is_corrupt:
                raise FrameDropped("incomplete")
            pixels = self._selection.layout.decode_frame(
                buffer.data, self._selection.mode.size_wh, self._stride_bytes
            )
            return pixels[self._selection.rows], buffer.sequence, buffer.captured_ns

    def read(self, timeout_s: float) -> Frame | None:
        deadline_s = time.monotonic() + timeout_s
        with translate_os_errors(self._path):
            while result := self._read_latest(deadline_s - time.monotonic()):
                pixels, counter, captured_ns = result
                if not self._is_repeat(pixels):
                    return self.timeline.frame(pixels, counter - self._repeat_count, arrived_ns=captured_ns)
                self._repeat_count += 1
                if time.monotonic() >= deadline_s:
                    break
        return None

    def _is_repeat(self, pixels: Pixels) -> bool:
        """Detect a repeated frame, which cores send during a shutter pause and at 9 Hz.

        New frames differ by noise.
        """
        previous, self._previous_pixels = self._previous_pixels, pixels
        return self._is_core and np.array_equal(pixels, previous)
