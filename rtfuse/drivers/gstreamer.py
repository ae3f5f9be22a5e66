"""Any GStreamer pipeline, such as a Jetson's CSI camera. The system's GStreamer is used, not OpenCV's."""

from __future__ import annotations

import re
from contextlib import ExitStack
from ctypes import byref, c_int
from fractions import Fraction
from urllib.parse import quote

import numpy as np

from rtfuse.config.cameras import GstreamerCamera
from rtfuse.config.redaction import Redactor, iter_private_pipeline_values
from rtfuse.config.secrets import PASSWORD_PLACEHOLDER, read_password
from rtfuse.drivers.base import Driver, build_stream_info, release_promptly
from rtfuse.drivers.gstreamer_jpeg import TruncatedJpegFilter
from rtfuse.drivers.timeline import Timeline
from rtfuse.errors import DeviceLost, EndOfStream, FrameDropped, InputError
from rtfuse.formats.video import DEFAULT_RATE_HZ
from rtfuse.frame import Frame, Pixels, Role
from rtfuse.runtime.native.glib import GLibError
from rtfuse.runtime.native.gstreamer import NO_TIME, PAUSED, PLAYING, GstPipeline, load_gstreamer

FIRST_FRAME_TIMEOUT_S = 15.0  # Jetson's camera service takes several seconds to start

_NO_PREROLL = 3  # the result of pausing a live pipeline
_POLL_PERIOD_S = 0.1
_SINK = "appsink name=rtfuse max-buffers=3 drop=true"
_PIXEL_LAYOUTS = {"GRAY8": (np.uint8, ()), "GRAY16_LE": (np.uint16, ()), "BGR": (np.uint8, (3,))}


def append_sink(pipeline: str, role: Role) -> str:
    """Append the conversion and rtfuse's appsink to `pipeline`, replacing a trailing appsink."""
    formats = "GRAY16_LE,GRAY8" + (",BGR" if role == "visible" else "")
    upstream = re.sub(r"\s*!\s*(appsink\b[^!]*)?$", "", pipeline.strip())
    return f"{upstream} ! videoconvert ! video/x-raw,format={{{formats}}} ! {_SINK}"


def _escape_quotes(text: str) -> str:
    return re.sub(r'["\\]', r"\\\g<0>", text)


def _insert_password(pipeline: str, password: str) -> str:
    """Substitute `password`: quoted as a property's whole value, and percent-encoded inside a URL."""
    whole_value = rf'(\s[\w-]+=)("?){re.escape(PASSWORD_PLACEHOLDER)}\2(?=\s)'
    pipeline = re.sub(whole_value, lambda match: f'{match[1]}"{_escape_quotes(password)}"', pipeline)
    return pipeline.replace(PASSWORD_PLACEHOLDER, quote(password, safe=""))


