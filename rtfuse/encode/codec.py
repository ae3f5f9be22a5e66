"""The interface of a fixed-size H.264 encoder, and its FFmpeg implementation (libx264 and NVENC)."""

from __future__ import annotations

from fractions import Fraction
from typing import Protocol, cast

import av
from av.video.codeccontext import VideoCodecContext
from av.video.frame import PictureType

from rtfuse.config.outputs import EncoderConfig
from rtfuse.encode.yuv import configure_frame_format
from rtfuse.frame import Image8, Packet
from rtfuse.runtime.thread_budget import count_usable_cores

_PIXELS_PER_S_PER_THREAD = 60e6  # one Jetson core's throughput, with a margin
_RATE_BUFFER_S = 0.25  # the rate control buffer: one frame may use this much of a second's bits

_OPTIONS = {
    # Deblocking is the only feature beyond `ultrafast` worth its cost: 7% more time for 10% fewer bits.
    "libx264": {"preset": "ultrafast", "tune": "zerolatency", "x264-params": "deblock=0,0:keyint=infinite"},
    "h264_nvenc": {"preset": "p3", "tune": "ull", "zerolatency": "1", "delay": "0", "rc": "vbr", "g": "9999"},
}


class Codec(Protocol):
    """An encoder that never reorders frames. Failures raise `av.FFmpegError` or `RtfuseError`."""

    def encode(self, planes: Image8, captured_ns: int, keyframe: bool) -> list[Packet]:
        """Encode the I420 image `planes` and return the completed packets, normally this frame's.

        The caller may reuse `planes` on return.
        """

    def close(self) -> None: ...


class FfmpegCodec:
    def __init__(self, name: str, config: EncoderConfig, size_wh: tuple[int, int], rate_hz: Fraction) -> None:
        self._size_wh = size_wh
        self._context = context = cast(VideoCodecContext, av.CodecContext.create(name, "w"))
        configure_frame_format(context, size_wh)
        context.framerate = rate_hz
        context.time_base = 1 / rate_hz
        context.bit_rate = context.max_b_frames = 0
        # Slice threading adds no latency, but helps only if the other stages leave cores idle.
        required_threads = 1 + int(size_wh[0] * size_wh[1] * rate_hz / _PIXELS_PER_S_PER_THREAD)
        context.thread_count = max(1, min(required_threads, count_usable_cores() // 2))
        context.thread_type = av.codec.context.ThreadType.SLICE
        context.options = {
            **_OPTIONS[name],
            "crf" if name == "libx264" else "cq": str(config.crf),
            "maxrate": str(round(config.max_mbps * 1e6)),
            "bufsize": str(round(config.max_mbps * 1e6 * max(_RATE_BUFFER_S, 1 / float(rate_hz)))),
            "forced-idr": "1",
        }
        context.open()
        self._frame_count = 0
        self._capture_times_ns: dict[int | None, int] = {}

    def encode(self, planes: Image8, captured_ns: int, keyframe: bool) -> list[Packet]:
        frame = av.VideoFrame.from_numpy_buffer(planes, "yuv420p")
        frame.pts, self._capture_times_ns[self._frame_count] = self._frame_count, captured_ns
        frame.pict_type = PictureType.I if keyframe else PictureType.NONE
        self._frame_count += 1
        return [
            Packet(bytes(packet), self._capture_times_ns.pop(packet.pts), packet.is_keyframe, self._size_wh)
            for packet in self._context.encode(frame)
        ]

    def close(self) -> None:
        del self._context  # PyAV has no other way to release a hardware session
