"""Muxing of encoded packets into containers, with their capture times as timestamps."""

from __future__ import annotations

from fractions import Fraction

import av

from rtfuse.frame import Packet

CLOCK_HZ = 90_000
MAX_GAP_NS = 3600 * 10**9
"""Longer gaps between frames are shortened to this. An MP4 sample lasts under 2**31 ticks, or 6.6 hours."""

_FIRST_DURATION_TICKS = CLOCK_HZ // 30  # assumes 30 fps; matters only in a one-frame file


def to_ticks(time_ns: int) -> int:
    return (time_ns * CLOCK_HZ + 500_000_000) // 1_000_000_000


class VideoTrack:
    """The only stream of `container`. Timestamps are relative to the capture time `start_ns`."""

    def __init__(self, container: av.container.OutputContainer, start_ns: int) -> None:
        self._container = container
        self._stream = container.streams[0]
        self._stream.time_base = Fraction(1, CLOCK_HZ)
        self._start_ns = self._last_captured_ns = start_ns
        self._last_ticks = -_FIRST_DURATION_TICKS

    def write(self, packet: Packet) -> None:
        self._start_ns += max(packet.captured_ns - self._last_captured_ns - MAX_GAP_NS, 0)
        self._last_captured_ns = packet.captured_ns
        ticks = to_ticks(packet.captured_ns - self._start_ns)
        av_packet = av.Packet(packet.data)
        av_packet.stream = self._stream
        av_packet.time_base = Fraction(1, CLOCK_HZ)
        av_packet.pts = av_packet.dts = ticks
        av_packet.duration = ticks - self._last_ticks  # the muxer corrects this once it sees the next packet
        av_packet.is_keyframe = packet.keyframe
        self._last_ticks = ticks
        self._container.mux_one(av_packet)


class _UnseekableBuffer:
    """An in-memory file without `seek`, so that FFmpeg never rewrites earlier bytes."""

    def __init__(self) -> None:
        self._parts: list[bytes] = []

    def write(self, data: bytes) -> None:
        self._parts.append(data)

    def pop_bytes(self) -> bytes:
        parts, self._parts = self._parts, []
        return b"".join(parts)


class Mp4Muxer:
    """Muxes fragmented MP4 in memory, because PyAV holds the GIL during some of its own file operations.

    `first_keyframe` sets the size and start time, and must still be passed to `mux_packet`. A fragment is
    emitted when the packet after it is muxed, and the first one includes the header. `fragment_ms = 0` emits
    one fragment per frame, for live playback in a browser.
    """

    def __init__(self, first_keyframe: Packet, fragment_ms: int, creation_time: str | None = None) -> None:
        self._output = _UnseekableBuffer()
        options = {
            "movflags": "frag_keyframe+empty_moov+delay_moov+default_base_moof",
            "frag_duration": str(max(1, fragment_ms * 1000)),
            "flush_packets": "1",
        }
        if not fragment_ms:  # a live stream never ends, and the trailer's index would grow by 200 MB a day
            options["movflags"] += "+skip_trailer"
        self._container = av.open(self._output, "w", format="mp4", container_options=options)
        if creation_time:
            self._container.metadata["creation_time"] = creation_time
        self._container.add_mux_stream(
            "h264", width=first_keyframe.size_wh[0], height=first_keyframe.size_wh[1]
        )
        self._track = VideoTrack(self._container, first_keyframe.captured_ns)

    def mux_packet(self, packet: Packet) -> bytes:
        """Mux `packet` and return the fragments that are now complete, which may be none."""
        self._track.write(packet)
        return self._output.pop_bytes()

    def close(self) -> bytes:
        self._container.close()
        return self._output.pop_bytes()