class GstreamerSource(Driver):
    def __init__(self, role: Role, config: GstreamerCamera) -> None:
        self._gst, self._role = load_gstreamer(), role
        password = read_password(config) or ""
        self._description = _insert_password(append_sink(config.pipeline, role), password)
        password_forms = (password, quote(password, safe=""), _escape_quotes(password))
        self._redactor = Redactor([*password_forms, *iter_private_pipeline_values(config.pipeline)])
        self._frame_count = self._corrupt_count = 0
        self._jpeg_filters: list[TruncatedJpegFilter] = []

    def _format_masked_error(self, error: GLibError) -> str:
        return " ".join(self._redactor.redact_text(str(error)).split()).rstrip(".")

    def open(self, cleanup: ExitStack) -> Timeline:
        gst = self._gst
        try:
            self._pipeline = GstPipeline(self._description)
        except GLibError as error:
            raise InputError(
                f"the GStreamer pipeline is unusable: {self._format_masked_error(error)}; "
                "write it without a sink or the shell's quotes, and check elements with gst-inspect-1.0"
            ) from None
        cleanup.callback(release_promptly, self._pipeline.close)
        self._sink = self._pipeline.get_element("rtfuse")
        self._is_live = self._pipeline.set_state(PAUSED) == _NO_PREROLL
        # Only non-live pipelines need pacing.
        gst.g_object_set(self._sink, b"sync", not self._is_live, None)
        self._pipeline.set_state(PLAYING)
        for _ in range(round(FIRST_FRAME_TIMEOUT_S / _POLL_PERIOD_S)):
            if first_result := self._pull_latest(_POLL_PERIOD_S):
                pixels, _, rate_hz = first_result
                for pad in self._pipeline.find_decoder_inputs("image/jpeg"):
                    self._jpeg_filters.append(jpeg_filter := TruncatedJpegFilter())
                    self._pipeline.add_buffer_filter(pad, jpeg_filter.accept_buffer)
                return Timeline(build_stream_info(pixels, self._role, rate_hz))
        raise DeviceLost("the GStreamer pipeline is open but silent; try it with gst-launch-1.0")

    def read(self, timeout_s: float) -> Frame | None:
        if self._corrupt_count < sum(jpeg_filter.dropped_count for jpeg_filter in self._jpeg_filters):
            self._corrupt_count += 1
            self._frame_count += 1
            raise FrameDropped("corrupt")
        result = self._pull_latest(timeout_s)
        return self.timeline.frame(result[0], self._frame_count, result[1]) if result else None

    def _pull_latest(self, timeout_s: float) -> tuple[Pixels, int | None, Fraction] | None:
        gst = self._gst
        sample = gst.gst_app_sink_try_pull_sample(self._sink, round(timeout_s * 1e9))
        if not sample:
            is_eos = gst.gst_app_sink_is_eos(self._sink)  # query first: an error also sets EOS
            self._check_bus_error()
            if is_eos:
                raise (DeviceLost if self._is_live else EndOfStream)("the GStreamer pipeline has ended")
            return None
        self._frame_count += 1
        while next_sample := gst.gst_app_sink_try_pull_sample(self._sink, 0):
            gst.gst_mini_object_unref(sample)
            sample = next_sample
            self._frame_count += 1
        try:
            self._check_bus_error()
            return self._copy_sample(sample)
        finally:
            gst.gst_mini_object_unref(sample)

    def _check_bus_error(self) -> None:
        if error := self._pipeline.pop_error():
            raise DeviceLost(
                f"the GStreamer pipeline failed: {self._format_masked_error(error)}; "
                "try it with gst-launch-1.0"
            )

    def _copy_sample(self, sample: int) -> tuple[Pixels, int | None, Fraction]:
        gst = self._gst
        caps = gst.gst_caps_get_structure(gst.gst_sample_get_caps(sample), 0)
        width, height, rate_numerator, rate_denominator = c_int(), c_int(), c_int(), c_int()
        gst.gst_structure_get_int(caps, b"width", byref(width))
        gst.gst_structure_get_int(caps, b"height", byref(height))
        gst.gst_structure_get_fraction(caps, b"framerate", byref(rate_numerator), byref(rate_denominator))
        dtype, channels = _PIXEL_LAYOUTS[gst.gst_structure_get_string(caps, b"format").decode()]
        row_bytes = width.value * np.dtype(dtype).itemsize * (3 if channels else 1)
        rows = np.empty((height.value, -(-row_bytes // 4) * 4), np.uint8)  # GStreamer pads rows to four bytes
        buffer = gst.gst_sample_get_buffer(sample)
        gst.gst_buffer_extract(buffer, 0, rows.ctypes.data, rows.size)
        pixels = (
            np.ascontiguousarray(rows[:, :row_bytes])
            .view(dtype)
            .reshape(height.value, width.value, *channels)
        )
        timestamp_ns = buffer.contents.pts
        rate_hz = (
            Fraction(rate_numerator.value, rate_denominator.value)
            if rate_numerator.value
            else DEFAULT_RATE_HZ
        )
        return pixels, None if timestamp_ns == NO_TIME else timestamp_ns, rate_hz
